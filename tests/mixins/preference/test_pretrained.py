"""``PretrainedPreferenceLM``: what its reference is made of, with and without adapters."""

import copy
from dataclasses import dataclass, field
from unittest.mock import patch

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import AutoModelForCausalLM

from lit_loss import PreferenceMixin, TokenLossMixin
from lit_loss.models import PretrainedPreferenceLM
from tests.harness.command import CONFIGS, lit_loss
from tests.harness.exactness import assert_exact, assert_updates
from tests.harness.layouts import FSDP, ONE_DEVICE, SEQUENCE, TENSOR, ZERO_3, on
from tests.harness.preferences import Preferences, plain_values, uneven_pairs
from tests.harness.pretrained import save_decoder
from tests.harness.reference import windows_of
from tests.harness.runs import assert_all_raise, evaluate, fit, loader_of, run
from tests.models.test_pretrained_parallel import saved

LORA = {"r": 2, "lora_alpha": 4, "target_modules": ["q_proj", "down_proj"]}
KEY = "lit_loss_starting_weights"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_decoder(tmp_path_factory.mktemp("llama"))


class BySGD(PretrainedPreferenceLM):
    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=self.learning_rate)


@dataclass
class Pretrained(Preferences):
    folder: str = ""
    loading: dict = field(default_factory=dict)
    is_packed: bool = True

    def module(self, seed=0):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            return BySGD(self.folder, learning_rate=self.learning_rate, **self.options, **self.loading)

    def network(self):
        net = self.module().net
        net.config._experts_implementation = "eager"  # which takes float64
        return net

    def values(self, net, pairs):
        start = self.reference().double()
        return plain_values(lambda ids: net(ids).logits, lambda ids: start(ids).logits, pairs, **self.options)

    def result(self, module):
        """The names of what a checkpoint holds of the reference."""
        module.on_save_checkpoint(checkpoint := {"state_dict": {}})
        return list(checkpoint[KEY]["copies"])


@pytest.mark.parametrize(
    ("lora", "copied"),
    [
        ({}, ()),
        ({"target_modules": ["embed_tokens", "lm_head"]}, ()),
        ({"init_lora_weights": False}, ("lora_A", "lora_B")),
        ({"use_dora": True}, ("lora_A", "lora_B", "lora_magnitude")),
        ({"modules_to_save": ["lm_head"], "trainable_token_indices": [3, 5]}, ("modules_to_save", "tokens_delta")),
    ],
    ids=["zero", "zero_at_both_ends", "not_zero", "dora", "whole_layers_and_rows"],
)
def test_adapters_are_switched_off_or_copied_and_the_base_never_is(folder, lora, copied):
    task = Pretrained(folder=folder, loading={"lora": LORA | lora}, learning_rate=0.5)
    names = assert_exact(ONE_DEVICE, task, uneven_pairs(1), 2)[0].result
    assert all(any(part in name for part in copied) for name in names)
    assert all(any(part in name for name in names) for part in copied)


@on(FSDP)
def test_a_resumed_run_with_other_random_adapters_keeps_its_reference(layout, folder, tmp_path):
    lora = LORA | {"init_lora_weights": False, "modules_to_save": ["lm_head"]}
    loading = {"lora": lora, "save_frozen": False, "gradient_checkpointing": True}
    task, shards = Pretrained(folder=folder, loading=loading, learning_rate=0.5), uneven_pairs(2)

    def script(seed, path=None):
        return lambda trainer, rank: trainer.fit(
            task.module(seed + rank), loader_of(map(task.collate, shards[rank])), ckpt_path=path
        )

    options = {"accumulate_grad_batches": 2, "use_distributed_sampler": False}
    saver = ModelCheckpoint(tmp_path, "saved", every_n_train_steps=1)
    run(layout, script(0), max_steps=1, callbacks=[saver], enable_checkpointing=True, **options)
    assert_updates(run(layout, script(5, tmp_path / "saved.ckpt"), **options), task, windows_of(shards, 2)[1:])


