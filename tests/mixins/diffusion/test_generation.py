"""Sampling by unmasking."""

import itertools
import random

import lightning as L
import pytest
import torch

from tests.harness.diffusion import MASK, Denoiser, Diffusion, NotesNoise, Oracle, left_padded
from tests.harness.reference import network_at
from tests.harness.tasks import VOCAB, row_of

PROMPT = torch.tensor([[1, 2, 3]])
SAMPLERS = [
    {"sampler": "ancestral"},
    {"sampler": "ancestral", "steps": 3},
    {"sampler": "confidence", "steps": 3},
    {"sampler": "threshold", "threshold": 0.3},
]
each_sampler = pytest.mark.parametrize("sampler", SAMPLERS, ids=lambda sampler: "_".join(map(str, sampler.values())))


def history(module, input_ids=PROMPT, **arguments):
    states = []
    assert torch.equal(module.generate(input_ids, on_step=states.append, **arguments), states[-1])
    return torch.stack(states)


def assert_frequencies(samples, probabilities):
    """A chi-squared test over the 81 sequences, far in the tail."""
    counts = (samples * torch.tensor([27, 9, 3, 1])).sum(1).bincount(minlength=81)
    expected = len(samples) * probabilities.flatten()
    assert not counts[expected == 0].any()
    cells = (expected > 0).sum()
    assert ((counts - expected).square() / expected)[expected > 0].sum() < cells + 5 * (2 * cells) ** 0.5


@pytest.mark.parametrize("arguments", [{}, {"block_size": 2}, {"steps": 100_000}], ids=str)
def test_ancestral_sampling_from_true_conditionals_gives_the_joint(arguments):
    oracle = Oracle()
    assert_frequencies(oracle.generate(torch.full((30_000, 4), 3), **arguments), oracle.joint)


def test_infilling_samples_given_both_sides():
    oracle = Oracle()
    given = oracle.joint * (oracle.sequences[:, 0] == 1) * (oracle.sequences[:, 2] == 0)
    assert_frequencies(oracle.generate(torch.tensor([[1, 3, 0]] * 10_000), max_new_tokens=1), given / given.sum())


def test_one_step_draws_every_token_from_its_marginal():
    oracle = Oracle()
    marginals = oracle(torch.full((1, 4), 3))[0].exp()
    assert_frequencies(
        oracle.generate(torch.full((30_000, 4), 3), steps=1), marginals[range(4), oracle.sequences].prod(1)
    )


def test_ancestral_steps_follow_the_schedule_and_tell_the_network_the_rate():
    module = Diffusion({"schedule": "polynomial"}, module_class=NotesNoise).module()
    module.generate(PROMPT.repeat(50, 1), max_new_tokens=60, steps=2)
    assert [rates.unique().tolist() for _, rates in module.seen] == [[1 - 2**-24], [0.25]]
    assert [masks[:, 3:].float().mean().item() for masks, _ in module.seen] == pytest.approx([1, 0.25], abs=0.03)


def test_one_token_a_pass_tells_the_network_the_rates_that_training_does():
    module = Diffusion(module_class=NotesNoise).module()
    module.generate(PROMPT.repeat(3000, 1), max_new_tokens=4)
    assert [masks.sum(1).unique().item() for masks, _ in module.seen] == [4, 3, 2, 1]
    assert [rates.mean().item() for _, rates in module.seen] == pytest.approx([0.8, 0.6, 0.4, 0.2], abs=0.015)


