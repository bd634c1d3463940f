"""A block model's key-value cache gives the tokens that whole rows give, and is used only where it does."""

import random
import warnings
from contextlib import contextmanager

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lit_loss import MaskedDiffusionMixin, step_penalty
from lit_loss.mixins.diffusion.sampling import Sampling
from lit_loss.models import DiffusionGRPOLM, DiffusionLM, PretrainedDiffusionLM
from tests.harness.layouts import FSDP, TENSOR, ZERO_3, on
from tests.harness.pretrained import save_decoder, save_encoder
from tests.harness.runs import run
from tests.mixins.diffusion.test_samplers import leftmost, remasking

PROMPT = torch.arange(5, 14)[None]
SAMPLERS = [
    {},
    {"steps": 2},
    {"sampler": "entropy", "top_k": 3},
    {"sampler": "threshold", "threshold": 0.3},
    {"sampler": remasking, "steps": 3},
    {"sampler": leftmost},
]


class Timed(MaskedDiffusionMixin, L.LightningModule):
    """A user's network, which is told the masking rate, and takes a further input."""

    def __init__(self, **options):
        super().__init__(**{"mask_token_id": 20, "vocab_size": 20, "block_size": 4} | options)
        torch.manual_seed(0)
        self.embedding, self.position, self.head = nn.Embedding(21, 8), nn.Embedding(64, 8), nn.Linear(8, 20)
        self.layers = nn.ModuleList(nn.Linear(8, 24) for _ in range(2))

    def forward(self, input_ids, attention_mask, position_ids, mask_rate, style=None, key_value_cache=None):
        hidden = self.embedding(input_ids) * self.position(position_ids) + 3 * mask_rate[..., None]
        hidden = hidden if style is None else hidden + style[:, None]
        for layer in self.layers:
            query, key, value = layer(hidden).unflatten(-1, (2, 12)).transpose(1, 2).chunk(3, -1)
            key, value = (key, value) if key_value_cache is None else key_value_cache.extend(key, value)
            attended = F.scaled_dot_product_attention(query, key, value, attention_mask)
            hidden = hidden + 3 * attended.transpose(1, 2).flatten(2)
        return self.head(hidden)


def shipped(kind=DiffusionLM, **options):
    torch.manual_seed(0)
    module = kind(**{"vocab_size": 20, "width": 8, "heads": 2, "block_size": 4} | options)
    for weight in module.parameters():
        weight.data *= 3  # so that a wrong key changes a token
    return module


def ragged_prompts(rng, mask_id, rows=4):
    """Of different lengths, with padding on both sides, and with blanks."""
    ids, kept = torch.zeros(rows, 12, dtype=torch.long), torch.zeros(rows, 12, dtype=torch.long)
    for row in range(rows):
        length = rng.randint(1, 12)
        start = rng.randint(0, 12 - length)
        tokens = [mask_id if i and rng.random() < 0.15 else rng.randrange(5, 20) for i in range(length)]
        ids[row, start : start + length], kept[row, start : start + length] = torch.tensor(tokens), 1
    return {"input_ids": ids, "attention_mask": kept}


@contextmanager
def reading(module):
    """The shape of the ids in each pass."""
    shapes, embedding = [], next(layer for layer in module.modules() if isinstance(layer, nn.Embedding))
    with embedding.register_forward_pre_hook(lambda _, ids: shapes.append(tuple(ids[0].shape))):
        yield shapes


def assert_same_with_cache(module, **arguments):
    """After every pass, and without a warning that the cache is off."""
    cached, whole = [], []
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*without a key-value cache")
        module.generate(**arguments, cache=True, on_step=cached.append)
    module.generate(**arguments, cache=False, on_step=whole.append)
    assert torch.equal(torch.stack(cached), torch.stack(whole))


