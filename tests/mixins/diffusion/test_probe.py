"""The probe of what a denoiser sees: each fault is named, the advice mends it, and a right network hears nothing."""

import random
import warnings
from typing import ClassVar

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torchmetrics import SumMetric
from transformers import AutoModelForCausalLM

from lit_loss import DiffusionGRPOMixin, LossTerm, MaskedDiffusionMixin, PreferenceMixin
from lit_loss.functional.diffusion.blocks import block_diffusion_mask
from lit_loss.mixins.diffusion.probe import verdicts
from lit_loss.models import DiffusionLM, PretrainedDiffusionLM
from tests.harness.diffusion import MASK, Denoiser, Diffusion, left_padded, packed, right_padded
from tests.harness.grpo import GRPO, Policy
from tests.harness.layouts import DDP, FSDP, ONE_DEVICE, TENSOR_SEQUENCE, ZERO_3, on
from tests.harness.parallel import FusedDenoiser, FusedDiffusion
from tests.harness.pretrained import save_decoder
from tests.harness.runs import QUIET, assert_all_raise, loader_of, run
from tests.harness.tasks import VOCAB

CAUSAL, BLIND, ANSWERS = "does not see to its right", "sees no other token", "sees its answers: its outputs"
BLOCK_MASK, POSITIONS = "does not obey the `attention_mask`", "ignores `position_ids`"
PADDING, DOCUMENTS, UNPROBED = "sees padding", "sees other documents", "could not be probed"
FINDINGS = (CAUSAL, BLIND, ANSWERS, BLOCK_MASK, POSITIONS, PADDING, DOCUMENTS, UNPROBED)
WIDTH = 16


def rows(*lengths, prompt=1):
    """Each starts with the token 1 and ends with 2. The id 0 is left for padding."""
    generator, made = torch.Generator().manual_seed(sum(lengths)), []
    for length in lengths:
        ids = torch.randint(3, VOCAB, (length,), generator=generator)
        ids[0], ids[-1] = 1, 2
        made.append({"input_ids": ids, "labels": ids.masked_fill(torch.arange(length) < prompt, -100)})
    return made


EVEN, PADDED, PACKED = right_padded(rows(12, 12)), right_padded(rows(12, 7, 9)), packed(rows(7, 6, 5, 6))


def visible(input_ids, attention_mask=None, position_ids=None):
    """What a right network attends to."""
    if attention_mask is not None and attention_mask.ndim == 4:
        return attention_mask
    kept = torch.ones_like(input_ids) > 0 if attention_mask is None else attention_mask != 0
    documents = torch.zeros_like(input_ids) if position_ids is None else (position_ids == 0).cumsum(1)
    allowed = kept[:, None] & (documents[:, :, None] == documents[:, None])
    return (allowed | torch.eye(input_ids.shape[1], dtype=torch.bool))[:, None]


class Own(MaskedDiffusionMixin, L.LightningModule):
    """One layer of attention. Each subclass changes one thing."""

    def __init__(self, **options):
        super().__init__(mask_token_id=MASK, vocab_size=VOCAB, **options)
        torch.manual_seed(0)
        self.embedding, self.position = nn.Embedding(VOCAB + 1, WIDTH), nn.Embedding(32, WIDTH)
        self.qkv, self.head = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, VOCAB)
        self.add_parts()

    def add_parts(self):
        pass

    def forward(self, input_ids, attention_mask=None, position_ids=None, mask_rate=None):
        mask = self.mask(input_ids, attention_mask, position_ids)
        hidden = self.embedding(input_ids) + self.position(self.positions(input_ids, position_ids))
        return self.head(hidden + self.mixed(hidden, mask, mask_rate))

    def mask(self, *inputs):
        return visible(*inputs)

    def positions(self, input_ids, position_ids):
        return torch.arange(input_ids.shape[1]) if position_ids is None else position_ids

    def mixed(self, hidden, mask, rate):
        return 3 * F.scaled_dot_product_attention(*self.qkv(hidden)[:, None].chunk(3, -1), attn_mask=mask)[:, 0]

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=0.05)


def own(**methods):
    return type("Changed", (Own,), methods)


def found_in(messages):
    return sorted(finding for message in messages for finding in FINDINGS if finding in str(message))