def greedy_by_hand(task, prompt, new_tokens, choose):
    """Each pass shows the network what the training reference does, for one block."""
    net, size = network_at(task), task.options.get("block_size", 64)
    ids = torch.cat([prompt, torch.full((new_tokens,), MASK)])
    while (ids == MASK).any():
        first = (ids == MASK).nonzero().min()
        masked = [i for i in range(len(ids)) if ids[i] == MASK and i // size == first // size]
        filled = [{"input_ids": ids.masked_fill(ids == MASK, token)} for token in range(VOCAB)]
        best = torch.stack([(-task.losses(net, row, masked, None)).exp() for row in filled]).max(0)
        for place in choose(best.values):
            ids[masked[place]] = best.indices[place]
    return ids


@pytest.mark.parametrize("block_size", [None, 4])
@pytest.mark.parametrize("shift_logits", [False, True])
def test_confidence_and_threshold_reveal_the_likeliest_of_what_training_predicts(block_size, shift_logits):
    task = Diffusion({"shift_logits": shift_logits} | ({"block_size": block_size} if block_size else {}))
    module = task.module().double()
    found = module.generate(PROMPT, max_new_tokens=7, sampler="confidence", temperature=0)
    assert torch.equal(found[0], greedy_by_hand(task, PROMPT[0], 7, lambda p: [p.argmax()]))
    found = module.generate(PROMPT, max_new_tokens=7, sampler="threshold", threshold=0.4, temperature=0)
    assert torch.equal(
        found[0], greedy_by_hand(task, PROMPT[0], 7, lambda p: [p.argmax(), *(p >= 0.4).nonzero()[:, 0]])
    )


@pytest.mark.parametrize(
    ("arguments", "left"),
    [
        ({"sampler": "confidence", "steps": 3}, [4, 2, 0]),
        ({"sampler": "confidence", "steps": 99}, [6, 5, 4, 3, 2, 1, 0]),
        ({"sampler": "confidence", "steps": 2, "block_size": 4}, [5, 3, 1, 0]),
        ({"sampler": "threshold", "threshold": 0}, [0]),
        ({"sampler": "threshold", "threshold": 0, "block_size": 3}, [4, 1, 0]),
        ({"sampler": "threshold", "threshold": 1}, [6, 5, 4, 3, 2, 1, 0]),
    ],
    ids=str,
)
def test_each_pass_reveals_its_share(arguments, left):
    assert (history(Diffusion().module(), max_new_tokens=7, **arguments) == MASK).sum((1, 2)).tolist() == left


@each_sampler
@pytest.mark.parametrize("trained_in_blocks", [False, True])
def test_blocks_finish_from_left_to_right_and_nothing_revealed_changes(sampler, trained_in_blocks):
    module = Diffusion({"block_size": 3} if trained_in_blocks else {}).module()
    states = history(module, max_new_tokens=9, block_size=3, **sampler)[:, 0]
    assert all(((old == new) | (old == MASK)).all() for old, new in itertools.pairwise(states))
    revealed_at = (states == MASK).sum(0)[3:].view(3, 3)
    assert (revealed_at.amax(1)[:-1] < revealed_at.amin(1)[1:]).all()


@each_sampler
@pytest.mark.parametrize("options", [{}, {"block_size": 3, "shift_logits": True}], ids=["plain", "blocks"])
def test_a_row_gets_the_text_that_it_would_alone(sampler, options):
    rng, module = random.Random(0), Diffusion(options, is_timed=True).module().double()
    rows = [row_of(length, rng) for length in (1, 6, 3)]
    rows[1]["input_ids"][2:4] = MASK
    batch = left_padded(rows)
    together = module.generate(batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=8, **sampler)
    for index, row in enumerate(rows):
        (alone,) = module.generate(row["input_ids"][None], max_new_tokens=8, sample_id=torch.tensor([index]), **sampler)
        assert torch.equal(together[index, -len(alone) :], alone)


def test_the_seed_and_the_row_decide_the_text():
    module, arguments = Diffusion({"seed": 3}).module(), {"input_ids": PROMPT.repeat(2, 1), "max_new_tokens": 20}
    default, same, other = (module.generate(**arguments, seed=seed) for seed in (None, 3, 4))
    assert torch.equal(default, same)
    assert len(torch.cat([same, other]).unique(dim=0)) == 4


@pytest.mark.parametrize("mask_id", [0, 4, 9, 12])
def test_neither_the_mask_id_nor_a_padded_column_is_ever_drawn(mask_id):
    class Flat(Denoiser):
        def forward(self, input_ids):
            return torch.zeros(*input_ids.shape, 16)

    module = Diffusion({"mask_token_id": mask_id, "vocab_size": 10}, module_class=Flat).module()
    drawn = module.generate(torch.full((20, 20), mask_id), steps=1).unique().tolist()
    assert drawn == [token for token in range(10) if token != mask_id]


def test_a_model_whose_last_blocks_are_filled_writes_whole_blocks():
    module = Diffusion({"block_size": 4, "end_token_id": 0}).module()
    assert torch.equal(module.generate(PROMPT, max_new_tokens=2), module.generate(PROMPT, max_new_tokens=5)[:, :5])


def test_the_network_gets_a_mask_if_it_may_want_one_and_no_positions_that_training_did_not_give():
    class Notes(Denoiser):
        forward = L.LightningModule.forward

        def denoise(self, noised_ids, mask_rate, batch):
            self.seen.append(sorted(batch))
            return self.net(noised_ids, batch["attention_mask"])

    module = Diffusion(module_class=Notes).module()
    module.generate(PROMPT, max_new_tokens=1)
    module.log_likelihood(PROMPT, draws=1)
    assert set(map(tuple, module.seen)) == {("attention_mask", "input_ids")}


def test_a_canvas_is_the_default_length():
    assert Diffusion({"canvas_length": 6, "end_token_id": 0}).module().generate(PROMPT).shape == (1, 9)


@pytest.mark.parametrize(
    ("options", "arguments", "text"),
    [
        ({}, {"max_new_tokens": None}, "nothing to generate"),
        ({}, {"max_new_tokens": -1}, "must not be negative"),
        ({}, {"input_ids": PROMPT[0]}, r"shape \[rows, length\]"),
        ({}, {"sampler": "greedy"}, "ancestral"),
        ({}, {"threshold": 0.5}, 'goes with sampler="threshold"'),
        ({}, {"sampler": "threshold", "steps": 2}, "takes none"),
        ({}, {"steps": 0}, "at least 1"),
        ({}, {"block_size": 0}, "at least 1"),
        ({}, {"temperature": -1}, "temperature"),
        ({}, {"top_p": 0}, "top_p"),
        ({}, {"top_k": 0}, "top_k"),
        ({}, {"topk": 5}, "`topk` is neither"),
        ({"block_size": 4}, {"block_size": 2}, "cannot generate in blocks of 2"),
        ({"shift_logits": True}, {"input_ids": PROMPT[:, :0]}, "start token"),
    ],
)
def test_what_cannot_be_sampled_is_refused(options, arguments, text):
    with pytest.raises(ValueError, match=text):
        Diffusion(options).module().generate(**{"input_ids": PROMPT, "max_new_tokens": 2} | arguments)
