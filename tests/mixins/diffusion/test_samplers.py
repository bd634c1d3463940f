"""The orders of unmasking, samplers of the user's own, and where a row ends."""

import itertools
import random
from functools import partial

import lightning as L
import pytest
import torch

from lit_loss import MaskedDiffusionMixin
from tests.harness.diffusion import MASK, Denoiser, Diffusion, NotesNoise, Oracle, left_padded
from tests.harness.docs import blocks_in
from tests.harness.tasks import VOCAB, row_of
from tests.mixins.diffusion.test_generation import PROMPT, assert_frequencies, history


def from_the_manual():
    scope = {}
    exec(blocks_in("python")["generation#a-sampler-of-your-own"].code.partition("\nmodel =")[0], scope)
    return scope["remasking"]


remasking = from_the_manual()


def leftmost(step):
    return torch.where(step.masked & (step.masked.cumsum(1) == 1), step.tokens, step.ids)


class Table(MaskedDiffusionMixin, L.LightningModule):
    """Predicts the same at a position, whatever it sees."""

    def __init__(self, probabilities, **options):
        super().__init__(**{"mask_token_id": len(probabilities[0])} | options)
        self.table, self.passes = torch.as_tensor(probabilities).log(), 0

    def forward(self, input_ids, attention_mask=None, position_ids=None):
        self.passes += not self.is_filler
        return self.table[: input_ids.shape[1]].expand(len(input_ids), -1, -1)


def writing(text, **options):
    return Table(torch.eye(4)[text], **options)


@pytest.mark.parametrize(
    ("sampler", "order"), [("confidence", [0, 1, 2]), ("entropy", [2, 0, 1]), ("margin", [1, 0, 2])]
)
def test_each_order_starts_where_it_is_surest(sampler, order):
    module = Table([[0.6, 0.3, 0.1, 0], [0.55, 0.15, 0.15, 0.15], [0.51, 0.49, 0, 0]])
    states = history(module, torch.full((1, 3), 4), sampler=sampler, temperature=0)
    assert (states == 4).sum(0)[0].argsort().tolist() == order


def test_top_k_draws_from_the_likeliest_alone():
    drawn = Table([[0.1, 0.4, 0.2, 0.3]]).generate(torch.full((4000, 1), 4), top_k=2)
    assert (drawn.flatten().bincount() / 4000).tolist() == pytest.approx([0, 4 / 7, 0, 3 / 7], abs=0.03)


def test_a_network_that_takes_the_log_of_the_share_that_is_kept_generates():
    class LikeMDLM(Denoiser):
        def forward(self, input_ids, attention_mask, position_ids=None, mask_rate=None):
            return self.net(input_ids, attention_mask, position_ids) + (-(1 - mask_rate).log()).sin()[..., None]

    for options, sampler in itertools.product([{}, {"block_size": 3}], ["ancestral", "confidence", remasking]):
        module = Diffusion(options, module_class=LikeMDLM).module()
        assert (module.generate(PROMPT, max_new_tokens=6, sampler=sampler, steps=2) < VOCAB).all()


def test_an_input_of_the_network_keeps_a_name_that_an_option_has_too():
    class Routed(Table):
        def forward(self, input_ids, top_k):
            return torch.eye(4)[top_k].log().expand(*input_ids.shape, -1)

    assert Routed([[1] * 4]).generate(torch.tensor([[0]]), max_new_tokens=2, top_k=3).tolist() == [[0, 3, 3]]


# A sampler of the user's own.


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_remasking_keeps_the_marginals(schedule):
    module = Table([[0.1, 0.6, 0.3]] * 4, schedule=schedule)
    states = history(module, torch.full((5000, 4), 3), sampler=partial(remasking, sigma=0.4), steps=5)
    times = torch.tensor([0.8, 0.6, 0.4, 0.2, 0])[:, None]
    rates = times if schedule == "linear" else (times * torch.pi / 2).sin()
    shares = torch.stack([state.flatten().bincount(minlength=4) / state.numel() for state in states])
    torch.testing.assert_close(shares, torch.cat([(1 - rates) * module.table[0].exp(), rates], 1), rtol=0, atol=0.012)
    assert (states[1] == 3)[states[0] != 3].double().mean() == pytest.approx(0.4, abs=0.05)