def findings(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return found_in(warning.message for warning in caught)


def trainer(**arguments):
    return L.Trainer(**{"accelerator": "cpu", "logger": False, "max_epochs": 1} | QUIET | arguments)


def in_training(module, *batches, **arguments):
    return findings(lambda: trainer(**arguments).fit(module, loader_of(batches)))


def in_scoring(module, batch):
    return findings(lambda: module.log_likelihood(**batch, draws=1))


def in_sampling(module, batch=PADDED):
    prompts = {key: batch[key][:, 5:9] for key in ("input_ids", "attention_mask")}
    return findings(lambda: module.generate(**prompts, max_new_tokens=6, steps=1))


# Faults.

Causal = own(mask=lambda self, *inputs: visible(*inputs).tril())
Unmasked = own(mask=lambda self, *inputs: None)
AddsTheMask = own(mask=lambda self, *inputs: visible(*inputs).float())  # as eager attention does
IgnoresPacks = own(mask=lambda self, ids, mask, positions: visible(ids, mask))
ByColumn = own(positions=lambda self, ids, positions: torch.arange(ids.shape[1]))
ReadsInputIds = own(denoise=lambda self, noised, rate, batch: self.token_logits(batch))
ReadsLabels = own(
    denoise=lambda self, noised, rate, batch: (
        self(noised, batch["attention_mask"], batch.get("position_ids"))
        + F.one_hot(batch["labels"].clamp(min=0), VOCAB)
    )
)


class Convolves(Own):
    def add_parts(self):
        self.convolution = nn.Conv1d(WIDTH, WIDTH, 5, padding="same")

    def mixed(self, hidden, mask, rate):
        return 3 * self.convolution(hidden.mT).mT


FAULTS = {
    "causal": (Causal, {}, EVEN, [CAUSAL]),
    "causal and shifted": (Causal, {"shift_logits": True}, PADDED, [CAUSAL]),
    "causal within blocks": (
        own(mask=lambda self, *inputs: visible(*inputs) & ~torch.block_diag(*[torch.ones(4, 4).triu(1)] * 6).bool()),
        {"block_size": 4},
        EVEN,
        [CAUSAL],
    ),
    "ignores the block mask": (Unmasked, {"block_size": 4}, EVEN, [BLOCK_MASK]),
    "ignores the mask of blocks of 1": (Unmasked, {"block_size": 1, "shift_logits": True}, EVEN, [BLOCK_MASK]),
    "a mask for smaller blocks": (
        own(mask=lambda self, ids, *_: block_diffusion_mask(torch.arange(12)[None] // 2, ids[:1, :12] >= 0, None)),
        {"block_size": 4},
        EVEN,
        [BLOCK_MASK],
    ),
    "adds the block mask": (AddsTheMask, {"block_size": 3}, EVEN, [BLOCK_MASK]),
    "positions by column": (ByColumn, {"block_size": 4}, EVEN, [POSITIONS]),
    "reads input_ids": (ReadsInputIds, {}, PACKED, [ANSWERS]),
    "reads labels": (ReadsLabels, {}, PADDED, [ANSWERS]),
    "reads labels in blocks": (ReadsLabels, {"block_size": 4}, EVEN, [ANSWERS]),
    "sees padding": (Unmasked, {}, PADDED, [PADDING]),
    "sees padding on the left": (Unmasked, {}, left_padded(rows(12, 7)), [PADDING]),
    "convolves over padding": (Convolves, {}, PADDED, [PADDING]),
    "ignores packs": (IgnoresPacks, {}, PACKED, [DOCUMENTS]),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("kind", "options", "batch", "expected"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_named_once_and_a_right_network_is_not(kind, options, batch, expected, dtype):
    if kind is AddsTheMask and dtype is torch.bfloat16:
        kind = own(mask=lambda self, *inputs: visible(*inputs).to(dtype))
    module = kind(**options).to(dtype)
    assert in_scoring(module, batch) == expected
    assert in_scoring(module, batch) == []
    assert in_scoring(Own(**options).to(dtype), batch) == []
    assert in_scoring(kind(**options, probe_denoiser=False).to(dtype), batch) == []


def test_a_network_that_ignores_the_block_mask_is_warned_of_wherever_it_is_used():
    def module():
        return Unmasked(block_size=4)

    assert in_training(module(), EVEN, EVEN, EVEN) == [BLOCK_MASK]
    for stage in ("validate", "test"):
        assert findings(lambda s=stage: getattr(trainer(), s)(module(), loader_of([EVEN]), verbose=False)) == [
            BLOCK_MASK
        ]
    assert findings(lambda: module().loss_terms(EVEN)) == [BLOCK_MASK]
    assert in_sampling(module(), EVEN) == [BLOCK_MASK]


@pytest.mark.parametrize("options", [{}, {"block_size": 4}, {"block_size": 1, "shift_logits": True}], ids=str)
def test_generate_probes_the_rows_as_it_shows_them(options):
    assert in_sampling(Own(**options)) == in_sampling(Noisy(**options)) == []
    assert (BLOCK_MASK if options else PADDING) in in_sampling(Unmasked(**options))
    assert in_sampling(Causal(**options)) == [CAUSAL] * (options.get("block_size") != 1)


def test_a_step_of_the_users_own_is_probed_on_the_rows_that_it_scores():
    class Wraps(Unmasked):
        def validation_step(self, batch):
            return super().validation_step(batch["rows"])

    loader = loader_of([{"rows": PADDED}] * 2)
    assert findings(lambda: trainer().validate(Wraps(), loader, verbose=False)) == [PADDING]


def test_padding_and_packs_are_checked_when_they_first_come():
    assert in_training(Unmasked(), EVEN, EVEN) == []
    assert in_training(Unmasked(), EVEN, EVEN, PADDED, EVEN, packed(rows(6, 6))) == sorted([PADDING, DOCUMENTS])


def test_preferences_probe_the_model_on_whichever_side_is_padded_and_its_reference_too():
    def learner(kind, reference=None):
        return type("Learner", (PreferenceMixin, kind), {"reference_model": lambda _: reference})()

    pairs = {"chosen": EVEN, "rejected": right_padded(rows(9, 5))}
    assert in_training(learner(Own), pairs) == []
    assert in_training(learner(Unmasked), pairs, pairs) == [PADDING]
    with pytest.warns(UserWarning, match=f"In the frozen reference: The denoiser {CAUSAL}"):
        trainer().fit(learner(Own, Causal().requires_grad_(False)), loader_of([pairs]))


@pytest.mark.parametrize(("kind", "expected"), [(Own, []), (Causal, [CAUSAL]), (Unmasked, [PADDING])])
def test_grpo_probes_its_policy_before_the_first_rollouts(kind, expected):
    rewards = {"sum": lambda rollouts: rollouts.input_ids.sum(1).float()}
    options = {"rollout_sampler": "confidence", "likelihood": "one_pass", "max_new_tokens": 4, "group_size": 2}
    module = type("Policy", (DiffusionGRPOMixin, kind), {})(rewards=rewards, **options)
    prompts = {key: PADDED[key] for key in ("input_ids", "attention_mask")}
    assert in_training(module, prompts, prompts) == expected


# No false alarms.


class Noisy(Own):
    """Its dropout stays on in evaluation, and it takes -log(1 - rate) and log(rate)."""

    def mixed(self, hidden, mask, rate):
        time = -torch.log1p(-rate.clamp(max=1 - 1e-7)) + rate.log() / 100
        return F.dropout(super().mixed(hidden + time[..., None].to(hidden), mask, rate), 0.3)


class Experts(Own):
    def add_parts(self):
        self.router = nn.Linear(WIDTH, 4)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def mixed(self, hidden, mask, rate):
        for _ in range(2):
            hidden = hidden + super().mixed(hidden, mask, rate)
            choices, result = self.router(hidden).argmax(-1), torch.zeros_like(hidden)
            for index, expert in enumerate(self.experts):
                result[choices == index] = expert(hidden[choices == index])
            hidden = result
        return hidden


class Multihead(Own):
    def add_parts(self):
        self.attention = nn.MultiheadAttention(WIDTH, 1, batch_first=True)

    def mixed(self, hidden, mask, rate):
        return 3 * self.attention(hidden, hidden, hidden, attn_mask=~mask[:, 0])[0]


class MasksItsConvolution(Convolves):
    def forward(self, input_ids, attention_mask):
        return self.head(self.mixed(self.embedding(input_ids) * attention_mask[..., None], None, None))


class TakesLengths(Own):
    """It finds the padding from another key, and has inputs for each row and for all rows."""

    def forward(self, input_ids, lengths, table, names):
        assert len(names) == len(input_ids)
        return super().forward(input_ids, torch.arange(input_ids.shape[1]) < lengths[:, None]) + table.sum()


class CarriesOver(Own):
    """As MDLM's parameterization does, it is sure of a token that is not masked."""

    def denoise(self, noised_ids, mask_rate, batch):
        logits = self(noised_ids, batch["attention_mask"]).log_softmax(-1)
        sure = F.one_hot(noised_ids.clamp(max=VOCAB - 1), VOCAB).to(logits).log()
        return torch.where(noised_ids[..., None] == MASK, logits, sure)


class CausalPrompt(Own):
    def denoise(self, noised_ids, mask_rate, batch):
        mask = visible(noised_ids, batch["attention_mask"])
        return self(noised_ids, torch.where((batch["labels"] == -100)[:, None, :, None], mask.tril(), mask))


def within(allowed):
    def mask(self, ids, *inputs):
        columns = torch.arange(ids.shape[1])
        return visible(ids, *inputs) & allowed(columns[:, None], columns)

    return own(mask=mask)


FirstHalf = own(denoise=lambda self, noised, rate, batch: Own.denoise(self, noised, rate, batch)[:, :12])
EXTRAS = {"lengths": PADDED["attention_mask"].sum(1), "table": torch.ones(3, 5), "names": ["a", "b", "c"]}
RIGHT = {
    "dropout and a rate": (Noisy, {}, PACKED),
    "dropout and a rate in blocks": (Noisy, {"block_size": 3, "shift_logits": True}, PACKED),
    "experts": (Experts, {}, PACKED),
    "experts in blocks": (Experts, {"block_size": 4}, PADDED),
    "sliding window": (within(lambda query, key: (query - key).abs() <= 1), {}, PACKED),
    **{f"windows of {n}": (within(lambda q, k, n=n: q // n == k // n), {}, PADDED) for n in (2, 3, 6, 7)},
    "convolution": (MasksItsConvolution, {}, PADDED),
    "padding by its id": (own(mask=lambda self, ids, *_: visible(ids, ids != 0)), {}, PADDED),
    "documents by their start": (
        own(mask=lambda self, ids, mask, _: visible(ids, mask, (ids != 1).long())),
        {},
        PACKED,
    ),
    "other keys": (TakesLengths, {}, PADDED | EXTRAS),
    "a mask of the user's": (Own, {}, PADDED | {"attention_mask": visible(PADDED["labels"], PADDED["attention_mask"])}),
    "carries over": (CarriesOver, {}, PADDED),
    "causal prompt": (CausalPrompt, {}, right_padded(rows(12, 11, prompt=8))),
    "the mask for eager attention": (
        own(mask=lambda self, *inputs: torch.where(visible(*inputs), 0.0, -torch.inf).to(self.dtype)),
        {"block_size": 4},
        PACKED,
    ),
    "the mask for nn.MultiheadAttention": (Multihead, {"block_size": 4}, PACKED),
    "blocks of 1": (Own, {"block_size": 1}, PACKED),
    "blocks of 1, shifted": (Own, {"block_size": 1, "shift_logits": True}, PADDED),
    "first half alone": (FirstHalf, {"block_size": 4}, PADDED),
    "canvas": (Own, {"canvas_length": 14, "end_token_id": 2}, PADDED),
    "nothing to score": (Own, {}, right_padded(rows(4, 3, prompt=4))),
}


@pytest.mark.filterwarnings("ignore:The rows are padded")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("kind", "options", "batch"), RIGHT.values(), ids=RIGHT)
def test_a_right_network_hears_nothing(kind, options, batch, dtype):
    assert findings(lambda: kind(**options).to(dtype).loss_terms(batch)) == []


@pytest.mark.parametrize("seed", range(4))
def test_no_layout_of_short_rows_raises_an_alarm(seed):
    draw = random.Random(seed)
    for _ in range(25):
        lengths = [draw.randint(1, 5) for _ in range(draw.randint(1, 4))]
        batch = draw.choice([right_padded, left_padded, packed])(rows(*lengths, prompt=draw.randint(0, 2)))
        options = {"block_size": draw.choice([None, 1, 2, 3]), "shift_logits": draw.random() < 0.5}
        assert in_scoring(Own(**options), batch) == [], (batch, options)


def test_rows_too_short_to_tell_put_the_probe_off():
    assert in_training(Causal(), right_padded(rows(2, 2)), EVEN) == [CAUSAL]


def test_a_network_that_the_probe_cannot_call_still_trains():
    class NeedsItsStep(Own):
        def training_step(self, batch):
            self.scale = 2
            return super().training_step(batch)

        def mixed(self, *inputs):
            return super().mixed(*inputs) * vars(self).pop("scale")

    assert in_training(module := NeedsItsStep(), EVEN, EVEN, EVEN) == [UNPROBED]
    assert module.global_step == 3


def test_a_key_that_a_transfer_hook_adds_reaches_the_probe():
    class Adds(Causal):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch | {"scale": torch.tensor(2.0)}

        def denoise(self, noised_ids, mask_rate, batch):
            return self(noised_ids) * batch["scale"]

    assert in_training(Adds(), EVEN) == [CAUSAL]


# Gates that start at zero.


def gated(kind):
    class Gated(kind):
        probed_at: ClassVar = set()  # on the class, where the probe does not put it back

        def add_parts(self):
            self.gate = nn.Parameter(torch.zeros(WIDTH))
            nn.init.zeros_(self.head.weight)

        def mixed(self, *inputs):
            if self.is_filler:
                self.probed_at.add(self.global_step)
            return self.gate * super().mixed(*inputs)

    return Gated


def test_a_network_whose_gates_start_at_zero_is_probed_once_they_are_open_and_then_no_more():
    right, leaking = gated(Own)(block_size=4), gated(Unmasked)(block_size=4)
    assert in_scoring(leaking, EVEN) == []
    assert in_training(leaking, *[EVEN] * 20) == [BLOCK_MASK]
    assert in_training(right, *[EVEN] * 20) == []
    assert right.probed_at in ({0, 1, 3}, {0, 1, 3, 7})


def test_gates_that_never_open_are_warned_of(monkeypatch):
    monkeypatch.setattr(verdicts, "BLIND_AFTER", 10)
    module = gated(Own)()
    module.gate.requires_grad_(False)
    assert in_training(module, *[EVEN] * 33) == [BLIND]
    assert module.probed_at == {0, 1, 3, 7, 15, 31}


# No trace.


class Stateful(Own):
    """Its every pass draws, counts and logs, whatever its mode."""

    def add_parts(self):
        self.norm, self.dropout, self.calls = nn.BatchNorm1d(WIDTH), nn.Dropout(0.2), SumMetric()
        self.generator, self.numbers = torch.Generator().manual_seed(0), np.random.default_rng(0)
        self.register_buffer("in_place", torch.zeros(()))
        self.register_buffer("replaced", torch.zeros(()))

    def mixed(self, hidden, mask, rate):
        self.in_place += 1
        self.replaced = self.replaced + 1
        self.calls.update(1)
        self.log("calls", self.calls.compute())
        draws = random.random() + np.random.rand() + self.numbers.random() + torch.rand((), generator=self.generator)
        hidden = self.dropout(self.norm(hidden.mT).mT) * (draws + torch.rand(()) + self.replaced) / 4
        return super().mixed(hidden, mask, rate)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_training_is_the_same_to_the_bit_with_the_probe_and_without(precision):
    results = []
    for is_on in (True, False):
        random.seed(0), np.random.seed(0)
        module = Stateful(probe_denoiser=is_on)
        assert in_training(module, EVEN, EVEN, PADDED, PACKED, precision=precision, accumulate_grad_batches=2) == []
        draws = [random.random(), np.random.rand(), torch.rand(())]
        results.append([module.state_dict(), module.trainer.callback_metrics["calls"], draws])
    torch.testing.assert_close(*results, rtol=0, atol=0)


class Remembers(Own):
    """It counts, collects losses for its step, carries over its last pass, and caches a table with its length."""

    def add_parts(self):
        self.calls, self.losses, self.uses, self.last, self.length = 0, [], torch.zeros(()), 0, 0
        self.register_buffer("table", torch.zeros(0), persistent=False)
        self.register_buffer("edges", torch.eye(2).to_sparse())
        self.qkv.register_forward_hook(lambda _, inputs, output: self.losses.append(output.square().mean()))

    def mixed(self, hidden, mask, rate):
        if (length := hidden.shape[1]) > self.length:
            self.length, self.table = length, torch.arange(length).cos()
        self.calls += 1
        self.uses += 1
        mixed = super().mixed(hidden + self.table[:length, None] + self.last, mask, rate) / (self.calls + self.uses)
        self.last = mixed.detach().mean()
        return mixed

    def loss_terms(self, batch):
        (term,) = super().loss_terms(batch).values()
        losses, self.losses = self.losses, []
        return {"tokens": LossTerm(term.total + torch.stack(losses).mean(), term.count)}


class MergesOnEval(Own):
    """As in loralib, `eval()` folds an adapter into the weights."""

    def add_parts(self):
        self.adapter, self.merged = nn.Parameter(torch.ones(VOCAB)), False

    def train(self, mode=True):
        self.merge(not mode)
        return super().train(mode)

    def merge(self, is_wanted):
        self.head.bias.data += (is_wanted - self.merged) * self.adapter.data
        self.merged = is_wanted

    def forward(self, input_ids):
        return super().forward(input_ids) + (0 if self.merged else self.adapter)


class MergesInItsPass(MergesOnEval):
    train = Own.train

    def forward(self, input_ids):
        self.merge(not self.training)
        return super().forward(input_ids)


@pytest.mark.parametrize("kind", [Remembers, MergesOnEval, MergesInItsPass])
def test_state_in_plain_attributes_does_not_change_the_updates(kind):
    modules = kind(), kind(probe_denoiser=False)
    batches = [EVEN, PADDED, PACKED] if kind is Remembers else [EVEN, EVEN]
    assert [in_training(module, *batches) for module in modules] == [[], []]
    exactly = {} if kind is MergesInItsPass else {"rtol": 0, "atol": 0}  # adding and subtracting rounds
    torch.testing.assert_close(*(dict(module.named_parameters()) for module in modules), **exactly)


def test_the_places_of_an_image_stay_as_they_are():
    class Sees(Causal):
        def forward(self, input_ids, image):
            hidden = self.embedding(input_ids)
            hidden[:, :5][input_ids[:, :5] == 3] = image
            return self.head(hidden + self.mixed(hidden, self.mask(input_ids), None))

    batch = right_padded(rows(12, prompt=5)) | {"image": torch.ones(3, WIDTH)}
    batch["input_ids"][0, 1:5] = torch.tensor([3, 3, 3, 4])
    assert in_scoring(Sees(), batch) == [CAUSAL]


def test_a_compiled_step_gets_no_further_graph():
    graphs = []
    for is_on in (True, False):
        torch._dynamo.reset()
        module, own_graphs = Own(probe_denoiser=is_on), []
        module.head.compile(backend=lambda graph, _, seen=own_graphs: seen.append(graph) or graph.forward)
        in_training(module, EVEN, EVEN)
        graphs.append(len(own_graphs))
    assert graphs[0] == graphs[1]


# The option.


def test_the_option_is_an_attribute_too_and_takes_only_true_or_false():
    module = Causal()
    assert module.probe_denoiser is True
    module.probe_denoiser = False
    assert in_scoring(module, EVEN) == []
    with pytest.raises(ValueError, match="probe_denoiser must be True or False"):
        Own(probe_denoiser="no")


def test_a_wrapped_class_keeps_its_own_use_of_the_options_name():
    class Takes(L.LightningModule):
        def __init__(self, probe_denoiser="linear"):
            super().__init__()
            self.save_hyperparameters()
            self.probe_denoiser = probe_denoiser

    class Holds(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.probe_denoiser = nn.Linear(1, 1)

    takes, holds = (type("Wrapped", (MaskedDiffusionMixin, base), {}) for base in (Takes, Holds))
    assert takes(mask_token_id=1).hparams.probe_denoiser == "linear"
    assert takes(mask_token_id=1, probe_denoiser="mlp").probe_denoiser == "mlp"
    assert isinstance(holds(mask_token_id=1, probe_denoiser=False).probe_denoiser, nn.Linear)


# Hugging Face models.


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_decoder(tmp_path_factory.mktemp("llama"), "llama")


class OwnLlama(MaskedDiffusionMixin, L.LightningModule):
    def __init__(self, folder, *, both_ways=False, **options):
        super().__init__(mask_token_id=0, **options)
        self.net, self.both_ways = AutoModelForCausalLM.from_pretrained(folder), both_ways

    def forward(self, input_ids, attention_mask=None, position_ids=None):
        mask = visible(input_ids, attention_mask, position_ids) if self.both_ways else attention_mask
        return self.net(input_ids, attention_mask=mask, position_ids=position_ids, use_cache=False)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_llama_that_is_left_causal_is_refused_before_its_first_update(llama, precision):
    module = OwnLlama(llama, shift_logits=True)
    with pytest.raises(ValueError, match=CAUSAL):
        in_training(module, PADDED, precision=precision)
    assert module.global_step == 0
    for _ in range(2):
        with pytest.raises(ValueError, match=CAUSAL):
            module.train().loss_terms(PADDED)
    assert in_scoring(module, PADDED) == in_sampling(module) == [CAUSAL]  # its results are right, if poor
    module.both_ways = True  # the advice
    assert in_scoring(module, PADDED) == in_training(module, PADDED, PACKED, precision=precision) == []
    assert in_scoring(OwnLlama(llama, shift_logits=True, probe_denoiser=False), PADDED) == []


@pytest.mark.parametrize("block_size", [None, 4])
def test_a_converted_llama_passes_with_adapters_and_is_refused_if_it_loses_its_mask(llama, block_size):
    def converted():
        return PretrainedDiffusionLM(llama, mask_token_id=MASK, block_size=block_size, shift_logits=True, lora={"r": 2})

    assert in_scoring(converted(), PACKED) == []
    module = converted()
    module.net.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True
    )
    with pytest.raises(ValueError, match=CAUSAL if block_size is None else "sees its answers"):
        module.train().loss_terms(EVEN)


class Judged(Causal):
    """The Llama is a teacher or a reward model, which the denoiser does not call."""

    def __init__(self, folder):
        super().__init__()
        self.llama = AutoModelForCausalLM.from_pretrained(folder)


class Conditioned(Judged):
    """As in a model with a latent, the Llama encodes the clean text."""

    mask = Own.mask

    def denoise(self, noised_ids, mask_rate, batch):
        return self(noised_ids) + 30 * self.llama(batch["input_ids"], use_cache=False).logits[:, -1:, :VOCAB]


@pytest.mark.parametrize(("kind", "expected"), [(Judged, CAUSAL), (Conditioned, ANSWERS)])
def test_a_hugging_face_model_beside_a_network_of_ones_own_stops_no_run(llama, kind, expected):
    assert in_training(module := kind(llama), EVEN, EVEN) == [expected]
    assert module.global_step == 2


def test_a_llama_under_an_output_layer_of_ones_own_is_refused_beside_a_teacher(llama):
    class Headed(Judged):
        def forward(self, input_ids):
            return self.head(self.llama.model(input_ids, use_cache=False).last_hidden_state.repeat(1, 1, 2))

    module = Headed(llama)
    module.teacher = AutoModelForCausalLM.from_pretrained(llama)
    with pytest.raises(ValueError, match=CAUSAL):
        in_training(module, EVEN)


def test_the_shipped_transformer_is_probed_too():
    module = DiffusionLM(vocab_size=VOCAB, width=16)
    assert in_scoring(module, PACKED) == []
    module = DiffusionLM(vocab_size=VOCAB, width=16)
    module.net.is_causal = True
    assert in_scoring(module, PADDED) == [CAUSAL]


# Several ranks.


class SeesPadding(FusedDenoiser):
    def hidden_states(self, batch):
        if (part := batch.get("sequence_slice")) is not None:
            part.whole = {**part.whole, "attention_mask": None}
        return FusedDenoiser.hidden_states(self, {**batch, "attention_mask": None})


class FixedLength(Denoiser):
    """It fails in the middle of a pass on rows that are cut."""

    def forward(self, input_ids, attention_mask=None):
        self.net.embedding(input_ids).view(len(input_ids), 12, -1, 6)
        return self.net(input_ids)


@on(ONE_DEVICE, DDP, ZERO_3, FSDP, TENSOR_SEQUENCE)
def test_ranks_with_other_rows_or_none_stay_in_step_and_train_as_without_the_probe(layout):
    """Only the last rank ever has padding. The first has rows too short to tell, and then runs out of data."""
    batches = [[right_padded(rows(2, 2))], [EVEN, EVEN, PADDED, EVEN]][-layout.ranks :]

    def outcomes_of(kind, **options):
        def script(trainer, rank):
            module = FusedDiffusion(options, module_class=kind, learning_rate=0.1).module()
            trainer.fit(module, loader_of(batches[rank]), loader_of(batches[rank]))
            return module.log_likelihood(**batches[rank][-1], draws=1).value

        return run(layout, script, use_distributed_sampler=False, num_sanity_val_steps=1)

    with_probe, without = outcomes_of(SeesPadding), outcomes_of(SeesPadding, probe_denoiser=False)
    assert [found_in(outcome.warnings) for outcome in with_probe] == [[PADDING]] + [[]] * (len(with_probe) - 1)
    for first, second in zip(with_probe, without, strict=True):
        torch.testing.assert_close((first.weights, first.result), (second.weights, second.result), rtol=0, atol=0)


def test_the_probe_does_not_make_ddp_reduce_the_first_microbatch_too():
    def script(trainer, rank):
        reduced = []

        def counting(state, bucket):
            reduced.append(bucket.index())
            return allreduce_hook(state, bucket)

        class Counts(L.Callback):
            def on_train_start(self, trainer, _):
                trainer.strategy.model.register_comm_hook(None, counting)

        trainer.callbacks.append(Counts())
        trainer.fit(Diffusion().module(), loader_of([EVEN, EVEN]))
        return len(reduced)

    outcomes = run(DDP, script, use_distributed_sampler=False, accumulate_grad_batches=2)
    assert [outcome.result for outcome in outcomes] == [1, 1]


@on(ZERO_3, FSDP)
def test_sharded_rollouts_stay_in_step_though_one_rank_alone_has_padding(layout):
    kind = type("Leaking", (Policy,), {"hidden_states": SeesPadding.hidden_states})

    def script(trainer, rank):
        prompts = [{key: batch[key][:, 5:9] for key in ("input_ids", "attention_mask")} for batch in (EVEN, PADDED)]
        trainer.fit(GRPO(module_class=kind).module(), loader_of([prompts[0], prompts[rank]]))

    first, second = run(layout, script, use_distributed_sampler=False)
    assert found_in(second.warnings) == [PADDING]
    assert first.global_step == second.global_step == 2


@on(ZERO_3, FSDP)
def test_sharded_ranks_go_on_after_a_pass_of_the_probe_has_failed(layout):
    def script(trainer, rank):
        module = Diffusion(module_class=FixedLength, learning_rate=0.1).module()
        trainer.fit(module, loader_of([EVEN, [EVEN, PADDED][rank], EVEN, EVEN]))

    first, second = run(layout, script, use_distributed_sampler=False)
    assert found_in(first.warnings) == [PADDING]
    assert first.global_step == second.global_step == 4


@on(DDP, ZERO_3, FSDP)
def test_all_ranks_refuse_a_causal_llama_though_one_has_rows_too_short_to_tell(layout, llama):
    class Predicts(OwnLlama):
        def predict_step(self, batch):
            self.block_size = 4  # a causal model may be scored, but not one that ignores the block mask
            return self.log_likelihood(**batch, draws=1)

        def forward(self, input_ids, attention_mask=None, position_ids=None):
            return super().forward(input_ids)

    for stage in ("fit",) if layout is DDP else ("fit", "predict"):

        def script(trainer, rank, stage=stage):
            getattr(trainer, stage)(Predicts(llama), loader_of([[right_padded(rows(2)), EVEN][rank]]))

        outcomes = run(layout, script, use_distributed_sampler=False, may_fail=True)
        assert_all_raise(outcomes, ValueError, CAUSAL if stage == "fit" else BLOCK_MASK)
