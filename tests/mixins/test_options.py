"""Options as keyword arguments, attributes, hyperparameters and YAML keys, also in front of a user's module."""

import io

import lightning as L
import pytest
import torch
from jsonargparse import ArgumentParser
from torch import nn

from lit_loss import DiffusionGRPOMixin, MaskedDiffusionMixin, TokenLossMixin


class Configured(L.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config)
        self.net = nn.Embedding(self.hparams.vocab_size, self.hparams.width)


class Exact(TokenLossMixin, Configured):
    pass


class ExactWithOwnInit(TokenLossMixin, Configured):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, shift=True, **kwargs)


class Wide(L.LightningModule):
    def __init__(self, width: int = 3):
        super().__init__()
        self.save_hyperparameters()


class Denoiser(MaskedDiffusionMixin, Wide):
    pass


CONFIG = {"vocab_size": 5, "width": 4, "reduction": "the user's own word"}


def saved(module):
    trainer = L.Trainer(accelerator="cpu", logger=False)
    trainer.strategy.connect(module)
    trainer.save_checkpoint("run.ckpt")
    return "run.ckpt"


@pytest.mark.parametrize("is_from_plain_module", [True, False])
@pytest.mark.parametrize(("kind", "options"), [(Exact, {"shift": True}), (ExactWithOwnInit, {})])
def test_a_module_that_saves_its_config_loads(kind, options, is_from_plain_module):
    module = Configured(CONFIG) if is_from_plain_module else kind(CONFIG, **options)
    with open(saved(module), "rb") as file:
        sources = ["run.ckpt", io.BytesIO(file.read())]
    for source in sources:
        loaded = kind.load_from_checkpoint(source, map_location="cpu", z_loss=0.1, **options)
        assert type(loaded) is kind
        assert dict(loaded.hparams) == CONFIG
        assert (loaded.shift, loaded.z_loss, loaded.reduction) == (True, 0.1, "token_mean")
        assert torch.equal(loaded.net.weight, module.net.weight)


def test_loading_still_refuses_a_missing_or_misspelt_option_and_a_call_on_an_instance():
    path = saved(Configured(CONFIG))
    with pytest.raises(TypeError, match="shift"):
        Exact.load_from_checkpoint(path)
    with pytest.raises(TypeError, match="z_los"):
        Exact.load_from_checkpoint(path, shift=True, z_los=0.1)
    with pytest.raises(TypeError, match="cannot be called on an instance"):
        Exact(CONFIG, shift=True).load_from_checkpoint(path, shift=True)


def test_a_wrapped_class_saves_the_options_with_their_defaults():
    loaded = Denoiser.load_from_checkpoint(saved(Denoiser(width=7, mask_token_id=2, block_size=4)))
    assert (loaded.hparams.width, loaded.mask_token_id, loaded.block_size, loaded.hparams.eval_draws) == (7, 2, 4, 2)


def test_jsonargparse_sees_each_option_with_its_type_and_description():
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(Denoiser, "model")
    found = parser.parse_args(["--model.mask_token_id=2", "--model.z_loss=1", "--model.width=5"]).model
    assert (found.mask_token_id, found.z_loss, found.width, found.on_nonfinite) == (2, 1.0, 5, "raise")
    assert "coefficient of each token's squared" in " ".join(parser.format_help().split())


def test_two_modules_share_no_default_and_an_option_may_be_a_submodule():
    kind = type("Policy", (DiffusionGRPOMixin, L.LightningModule), {})
    first, second = kind(mask_token_id=1, head_kernel=nn.Identity()), kind(mask_token_id=1)
    first.rewards["right"] = len
    assert second.rewards == {}
    assert isinstance(first.head_kernel, nn.Identity)