def test_remasking_with_sigma_0_is_the_ancestral_sampler():
    """In two steps, each subset of the positions is as likely to go first, and each step draws independently."""
    oracle, expected = Oracle(), 0
    for is_first in map(torch.tensor, itertools.product([False, True], repeat=4)):
        first, second = oracle(torch.full((81, 4), 3)), oracle(oracle.sequences.masked_fill(~is_first, 3))
        log_probs = torch.where(is_first[:, None], first, second).log_softmax(-1)
        expected += log_probs.gather(2, oracle.sequences[..., None]).sum((1, 2)).exp() / 16
    for sampler in ("ancestral", partial(remasking, sigma=0)):
        assert_frequencies(oracle.generate(torch.full((10_000, 4), 3), sampler=sampler, steps=2), expected)


def test_a_sampler_can_redo_a_named_one_from_the_logits():
    def greedy_by_confidence(step):
        best = step.logits.softmax(-1).max(-1)
        tokens, confidence = step.ids.masked_scatter(step.editable, best.indices), step.confidence * step.masked
        torch.testing.assert_close(step.confidence[step.editable], best.values)
        return torch.where(step.masked & (confidence == confidence.amax(1, keepdim=True)), tokens, step.ids)

    module = Diffusion({"mask_token_id": 0, "block_size": 4}, is_timed=True).module().double()
    own, named = (
        history(module, max_new_tokens=9, sampler=s, temperature=0) for s in (greedy_by_confidence, "confidence")
    )
    assert torch.equal(own, named)


def test_with_steps_the_network_is_told_the_schedules_rate_and_only_the_block_can_change():
    def vandal(step):
        return step.ids.copy_(remasking(step).masked_fill(~step.editable, 0))

    module = Diffusion({"block_size": 3}, module_class=NotesNoise).module()
    found = module.generate(PROMPT, max_new_tokens=6, sampler=vandal, steps=4)
    assert [rates.max().item() for _, rates in module.seen] == pytest.approx([1, 0.75, 0.5, 0.25] * 2)
    assert torch.equal(found, module.generate(PROMPT, max_new_tokens=6, sampler=remasking, steps=4))


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"sampler": remasking}, "needs a number of `steps`"),
        ({"sampler": lambda step: step.ids}, "might never finish"),
        ({"sampler": leftmost, "steps": 1}, "left masks after the last"),
        ({"sampler": lambda step: step.masked}, "must return the next ids"),
        ({"sampler": lambda step: step.tokens + 99}, "outside the vocabulary"),
        ({"sampler": leftmost, "threshold": 0.5}, "does not reach your own"),
        ({"sampler": "entropy", "steps": 1.5}, "steps must be an integer"),
        ({"end_token_id": MASK}, "never drawn"),
        *(({"end_token_id": wrong}, "must be a token id") for wrong in (".", True, 1.5, [1, None])),
        ({"stop": lambda row, tokens: True}, "give end_token_id too"),
        ({"stop": ["."], "end_token_id": 0}, "must be a function"),
        ({"cache": "no"}, "True, False or None"),
    ],
)
def test_what_cannot_work_is_refused(arguments, text):
    with pytest.raises(ValueError, match=text):
        Diffusion().module().generate(PROMPT, max_new_tokens=2, **arguments)


@pytest.mark.parametrize("arguments", [{"end_token_id": 0}, {"temperature": 0, "top_k": 2}], ids=str)
def test_an_option_without_effect_warns(arguments):
    with pytest.warns(UserWarning, match="no effect"):
        Diffusion().module().generate(torch.tensor([[1, MASK]]), **arguments)


# Where a row ends.


