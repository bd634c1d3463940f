"""``StartingWeights`` on a module of the user's, through all that can happen to one."""

import copy
import pickle

import lightning as L
import pytest
import torch
from torch import nn

from lit_loss.network import StartingWeights
from tests.harness.runs import QUIET, loader_of

INPUTS = torch.randn(4, 3, 4, generator=torch.Generator().manual_seed(0))


class Module(L.LightningModule):
    """With tied weights, running statistics, dropout, and layers that read their weights in unusual ways."""

    def __init__(self, width=4):
        super().__init__()
        self.first, self.last, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(3)
        self.attention, self.recurrent = nn.MultiheadAttention(4, 2, dropout=0.5), nn.GRU(4, 4)
        self.last.weight, self.scale = self.first.weight, nn.Parameter(torch.rand(width))
        self.start = StartingWeights(self)

    def forward(self, inputs):
        hidden = self.norm(self.first(inputs))
        return self.last(self.recurrent(self.attention(hidden, hidden, hidden)[0])[0]) * self.scale

    def training_step(self, batch):
        return (self(batch) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)

    def on_save_checkpoint(self, checkpoint):
        """Like the next, it does not call ``super()``."""

    def on_load_checkpoint(self, checkpoint):
        pass


def outputs(module):
    return copy.deepcopy(module).eval()(INPUTS).detach()


def at_start(module):
    with module.start.in_place():
        return module(INPUTS)


def train(module, **arguments):
    trainer = L.Trainer(accelerator="cpu", logger=False, max_epochs=1, **QUIET, **arguments)
    trainer.fit(module, loader_of([INPUTS] * 2))
    return trainer


def test_they_are_what_the_first_fit_started_from_until_they_are_reset(tmp_path):
    module = Module()
    torch.testing.assert_close(at_start(module), outputs(module))
    module.load_state_dict(Module().state_dict())
    expected = outputs(module)
    train(module).save_checkpoint(tmp_path / "saved.ckpt")
    trained = outputs(module)
    assert not torch.allclose(trained, expected)
    loaded = Module.load_from_checkpoint(tmp_path / "saved.ckpt", weights_only=True)
    train(loaded)
    for one in (module, loaded, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        torch.testing.assert_close(at_start(one), expected)
    assert module.training
    assert torch.equal(outputs(module), trained)
    module.start.reset()
    train(module)
    torch.testing.assert_close(at_start(module), trained)


def test_a_weight_that_is_unfrozen_later_is_copied_then():
    module = Module()
    expected = outputs(module)
    module.first.requires_grad_(False)
    train(module)
    train(module.requires_grad_(True))
    torch.testing.assert_close(at_start(module), expected)


def test_forked_ranks_hand_them_back(monkeypatch):
    # Otherwise Lightning gives the rank every core, and OpenMP hangs after a fork if an earlier test used its threads.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    module = Module()
    expected = outputs(module)
    train(module, devices=1, strategy="ddp_fork")
    assert not torch.allclose(outputs(module), expected)
    torch.testing.assert_close(at_start(module), expected)


def test_a_module_of_another_shape_is_refused():
    module, other = Module(), Module(width=1)
    train(module)
    module.on_save_checkpoint(checkpoint := {})
    other.on_load_checkpoint(checkpoint)
    with pytest.raises(ValueError, match="scale of shape"):
        at_start(other)


class Listing(nn.Linear):
    def forward(self, inputs):
        return nn.functional.linear(inputs, *self.parameters())


@pytest.mark.parametrize("layer", [lambda: Listing(4, 4), lambda: torch.jit.script(nn.Linear(4, 4))])
def test_a_layer_that_would_use_the_trained_values_is_refused(layer):
    module = Module()
    module.last = layer()
    train(module)
    with pytest.raises(ValueError, match=r"last\.weight is not read as an attribute"):
        at_start(module)


def test_a_codebook_is_kept_and_a_weight_may_lend_its_dtype():
    class Averaging(nn.Linear):
        def forward(self, inputs):
            weight = next(self.parameters())
            self.codes = self.codes + 0.1 if self.training else self.codes
            return super().forward(inputs.to(weight).type_as(weight) @ self.codes) + weight.data.new_zeros(4)

    module = Module()
    module.last = Averaging(4, 4)
    module.last.register_buffer("codes", torch.eye(4))
    before = outputs(module)
    train(module)
    torch.testing.assert_close(at_start(module), before)
