"""The perplexity of texts, and that of samples under a judge."""

import math
import statistics
import warnings
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_loss.evaluation import Evaluator
from lit_loss.models import PretrainedCausalLM, PretrainedDiffusionLM
from tests.harness.evaluation import END, Parrot, small, small_causal
from tests.harness.pretrained import save_encoder


def nats_of(logits_of, row, scored):
    with torch.no_grad():
        losses = torch.nn.functional.cross_entropy(
            logits_of(torch.tensor([row]))[0, :-1], torch.tensor(row[1:]), reduction="none"
        )
    return losses[-scored:].sum().item()


def test_each_token_of_a_long_text_is_scored_once():
    module = small_causal()
    found = Evaluator(module, max_length=4).perplexity(["abcdefghé", "", "x"])
    rows = [([END, *b"abcd"], 4), (list(b"defgh"), 4), (list("fghé".encode()), 2), ([END, *b"x"], 1)]
    nats = sum(nats_of(lambda ids: module(ids)[..., :257], row, scored) for row, scored in rows)
    assert (found.tokens, found.texts, found.long_texts, found.perplexity_stderr) == (11, 3, 1, 0)
    assert (found.perplexity, found.bits_per_byte) == pytest.approx((math.exp(nats / 11), nats / 11 / math.log(2)))


def test_the_error_of_a_bound_is_its_spread_over_seeds_also_with_copies():
    module, texts = small(), ["a first text", *["the same"] * 6]
    runs = [Evaluator(module, max_length=16, draws=4, seed=seed).perplexity(texts) for seed in range(80)]
    reported = math.sqrt(statistics.fmean(run.bits_per_byte_stderr**2 for run in runs))
    assert reported == pytest.approx(statistics.stdev(run.bits_per_byte for run in runs), rel=0.25)


def test_a_judge_reads_the_samples_in_its_own_tokens(llamas):
    module = small(block_size=4)
    module.net.norm.bias.data[0], module.net.head.weight.data[END] = 3, 1.8 * torch.eye(8)[0]  # so that some end
    options = {"max_length": 32, "generation": {"max_new_tokens": 24}}
    found = Evaluator(module, **options).generative_perplexity(llamas[False], samples=6)

    rows = module.generate(torch.full((6, 1), END), max_new_tokens=24)[:, 1:].tolist()
    cut = [row[: [*row, END].index(END)] for row in rows]
    assert found.samples == [bytes(row).decode(errors="replace") for row in cut]
    assert 0 < found.ended_samples == sum(END in row for row in rows) < 6

    net, tokenizer = AutoModelForCausalLM.from_pretrained(llamas[False]), AutoTokenizer.from_pretrained(llamas[False])
    judged = [[tokenizer.bos_token_id, *tokenizer.encode(text)] for text in found.samples if text]
    nats = sum(nats_of(lambda ids: net(ids).logits, row, len(row) - 1) for row in judged)
    assert found.perplexity == pytest.approx(math.exp(nats / sum(len(row) - 1 for row in judged)), rel=1e-4)
    shares = [[count / len(row) for count in Counter(row).values()] for row in cut if row]
    assert found.entropy == pytest.approx(statistics.fmean(-sum(p * math.log(p) for p in own) for own in shares))


def test_given_texts_are_judged_and_the_long_and_the_empty_are_counted():
    judge, texts = Evaluator(small_causal(), max_length=4), ["aaaa", "", "abcdefgh"]
    found = Evaluator(small(), max_length=8).generative_perplexity(judge, samples=texts)
    assert found.perplexity == pytest.approx(judge.perplexity(texts).perplexity)
    assert (found.entropy, found.entropy_stderr) == pytest.approx((math.log(8) / 2, math.log(8) / 2))
    assert (found.empty_samples, found.long_samples, found.judge_tokens, found.mean_length) == (1, 1, 12, 6)


def test_a_tokenizer_that_loses_text_or_is_not_the_models_is_warned_of(llamas, tmp_path):
    with pytest.warns(UserWarning, match="drops or changes characters, such as capitals, in 1 of the 2 texts"):
        Evaluator(PretrainedDiffusionLM(save_encoder(tmp_path)), draws=2).perplexity(["a  b", "A b"])
    module = PretrainedCausalLM(llamas[False])
    with pytest.warns(UserWarning, match="gives its tokens other ids than that of"):
        Evaluator(module, tokenizer=str(tmp_path))
    with warnings.catch_warnings(action="error"):
        Evaluator(module, tokenizer=llamas[True]).perplexity(["É <|end|>\n"])


def test_what_cannot_be_judged_is_refused(llamas, tmp_path):
    PretrainedDiffusionLM(llamas[False]).save_pretrained(tmp_path / "export")
    evaluator, judge = Evaluator(small(), max_length=8), Evaluator(small_causal(), max_length=8)
    for bad in (
        evaluator,
        save_encoder(tmp_path / "a", "bert"),
        save_encoder(tmp_path / "b", "distilbert"),
        tmp_path / "export",
    ):
        with pytest.raises(ValueError, match="A judge must be a causal model"):
            evaluator.generative_perplexity(bad)
    mute = Evaluator(Parrot(""), tokenizer="bytes", max_length=4, generation={"temperature": 0})
    with pytest.raises(ValueError, match="All 2 samples are empty"), pytest.warns(UserWarning, match="are the same"):
        mute.generative_perplexity(judge, samples=2)
    with pytest.raises(ValueError, match="texts must be a list of strings"):
        evaluator.perplexity("one text")
