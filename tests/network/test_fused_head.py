"""A module with ``hidden_states`` and ``output_head``, on every engine and with every kind of head."""

from dataclasses import dataclass

import lightning as L
import peft
import pytest
import torch
from torch import nn

from lit_loss import MaskedDiffusionMixin, TokenLossMixin
from lit_loss.models import CausalLM, DiffusionLM
from tests.harness.diffusion import assert_exact_with_noise, packed
from tests.harness.exactness import assert_exact, assert_updates
from tests.harness.heads import per_token_kernel
from tests.harness.layouts import DDP, ENGINES, FSDP, ONE_DEVICE, TENSOR, ZERO_3, on
from tests.harness.parallel import Fused, FusedDiffusion, FusedLM, Tied, TiedLM
from tests.harness.precision import BFLOAT16, FLOAT16, scaled_float16
from tests.harness.reference import rows_of, windows_of
from tests.harness.runs import assert_all_raise, fit
from tests.harness.tasks import VOCAB, TinyLM, pad, ragged_shards, shards_with, weighted_row

GATHERING = (ONE_DEVICE, ZERO_3, FSDP)


class NeverMakesLogits(FusedLM):
    def hidden_states(self, batch):
        return super().hidden_states(batch)

    def forward(self, input_ids):
        raise AssertionError("The logits were made whole.")


@on(*ENGINES)
def test_uneven_ranks_with_an_empty_microbatch_are_exact(layout):
    shards = shards_with([3, 0, 5], [0])[: layout.ranks]
    assert_exact(layout, Fused(NeverMakesLogits), shards, 2, validation=shards)


@on(DDP, ZERO_3)
def test_diffusion_is_exact(layout):
    assert_exact_with_noise(layout, FusedDiffusion({"block_size": 3}, packed), ragged_shards(2, [3, 1]), 2)


@on(*GATHERING, TENSOR)
def test_a_tied_head_is_exact(layout):
    assert_exact(layout, Tied(TiedLM), ragged_shards(layout.ranks, 3), 2)


def test_a_compiled_module_is_exact():
    class Compiled(Fused):
        def module(self):
            return torch.compile(super().module(), backend="aot_eager")

    shards = ragged_shards(1, 3)
    assert_exact(ONE_DEVICE, Compiled(), shards, 2, validation=shards)


def frozen(net):
    net.head.requires_grad_(False)


def with_lora(net, **options):
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=["head"], init_lora_weights=False, **options)
    peft.inject_adapter_in_model(config, net)
    net.mix.requires_grad_(True)


def with_dora(net):
    with_lora(net, use_dora=True)


def not_linear(net):
    net.head = nn.Sequential(nn.LayerNorm(8), net.head)


def with_hook(net):
    net.head.register_forward_hook(lambda module, inputs, logits: 2 * logits)


@dataclass
class Changed(Fused):
    change: object = None

    def build(self):
        self.change(net := TinyLM(self.columns))
        return net


@on(*GATHERING)
@pytest.mark.parametrize("change", [frozen, with_lora, not_linear, with_hook])
def test_any_head_is_exact(layout, change):
    assert_exact(layout, Changed(change=change), ragged_shards(layout.ranks, [3, 1], make_row=weighted_row), 2)


def test_a_variant_of_lora_is_called_as_it_is():
    task, rows = Changed(change=with_dora), rows_of(ragged_shards(1, 2))
    value = task.module().loss_terms(pad(rows))["tokens"].local_value()
    assert value.item() == pytest.approx(task.objective(task.network(), rows).item(), rel=1e-5)


@on(*GATHERING, TENSOR)
def test_bfloat16_differs_by_rounding_alone(layout):
    task, shards = Fused(learning_rate=8.0), ragged_shards(layout.ranks, [3, 2])
    outcomes = fit(layout, task, shards, accumulate_grad_batches=4, precision="bf16-mixed")
    assert_updates(outcomes, task, windows_of(shards, 4), tolerance=BFLOAT16)


@on(ONE_DEVICE, FSDP, TENSOR)
def test_scaled_float16_differs_by_rounding_alone_and_an_overflow_skips(layout):
    shards = ragged_shards(layout.ranks, 4)
    outcomes = fit(layout, Fused(), shards, accumulate_grad_batches=2, plugins=scaled_float16(2.0**30))
    assert_updates(outcomes, Fused(), [None, windows_of(shards, 2)[1]], tolerance=FLOAT16)


class WithKernel:
    """A kernel is refused unless the head is fused, so it also shows that an engine's hooks are recognized."""

    def setup(self, stage):
        self.head_kernel = self.kernel

    def kernel(self, hidden, weight, targets, **options):
        self.seen.append(len(weight))
        return per_token_kernel(hidden, weight, targets, **options)


@on(*GATHERING)
@pytest.mark.parametrize("change", [lambda net: None, with_lora], ids=["plain", "lora"])
def test_a_users_kernel_scores_the_real_columns(layout, change):
    task = Changed(type("LM", (WithKernel, FusedLM), {}), change=change)
    assert assert_exact(layout, task, shards_with([3, 0, 2], [1])[: layout.ranks], 2)[0].result == [VOCAB] * 3


def test_a_users_kernel_never_sees_the_mask_column():
    module_class = type("Denoiser", (WithKernel, FusedDiffusion.module_class), {})
    task = FusedDiffusion({"mask_token_id": 11, "vocab_size": 14}, module_class=module_class)
    assert assert_exact_with_noise(ONE_DEVICE, task, ragged_shards(1, 2), 2)[0].result == [13] * 2