def test_a_block_model_whose_first_block_ends_the_text_stops():
    module = writing([1, 2, 3, 0] + [2] * 60, block_size=4, end_token_id=0)
    assert module.generate(PROMPT, max_new_tokens=61).tolist() == [[1, 2, 3] + [0] * 61]
    assert module.passes == 1
    assert module.generate(PROMPT, max_new_tokens=61, end_token_id=[]).tolist() == [[1, 2, 3, 0] + [2] * 60]


def test_a_block_model_goes_on_after_an_end_token_with_text_behind_it_in_its_block():
    module = writing([1, 2, 3, 1, 0, 2, 0, 0, 2, 2, 2, 2], block_size=4, end_token_id=0)
    prompts, kept = torch.tensor([[1, 2, 3], [0, 1, 2]]), torch.tensor([[1, 1, 1], [0, 1, 1]])
    new = module.generate(prompts, attention_mask=kept, max_new_tokens=9)[:, 3:]
    assert new.tolist() == [[1, 0, 2, 0, 0, 0, 0, 0, 0], [3, 1, 0, 2, 0, 0, 0, 0, 0]]


def test_without_blocks_a_row_ends_only_if_asked_and_any_row_only_at_a_new_token():
    text, prompt = [0, 0, 1, 3, 0, 2], torch.tensor([[0, 4]])
    assert writing(text, canvas_length=4, end_token_id=0).generate(prompt).tolist() == [text]
    assert writing(text, block_size=2, end_token_id=0).generate(prompt, max_new_tokens=4).tolist() == [text]
    assert writing(text).generate(prompt, max_new_tokens=4, end_token_id=[0, 3]).tolist() == [[0, 0, 1, 3, 3, 3]]


@pytest.mark.parametrize("options", [{}, {"block_size": 3, "shift_logits": True}], ids=["plain", "blocks"])
@pytest.mark.parametrize(
    "sampler",
    [
        {},
        {"sampler": "margin", "steps": 2},
        {"sampler": leftmost},
        {"sampler": partial(remasking, sigma=1), "steps": 4},
    ],
    ids=["ancestral", "margin", "leftmost", "remasking"],
)
def test_a_row_ends_as_it_would_alone_with_the_text_of_a_run_that_never_stops(options, sampler):
    rng, module = random.Random(0), Diffusion(options, is_timed=True).module().double()
    rows = [row_of(length, rng) for length in (1, 6, 3, 4)]
    batch, asked = left_padded(rows), sampler | {"max_new_tokens": 10, "temperature": 2}
    generate = partial(module.generate, batch["input_ids"], attention_mask=batch["attention_mask"], **asked)
    free = generate()[:, -10:]
    ends = free[:2, 3].tolist()
    stopped = generate(end_token_id=ends)[:, -10:]
    assert not torch.equal(stopped, free)
    for index, (row, tokens) in enumerate(zip(rows, free.tolist(), strict=True)):
        last = next((i for i, token in enumerate(tokens) if token in ends), 9)
        alone = module.generate(row["input_ids"][None], sample_id=torch.tensor([index]), end_token_id=ends, **asked)
        assert (
            stopped[index].tolist() == alone[0, -10:].tolist() == tokens[:last] + tokens[last : last + 1] * (10 - last)
        )


def test_stop_sees_each_rows_final_tokens_and_ends_that_row_alone():
    module, seen = writing([1, 1, 2, 3, 2, 1, 1, 1], block_size=2), []

    def stop(row, tokens):
        seen.append((row, tokens))
        return 3 - row in tokens[1:]

    found = module.generate(torch.tensor([[1, 1]] * 2), max_new_tokens=6, steps=1, stop=stop, end_token_id=0)
    assert found[:, 2:].tolist() == [[2, 3, 0, 0, 0, 0], [2, 3, 2, 1, 0, 0]]
    assert seen == [(0, [2, 3]), (1, [2, 3]), (1, [2, 3, 2, 1])]
    assert module.passes == 2