@on(ZERO_3, TENSOR, SEQUENCE)
def test_all_weights_train_against_a_copy_that_is_spread_over_the_ranks(layout, tmp_path):
    """Splitting a model changes how its embedding, its norms over heads and its sinks read their weights."""
    folder = saved(tmp_path, {"tensor": "head_norms", "sequence": "sinks"}.get(layout.name, "tied"))
    task, shards = Pretrained(folder=folder, learning_rate=0.3), uneven_pairs(layout.ranks)

    def script(trainer, rank):
        with patch("lit_loss.network.starting_weights._SPREAD_FROM", 0):
            trainer.fit(task.module(), *[loader_of(map(task.collate, shards[rank]))] * 2)

    sanity_check = {"num_sanity_val_steps": 1, "check_val_every_n_epoch": 2}  # it leaves ZeRO-3 prefetching weights
    outcomes = run(layout, script, accumulate_grad_batches=2, use_distributed_sampler=False, **sanity_check)
    assert_updates(outcomes, task, windows_of(shards, 2))


class Leaky(PreferenceMixin, TokenLossMixin, L.LightningModule):
    """It drops the positions, so packed documents see each other."""

    def __init__(self, folder):
        super().__init__(shift=True)
        self.net = AutoModelForCausalLM.from_pretrained(folder)

    def forward(self, input_ids):
        return self.net(input_ids)

    configure_optimizers, learning_rate = BySGD.configure_optimizers, 0.1


@pytest.mark.parametrize("start", [fit, evaluate])
@pytest.mark.parametrize("side", ["chosen", "rejected"])
def test_a_leak_is_found_on_either_side(folder, side, start):
    task = Preferences()
    task.module, padded, packed = lambda: Leaky(folder), Preferences().collate, Preferences(is_packed=True).collate
    task.collate = lambda pairs: padded(pairs) | {side: packed(pairs)[side]}
    arguments = {"limit_val_batches": 0} if start is fit else {}
    assert_all_raise(start(ONE_DEVICE, task, uneven_pairs(1), may_fail=True, **arguments), ValueError, "are packed")


def test_a_routers_loss_is_refused_and_a_mixture_trains_without_it(tmp_path):
    task = Pretrained(folder=save_decoder(tmp_path, "mixtral"), learning_rate=0.1)
    assert len(fit(ONE_DEVICE, task, uneven_pairs(1), accumulate_grad_batches=4)[0].updates) == 1
    task.loading = {"router_loss_weight": 0.1}
    assert_all_raise(fit(ONE_DEVICE, task, uneven_pairs(1), may_fail=True), ValueError, "router_loss_weight to 0")


def test_the_config_trains_exports_and_generates(folder, tmp_path):
    names = [f"--model.model_name={folder}", f"--data.tokenizer_name={folder}", "--trainer.max_epochs=1"]
    data = [f"--data.path={CONFIGS / 'dpo_example.jsonl'}", "--trainer.accelerator=cpu"]
    lit_loss("fit", f"--config={CONFIGS / 'dpo.yaml'}", *names, *data, f"--trainer.default_root_dir={tmp_path}")
    path = next(tmp_path.rglob("epoch*.ckpt"))
    lit_loss("export", f"--ckpt_path={path}", f"--output={tmp_path / 'export'}")
    module, ids = PretrainedPreferenceLM.load_from_checkpoint(path), torch.tensor([[2, 7, 9]])
    exported, source = (AutoModelForCausalLM.from_pretrained(one) for one in (tmp_path / "export", folder))
    torch.testing.assert_close(module(ids), exported(ids).logits)
    assert not torch.allclose(module(ids), source(ids).logits)
    with (twin := copy.deepcopy(module)).starting_weights.in_place():
        torch.testing.assert_close(twin(ids), source(ids).logits)
    assert module.generate(ids, max_new_tokens=2, end_token_id=[]).shape == (1, 5)
