"""Drawing tokens, and continuing prompts from left to right."""

import math

import pytest
import torch

from lit_loss.functional.sampling import TokenSampler
from tests.harness.tasks import LM, VOCAB, Tokens

PROMPT = torch.tensor([[1, 2, 3]])
EVEN = (torch.arange(1000, dtype=torch.float64) + 0.5) / 1000


@pytest.mark.parametrize(
    ("sampler", "shares"),
    [
        (TokenSampler(), [0.1, 0, 0.6, 0.3]),
        (TokenSampler(temperature=0.5), [1 / 46, 0, 36 / 46, 9 / 46]),
        (TokenSampler(temperature=0), [0, 0, 1, 0]),
        (TokenSampler(temperature=1e-320), [0, 0, 1, 0]),
        (TokenSampler(top_k=2), [0, 0, 2 / 3, 1 / 3]),
        (TokenSampler(top_k=9), [0.1, 0, 0.6, 0.3]),
        (TokenSampler(top_k=2, top_p=0.65), [0, 0, 1, 0]),
        (TokenSampler(top_p=0.7), [0, 0, 2 / 3, 1 / 3]),
        (TokenSampler(temperature=0.5, top_p=0.7), [0, 0, 1, 0]),
    ],
    ids=str,
)
def test_tokens_come_up_in_their_shares(sampler, shares):
    probabilities = torch.tensor([0.1, 0, 0.6, 0.3])
    tokens, confidence = sampler(probabilities.log().expand(1000, 4), EVEN)
    assert (tokens.bincount(minlength=4) / 1000).tolist() == pytest.approx(shares, abs=1e-3)
    assert confidence.tolist() == pytest.approx(probabilities[tokens].tolist())


def test_a_draw_in_stages_has_the_same_shares():
    generator, probabilities = torch.Generator().manual_seed(0), torch.zeros(300)
    probabilities[[0, 15, 16, 31, 255, 256, 299]] = torch.tensor([0.1, 0.2, 0.05, 0.25, 0.1, 0.1, 0.2])
    uniforms = torch.rand(10_000, dtype=torch.float64, generator=generator)
    tokens, _, log_probs = TokenSampler(in_stages=True).draw(probabilities.log().expand(10_000, -1), uniforms)
    torch.testing.assert_close(tokens.bincount(minlength=300) / 10_000, probabilities, rtol=0, atol=0.015)
    torch.testing.assert_close(log_probs.float(), probabilities[tokens].log())


def test_rounding_in_the_logits_seldom_changes_a_draw_in_stages():
    logits, rounding = torch.randn(2, 1, 8000, generator=torch.Generator().manual_seed(0))
    rounded = logits + 0.003 * (rounding + torch.linspace(-1, 1, 8000))

    def changed(sampler):
        exact, other = (sampler(values.expand(200, -1), EVEN[::5])[0] for values in (logits, rounded))
        return (exact != other).sum()

    assert changed(TokenSampler(in_stages=True)) < 10 < 100 < changed(TokenSampler())


def test_a_rare_token_of_bfloat16_logits_gets_exactly_its_share():
    rare = 1 / (1 + math.exp(25))  # float32 noise has no value that close to 1
    uniforms = torch.tensor([1 - 1.01 * rare, 1 - 0.99 * rare], dtype=torch.float64)
    assert TokenSampler()(torch.tensor([[25, 0]] * 2, dtype=torch.bfloat16), uniforms)[0].tolist() == [0, 1]


def test_an_impossible_token_never_comes_up_and_nan_is_refused():
    logits, extremes = torch.tensor([[-math.inf, 0, 0, -math.inf]] * 2), torch.tensor([2**-53, 1 - 2**-53], dtype=float)
    assert TokenSampler()(logits, extremes)[0].tolist() == [1, 2]
    with pytest.raises(FloatingPointError, match="NaN"):
        TokenSampler()(logits * 0, extremes)


def test_greedy_text_is_the_likeliest_real_token_at_each_step():
    module = Tokens(columns=16).module()
    (ids,) = module.generate(PROMPT, max_new_tokens=8, temperature=0)
    assert ids.tolist() == [1, 2, 3, *module(ids[None])[0, 2:-1, :VOCAB].argmax(-1).tolist()]


def test_two_tokens_follow_the_models_joint_and_no_padded_column_is_drawn():
    module = Tokens(columns=16).module().requires_grad_(False)
    samples = module.generate(PROMPT.repeat(20_000, 1), max_new_tokens=2)
    pairs = torch.cat([PROMPT.repeat(VOCAB, 1), torch.arange(VOCAB)[:, None]], 1)
    first, second = module(pairs)[:, 2:, :VOCAB].softmax(-1).unbind(1)
    frequencies = (VOCAB * samples[:, 3] + samples[:, 4]).bincount() / 20_000
    assert frequencies.tolist() == pytest.approx((first[0, :, None] * second).flatten().tolist(), abs=0.004)


def test_a_row_padded_on_the_left_gets_the_text_that_it_would_alone():
    module, ids = Tokens().module().double(), torch.tensor([[1, 2, 3], [0, 0, 4]])
    together = module.generate(ids, attention_mask=ids != 0, max_new_tokens=9)
    assert torch.equal(together[1, 2:], module.generate(ids[1:, 2:], max_new_tokens=9, sample_id=torch.tensor([1]))[0])


def test_rows_stop_at_the_end_token():
    module, arguments = Tokens().module(), {"input_ids": PROMPT.repeat(3, 1), "max_new_tokens": 99}
    free, stopped = module.generate(**arguments), module.generate(**arguments, end_token_id=5)
    expected = free.masked_fill((free == 5).cumsum(1) > 0, 5)
    assert torch.equal(stopped, expected[:, : (expected != 5).sum(1).max() + 1])


@pytest.mark.parametrize(
    ("shift", "arguments", "text"),
    [
        (False, {}, "shift is False"),
        (True, {"input_ids": PROMPT[:, :0]}, "start token"),
        (True, {"do_sample": True}, "do_sample"),
    ],
)
def test_what_cannot_be_continued_is_refused(shift, arguments, text):
    with pytest.raises(ValueError, match=text):
        LM(Tokens(shift=shift)).generate(**{"input_ids": PROMPT, "max_new_tokens": 2} | arguments)


def test_top_k_keeps_exactly_k_of_tied_tokens():
    logits = torch.tensor([[0.0, 1, 1, 2, 1]] * 99)
    assert TokenSampler(top_k=2)(logits, torch.linspace(0.01, 0.99, 99))[0].unique().tolist() == [1, 3]


def test_a_causal_model_takes_top_k_and_stops_where_a_function_says():
    module, prompts = Tokens().module(), PROMPT.repeat(2, 1)
    greedy = module.generate(PROMPT, max_new_tokens=8, temperature=0)
    assert torch.equal(module.generate(PROMPT, max_new_tokens=8, top_k=1), greedy)
    free = module.generate(prompts, max_new_tokens=8)[:, PROMPT.shape[1] :].tolist()
    wanted = [free[0][:2], free[1][:4]]
    unused = min({*range(module.vocab_size)} - {*wanted[0], *wanted[1]})
    with pytest.raises(ValueError, match="no token's id"):
        module.generate(prompts, max_new_tokens=8, end_token_id=99, stop=lambda row, new: True)
    found = module.generate(prompts, max_new_tokens=8, end_token_id=unused, stop=lambda row, new: new == wanted[row])
    assert found[:, PROMPT.shape[1] :].tolist() == [[*wanted[0], unused, unused], wanted[1]]