def test_a_module_needs_no_forward_and_its_cap_holds_for_sampling_too():
    class Bare(TokenLossMixin, L.LightningModule):
        def __init__(self, **options):
            super().__init__(shift=True, head_softcap=0.5, **options)
            self.net = Fused().network()

        hidden_states, output_head = FusedLM.hidden_states, FusedLM.output_head

    batch = pad(rows_of(ragged_shards(1, 2)))
    logits = 0.5 * (Fused().network()(batch["input_ids"]) / 0.5).tanh()
    expected = nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:])
    for module in (Bare(), Bare(fused_head=False)):
        torch.testing.assert_close(module.training_step(batch), expected)
    assert Bare().generate(batch["input_ids"][:1, :2], max_new_tokens=1, temperature=0)[0, 2] == logits[0, 1].argmax()


@pytest.mark.parametrize(
    ("base", "method"), [(CausalLM, "forward"), (CausalLM, "token_logits"), (DiffusionLM, "denoise")]
)
def test_a_subclass_that_changes_the_logits_is_not_bypassed(base, method):
    def uniform(self, input_ids, *args):
        return torch.zeros(1, 4, 257)

    module = type("Uniform", (base,), {method: uniform})(width=8, layers=1)
    value = module.loss_terms({"input_ids": torch.tensor([[1, 2, 3, 4]])})["tokens"].local_value()
    assert value.exp().item() == pytest.approx(257)


@pytest.mark.parametrize("place", ["", "net"])
def test_a_hook_on_a_shipped_module_is_not_bypassed(place):
    module = CausalLM(width=8, layers=1)
    module.get_submodule(place).register_forward_hook(lambda module, inputs, logits: 0 * logits)
    assert module.validation_step({"input_ids": torch.tensor([[1, 2, 3]])}).exp().item() == pytest.approx(257)


def test_a_shipped_module_caps_its_logits_fused_or_not_and_saves_no_kernel():
    batch, module = {"input_ids": torch.tensor([[1, 2, 3]])}, CausalLM(head_softcap=0.5, head_kernel=per_token_kernel)
    fused, module.fused_head = module.validation_step(batch), False
    torch.testing.assert_close(module.validation_step(batch), fused)
    assert module(batch["input_ids"]).abs().max() <= 0.5
    assert "head_kernel" not in module.hparams


def test_diffusion_samples_through_forward_and_its_arguments():
    class Steered(FusedDiffusion.module_class):
        def hidden_states(self, batch):
            return super().hidden_states(batch)

        def forward(self, input_ids, token):
            return 100.0 * nn.functional.one_hot(torch.full_like(input_ids, token), 16)

    module, prompt = FusedDiffusion(module_class=Steered).module(), torch.tensor([[1]])
    assert module.generate(prompt, max_new_tokens=2, token=7).tolist() == [[1, 7, 7]]
    with pytest.raises(ValueError, match="temprature"):
        module.generate(prompt, max_new_tokens=2, token=7, temprature=0)


def test_a_second_batch_in_a_step_is_scored_at_its_own_positions():
    class AlsoFlipped(FusedLM):
        def training_step(self, batch):
            whole = {"input_ids": batch["input_ids"].flip(1)}
            with torch.no_grad():
                logits = self(whole["input_ids"])[:, :-1, :VOCAB].transpose(1, 2)
                expected = nn.functional.cross_entropy(logits, whole["input_ids"][:, 1:])
                torch.testing.assert_close(self.loss_terms(whole)["tokens"].local_value(), expected)
            return super().training_step(batch)

    assert_exact(ONE_DEVICE, Fused(AlsoFlipped), ragged_shards(1, 2), 2)


def test_diffusion_refuses_a_second_batch_with_the_same_scored_positions():
    class TwoViews(FusedDiffusion.module_class):
        def training_step(self, batch):
            self.loss_terms(batch | {"input_ids": (batch["input_ids"] + 1) % VOCAB})
            return super().training_step(batch)

    outcomes = fit(ONE_DEVICE, FusedDiffusion(module_class=TwoViews), ragged_shards(1, 1), may_fail=True)
    assert_all_raise(outcomes, ValueError, "only its own microbatch")


@on(ZERO_3, FSDP)
@pytest.mark.parametrize("fault", ["label", "shape"])
def test_one_ranks_bad_batch_is_raised_on_all_and_changes_nothing(layout, fault):
    shards = shards_with([3], [4])
    row = shards[1][0][0]
    row["labels"] = row["labels"][:-1] if fault == "shape" else row["labels"].clamp(min=16)

    class AllColumns(FusedLM):
        def setup(self, stage):
            self.vocab_size = None  # so that nothing is known before the step

    outcomes = fit(layout, Fused(AllColumns), shards, may_fail=True)
    assert_all_raise(outcomes, ValueError, "hidden states have shape" if fault == "shape" else "outside the vocabulary")
    assert all(len(outcome.weights) == 1 for outcome in outcomes)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"head_kernel": per_token_kernel}, "needs the fused output layer"), ({"head_softcap": 3.0}, "is not defined")],
)
def test_a_heads_options_are_refused_without_a_head(options, message):
    class Plain(MaskedDiffusionMixin, L.LightningModule):
        pass

    with pytest.raises(ValueError, match=message):
        Plain(mask_token_id=3, **options).loss_terms({"input_ids": torch.tensor([[1]])})
