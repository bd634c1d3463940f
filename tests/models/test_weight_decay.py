"""Matrices are decayed whatever module holds them, and a checkpoint from before that keeps its optimizer's state."""

from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from lit_loss.models import CausalLM, PretrainedCausalLM
from lit_loss.models.optimization.groups import decay_groups
from tests.harness.layouts import FSDP, ONE_DEVICE, ZERO_0, ZERO_2, ZERO_3, deepspeed_config, on, zero
from tests.harness.pretrained import save_decoder
from tests.harness.resuming import ROWS, as_format_1, plain
from tests.harness.runs import flatten, run

RATE, DECAY = 0.01, 0.5


@pytest.mark.parametrize("architecture", ["gpt2", "mixtral"])
def test_the_decayed_parameters_are_those_that_transformers_decays(architecture, tmp_path):
    from transformers import Trainer

    module = PretrainedCausalLM(save_decoder(tmp_path, architecture))
    names = {id(parameter): name for name, parameter in module.net.named_parameters()}
    decayed, rest = decay_groups(module)
    expected = set(Trainer.get_decay_parameter_names(None, module.net)) & set(names.values())
    assert {names[id(parameter)] for parameter in decayed["params"]} == expected
    assert (rest["weight_decay"], len(rest["params"])) == (0, len(names) - len(expected))


def test_stacked_biases_and_gains_are_no_matrices():
    module = torch.nn.ModuleDict({"norm": torch.nn.LayerNorm((2, 3))})
    for name, shape in {"experts": (2, 3, 3), "experts_bias": (2, 3), "gain": (1, 1, 3)}.items():
        module.register_parameter(name, torch.nn.Parameter(torch.ones(shape)))
    assert [parameter.shape for parameter in decay_groups(module)[0]["params"]] == [(2, 3, 3)]


class Bare(torch.nn.Module):
    """Holds its matrix as GPT-2's layers do."""

    def __init__(self, width):
        super().__init__()
        self.weight, self.bias = torch.nn.Parameter(torch.randn(width, width)), torch.nn.Parameter(torch.randn(width))

    def forward(self, states):
        return torch.tanh(states @ self.weight + self.bias)


class Model(CausalLM):
    def __init__(self, weight_decay):
        super().__init__(vocab_size=len(ROWS), width=8, layers=1, learning_rate=RATE, warmup_steps=1)
        self.weight_decay = weight_decay
        self.net = torch.nn.Sequential(
            torch.nn.Embedding(len(ROWS), 5), Bare(5), Bare(5), torch.nn.Linear(5, len(ROWS))
        )

    def forward(self, input_ids, attention_mask=None, position_ids=None):
        return self.net(input_ids)

    def output_head(self):
        return None


class AsReleased(Model):
    """Version 0.1.0 decayed the weights of these two layers alone."""

    def configure_optimizers(self):
        matrices = [self.net[0].weight, self.net[3].weight]
        rest = [p for p in self.parameters() if not any(p is matrix for matrix in matrices)]
        groups = [{"params": matrices}, {"params": rest, "weight_decay": 0.0}]
        with patch("lit_loss.models.optimizer.groups_for", lambda module: groups):
            return super().configure_optimizers()


def fit(layout, kind, *, decay=DECAY, load=None, save=None, stop=None, **arguments):
    def script(trainer, rank):
        torch.manual_seed(0)
        module = kind(decay)
        module.on_train_batch_end = lambda *_: setattr(trainer, "should_stop", trainer.global_step == stop)
        trainer.fit(module, plain(8 // layout.ranks, rows=32)(), ckpt_path=load and Path(load))
        if save:
            trainer.save_checkpoint(save)

    return run(layout, script, **arguments)[0]


def decayed_by_reference():
    torch.manual_seed(0)
    return flatten(torch.full_like(p, p.ndim > 1) for p in Model(DECAY).parameters())


@on(ONE_DEVICE, ZERO_3, FSDP)
def test_a_first_update_decays_each_matrix_and_nothing_else(layout):
    class Late(Model):
        """Under ZeRO-3, what `configure_model` builds is empty by the time that the optimizer is."""

        def configure_model(self):
            torch.manual_seed(1)
            self.net[1] = Bare(5)

    without, with_decay = (fit(layout, Late, decay=decay, stop=1).weights for decay in (0.0, DECAY))
    expected = RATE * DECAY * without[0] * decayed_by_reference()
    torch.testing.assert_close(without[1] - with_decay[1], expected, atol=1e-6, rtol=0)


def assert_migrates(layout, tmp_path, **arguments):
    """The first update after the resume differs from the unbroken run's by the new decay alone."""
    path, tolerance = tmp_path / "saved.ckpt", 1e-6
    unbroken = fit(layout, AsReleased, stop=3, **arguments)
    fit(layout, AsReleased, stop=2, save=path, **arguments)
    if path.is_file():
        as_format_1(path)
    resumed = fit(layout, Model, load=path, stop=3, **arguments)
    assert resumed.warned("decayed from here on")
    is_new = decayed_by_reference()
    is_new[: 5 * len(ROWS)] = is_new[-6 * len(ROWS) :] = 0
    expected = unbroken.weights[3] - 0.55 * RATE * DECAY * unbroken.weights[2] * is_new
    torch.testing.assert_close(resumed.weights[1], expected, atol=tolerance, rtol=0)


SMALL_SUB_GROUPS = zero(3, name="_sub_groups", sub_group_size=20)


@on(ONE_DEVICE, FSDP, ZERO_0, ZERO_2, SMALL_SUB_GROUPS)
def test_a_released_checkpoint_keeps_its_state_and_gains_the_decay(layout, tmp_path):
    assert_migrates(layout, tmp_path)


@on(FSDP.with_options(save_distributed_checkpoint=False))
def test_so_does_one_file_under_fsdp(layout, tmp_path):
    assert_migrates(layout, tmp_path)


@on(ZERO_0, ZERO_2)
def test_in_half_precision_the_master_weights_move_too(layout, tmp_path):
    arguments = {"decay": 0.0, "precision": "bf16-true"}
    fit(layout, AsReleased, stop=2, save=tmp_path / "saved.ckpt", **arguments)
    resumed = fit(layout, Model, load=tmp_path / "saved.ckpt", **arguments)
    assert torch.equal(resumed.weights[-1], fit(layout, AsReleased, **arguments).weights[-1])


@on(deepspeed_config({"zero_optimization": {"stage": 1}, "data_types": {"grad_accum_dtype": "fp32"}}))
def test_a_state_that_cannot_be_moved_goes_on_in_its_saved_groups(layout, tmp_path):
    fit(layout, AsReleased, stop=2, save=tmp_path / "saved.ckpt", precision="bf16-true")
    resumed = fit(layout, Model, load=tmp_path / "saved.ckpt", precision="bf16-true")
    assert resumed.warned("cannot be moved")
    assert torch.equal(resumed.weights[-1], fit(layout, AsReleased, precision="bf16-true").weights[-1])


class WithReleasedKey(Model):
    """What version 0.1.0 made of a config's `optimizer`."""

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), RATE, (0.9, 0.95), weight_decay=DECAY)


@on(ONE_DEVICE, ZERO_2)
def test_a_released_run_with_a_configs_optimizer_goes_on_as_it_was(layout, tmp_path):
    fit(layout, WithReleasedKey, stop=2, save=tmp_path / "saved.ckpt")
    resumed = fit(layout, Model, load=tmp_path / "saved.ckpt")
    assert resumed.warned("has one group")
    assert resumed.warned("had no schedule")
    assert torch.equal(resumed.weights[-1], fit(layout, WithReleasedKey).weights[-1])