@pytest.mark.parametrize("make", [shipped, Timed])
@pytest.mark.parametrize("seed", range(18))
def test_the_tokens_are_the_same_for_any_rows_and_sampler(make, seed):
    rng = random.Random(seed)
    options = {"block_size": (4, 3, 1)[seed // 6], "shift_logits": rng.random() < 0.6}
    module = make(**options, end_token_id=rng.choice([None, 0])).double()
    asked = {"max_new_tokens": rng.randint(1, 11), "end_token_id": rng.choice([[], [0, 1, 2]]), "seed": seed}
    style = {"style": torch.randn(4, 8).double()} if make is Timed and seed % 2 else {}
    assert_same_with_cache(module, **ragged_prompts(rng, 20), **asked, **style, **SAMPLERS[seed % 6])


@pytest.mark.parametrize("shift_logits", [False, True])
def test_a_planner_chooses_the_same(shift_logits):
    module = shipped(DiffusionGRPOLM, shift_logits=shift_logits, rewards={"steps": step_penalty}).double()
    assert_same_with_cache(module, **ragged_prompts(random.Random(0), 20), max_new_tokens=11)


@pytest.mark.parametrize(
    ("shift_logits", "widths"), [(False, [12, 4, 4, 8, 4, 4, 4]), (True, [12, 4, 4, 8, 5, 5, 5])], ids=str
)
def test_by_default_a_pass_reads_one_block_and_a_finished_block_costs_no_pass(shift_logits, widths):
    def rightmost(step):
        return torch.where(step.masked & (step.masked.flip(1).cumsum(1).flip(1) == 1), step.tokens, step.ids)

    module = shipped(shift_logits=shift_logits)
    module.generate(PROMPT, max_new_tokens=1)  # tries the cache, once
    with reading(module) as shapes:
        module.generate(PROMPT, max_new_tokens=7, sampler=rightmost)
    assert [width for _, width in shapes] == widths


def test_a_row_that_has_ended_is_left_out():
    module = shipped()
    with reading(module) as shapes:
        asked = {"max_new_tokens": 11, "steps": 1, "end_token_id": 19, "temperature": 0}
        module.generate(PROMPT.repeat(3, 1), stop=lambda row, tokens: len(tokens) > 4 * row, **asked)
    assert [rows for rows, _ in shapes[-3:]] == [3, 2, 1]


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"lora": {"r": 2, "init_lora_weights": False}, "gradient_checkpointing": True}),
        ("gpt2", {"attn_implementation": "eager"}),
        ("mistral", {}),  # a window of 3
        ("gemma2", {"shift_logits": False}),  # a mask for each kind of layer
    ],
)
def test_a_converted_model_gives_the_same_tokens(architecture, options, tmp_path):
    module = PretrainedDiffusionLM(
        save_decoder(tmp_path, architecture), **{"shift_logits": True} | options, block_size=4
    )
    prompts = ragged_prompts(random.Random(1), module.mask_token_id)
    assert_same_with_cache(module, **prompts, max_new_tokens=9, steps=3, end_token_id=[])


def test_a_converted_model_stops_unasked_and_draws_in_stages_but_an_encoder_goes_on_as_released(tmp_path):
    for save, is_converted in ((save_decoder, True), (save_encoder, False)):
        module = PretrainedDiffusionLM(save(tmp_path / save.__name__), block_size=4, end_token_id=7)
        found = module.generate(PROMPT, max_new_tokens=11, sampler=lambda step: 7 + (step.editable.cumsum(1) + 1) % 2)
        assert (found[0, 9:] == 7).all() == is_converted
        assert Sampling().checked(module)[1].in_stages == is_converted


class Penalized(DiffusionLM):
    def denoise(self, noised_ids, mask_rate, batch):
        return super().denoise(noised_ids, mask_rate, batch) - F.one_hot(noised_ids, 64).sum(1, keepdim=True)


class Plain(Timed):
    def forward(self, input_ids, attention_mask, position_ids, mask_rate):
        return super().forward(input_ids, attention_mask, position_ids, mask_rate)


def with_hook(_):
    module = shipped()
    module.net.register_forward_hook(lambda *_: None)
    return module


def with_dynamic_positions(folder):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    config = {"rope_parameters": rope, "max_position_embeddings": 11}
    return PretrainedDiffusionLM(save_decoder(folder), block_size=4, from_pretrained_kwargs=config)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda _: shipped(block_size=None), "not trained in blocks"),
        (lambda _: Plain(), "takes no `key_value_cache`"),
        (lambda _: shipped(Penalized), "may expect whole rows"),
        (with_hook, "may expect whole rows"),
        (lambda folder: PretrainedDiffusionLM(save_encoder(folder), block_size=4), "only a converted causal model"),
        (with_dynamic_positions, "more than 11 tokens"),
    ],
)
def test_a_cache_that_is_not_offered_warns_only_who_asks_for_it(make, reason, tmp_path, recwarn):
    module = make(tmp_path)
    expected = module.generate(PROMPT, max_new_tokens=5, cache=False)
    assert torch.equal(module.generate(PROMPT, max_new_tokens=5), expected)
    assert not [warning for warning in recwarn if "key-value" in str(warning.message)]
    with pytest.warns(UserWarning, match=reason):
        assert torch.equal(module.generate(PROMPT, max_new_tokens=5, cache=True), expected)


def test_a_subclass_offers_the_cache_again_by_naming_it():
    class Sharper(DiffusionLM):
        def forward(self, input_ids, attention_mask=None, position_ids=None, key_value_cache=None):
            return 2 * super().forward(input_ids, attention_mask, position_ids, key_value_cache=key_value_cache)

    assert_same_with_cache(shipped(Sharper), input_ids=PROMPT, max_new_tokens=7)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda batch: batch | {"key_value_cache": None},
        lambda batch: batch | {"position_ids": torch.arange(batch["input_ids"].shape[1])},
        lambda batch: batch | {"mask_rate": batch["mask_rate"][:, :1]},
        lambda batch: batch | {"input_ids": batch["input_ids"].cumsum(1) % 20},
        lambda batch: batch | {"attention_mask": batch["attention_mask"].tril(10)},
    ],
    ids=["drops_it", "counts_columns", "one_rate_a_row", "mixes_outside_attention", "only_in_long_rows"],
)
@pytest.mark.parametrize("bias", [0, -1e6 * torch.eye(20)[3], -1e4], ids=["plain", "rules_one_out", "offset"])
def test_a_users_cache_that_is_not_exact_is_found_out(mistake, bias):
    class Mistaken(Timed):
        def token_logits(self, batch):
            return super().token_logits(mistake(batch)) + bias

    with pytest.warns(UserWarning, match="without a key-value cache: a trial"):
        found = Mistaken().generate(PROMPT, max_new_tokens=7)
    assert torch.equal(found, Mistaken().generate(PROMPT, max_new_tokens=7, cache=False))


@pytest.mark.filterwarnings("error:.*without a key-value cache")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rounding_and_tokens_that_are_ruled_out_pass_the_trial(dtype):
    class Rounded(Timed):
        def token_logits(self, batch):
            noise = torch.finfo(dtype).eps * torch.randn(20)
            return (super().token_logits(batch) * (1 + noise) - 100).to(dtype).index_fill(2, PROMPT[0], -torch.inf)

    assert not torch.isin(Rounded().generate(PROMPT, max_new_tokens=7)[:, 9:], PROMPT).any()


class Generating(DiffusionLM):
    def texts(self, rank, **options):
        """Rank 0 is done long before rank 1."""
        prompts = ragged_prompts(random.Random(rank), 20, rows=1 + 2 * rank)
        return self.generate(**prompts, max_new_tokens=2 + 7 * rank, **options).tolist()

    def validation_step(self, batch):
        rank = self.global_rank if getattr(self.trainer.strategy, "tensor_parallel_size", 1) == 1 else 1
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*without a key-value cache")
            self.found = rank, self.texts(rank, cache=True)
        with pytest.raises((ValueError, RuntimeError), match="top_k" if self.global_rank else "on another rank"):
            self.texts(rank, top_k=1 - self.global_rank)
        with pytest.raises(RuntimeError, match="is invalid" if self.global_rank else "on another rank"):
            self.texts(rank, sampler=lambda step: step.tokens.view(1000) if self.global_rank else step.tokens)


@on(ZERO_3, FSDP, TENSOR)
def test_ranks_that_share_the_weights_get_the_same_tokens_and_each_others_errors(layout):
    def script(trainer, _):
        module = shipped(Generating, shift_logits=True)
        trainer.validate(module, torch.utils.data.DataLoader([{"input_ids": PROMPT[0]}] * 2), verbose=False)
        return module.found

    for rank, found in (outcome.result for outcome in run(layout, script)):
        assert found == shipped(Generating, shift_logits=True).texts(rank, cache=False)


def test_the_benchmark_runs(tmp_path, monkeypatch, capsys):
    from benchmarks import block_cache

    monkeypatch.setattr("sys.argv", ["benchmark", f"--model={save_decoder(tmp_path)}", "--prompt=8", "--new_tokens=8"])
    block_cache.main()
    output = capsys.readouterr().out
    assert "| Off | 8 | 112 |" in output
    assert "Same tokens: True" in output
