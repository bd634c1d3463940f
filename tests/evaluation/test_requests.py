"""The three kinds of request, against plain PyTorch."""

import itertools
import math
import pickle
import random
import statistics

import pytest
import torch
from transformers import AutoTokenizer

from lit_loss.data.chats import ChatEncoder
from lit_loss.data.tokenizer import Tokenizer
from lit_loss.evaluation import HarnessLM
from lit_loss.evaluation.batching import Batcher
from lit_loss.evaluation.one_pass import exact_scores, scored_in_one_pass
from lit_loss.evaluation.scoring import Pair, bounds, greedy_pairs
from lit_loss.models import DiffusionGRPOLM, PretrainedDiffusionLM
from tests.harness.evaluation import END, Parrot, answers, likelihoods, request, rolling, small, small_causal
from tests.harness.pretrained import save_encoder

PAIRS = [("one", " two three"), ("", "a"), ("four five six", " s"), ("one", " two three"), ("x", "yz"), ("q", "r")]
MODULES = {
    "causal": small_causal,
    "diffusion": small,
    "blocks": lambda: small(block_size=3, end_token_id=END),
    "shifted": lambda: small(shift_logits=True),
    "without a mask": lambda: Parrot("one two three").double(),
}


def model_of(module, **options):
    return HarnessLM(module, **{"tokenizer": "bytes", "max_length": 32} | options)


@torch.no_grad()
def log_probs(module, ids):
    return module(torch.tensor([ids]))[0, :, :257].log_softmax(-1)


def bound(module, context, answer):
    """The mean over all orders of the answer's log-probability in that order."""
    totals = []
    for order in itertools.permutations(range(len(answer))):
        row, total = [*context, *[257] * len(answer)], 0.0
        for index in order:
            total += log_probs(module, row)[len(context) + index, answer[index]].item()
            row[len(context) + index] = answer[index]
        totals.append(total)
    return statistics.fmean(totals)


@pytest.mark.parametrize("kind", MODULES)
def test_results_depend_neither_on_the_batch_size_nor_on_the_order(kind):
    module, texts = MODULES[kind](), ["one two", "a much longer text than one row can hold", "b"]
    sampled = {"max_gen_toks": 5, "do_sample": True, "temperature": 3.0, "until": ["e"]}

    def results(batch_size, seed):
        model = model_of(module, batch_size=batch_size, **({} if kind == "causal" else {"draws": 6}))
        pairs, own = (random.Random(seed).sample(items, len(items)) for items in (PAIRS, texts))
        scores = dict(zip(pairs, likelihoods(model, pairs), strict=True))
        values = [
            *(scores[pair][0] for pair in PAIRS),
            *(value for _, value in sorted(zip(own, rolling(model, own), strict=True))),
        ]
        prompts = [text[:9] for text in own]
        written = dict(zip(prompts, answers(model, prompts, **sampled), strict=True))
        return [*values, *(value.stderr for value in values)], [scores[pair][1] for pair in PAIRS], written

    (numbers, *rest), (expected_numbers, *expected) = results(4, seed=1), results(1, seed=2)
    assert numbers == pytest.approx(expected_numbers, rel=1e-9, abs=1e-6)
    assert rest == expected


def test_a_causal_likelihood_is_exact():
    module, row = small_causal(), [END, *b"ab cd"]
    ((value, _),) = likelihoods(model_of(module), [("ab ", "cd")])
    assert value == pytest.approx(sum(log_probs(module, row)[i - 1, row[i]].item() for i in (3, 4, 5)))
    assert likelihoods(model_of(module), [("ab", "")]) == [(0.0, True)]


@pytest.mark.parametrize("options", [{}, {"canvas_length": 4, "end_token_id": END}])
def test_a_bound_covers_the_continuation_alone(options):
    module = small(**options)
    ((value, _),) = likelihoods(model_of(module, draws="exact"), [("ab", "cd")])
    assert (value, value.stderr) == pytest.approx((bound(module, [END, *b"ab"], b"cd"), 0))
    assert {name: getattr(module, name) for name in options} == options


@pytest.mark.parametrize("options", [{"canvas_length": 4}, {"block_size": 4}])
def test_a_canvas_is_scored_on_request_as_in_training(options):
    module = small(end_token_id=END, **options)
    ((value, _),) = likelihoods(model_of(module, draws="exact", canvas=True), [("ab", "cd")])
    ids = torch.tensor([[END, *b"abcd", END]])
    labels = ids.masked_fill(torch.arange(6) < 3, -100)
    assert value == pytest.approx(module.log_likelihood(ids, labels, draws="exact").value.item())


@pytest.mark.parametrize("shift_logits", [False, True])
@pytest.mark.parametrize("block_size", [None, 1, 3])
@pytest.mark.parametrize("mask_token_id", [257, 5])
def test_one_pass_gives_what_the_bound_and_greedy_decoding_give(block_size, shift_logits, mask_token_id):
    module = small(block_size=block_size, shift_logits=shift_logits)
    module.mask_token_id = mask_token_id
    contexts, batcher = [(END, 7), (END, 8, 9), (END, 9, 8, 7)], Batcher(module, 2)
    written = [
        module.generate(torch.tensor([ids]), max_new_tokens=1, temperature=0.0)[0, -1].item() for ids in contexts
    ]
    pairs = [Pair(ids, own) for ids, top in zip(contexts, written, strict=True) for own in [(top,), (3,), (top, 6)]]
    exact = scored_in_one_pass(module, pairs)
    assert len(exact) == (9 if block_size == 1 and shift_logits else 6)

    found = exact_scores(module, exact, batcher)
    expected = bounds(module, exact, batcher, draws="exact", seed=0)
    assert {pair: value for pair, (value, _) in found.items()} == pytest.approx(expected)
    assert {pair for pair, (_, flag) in found.items() if flag} == greedy_pairs(module, exact, batcher) != set()


def test_answers_of_one_token_share_a_pass_unless_the_network_is_told_the_rate():
    class Timed(Parrot):
        def forward(self, input_ids, mask_rate):
            return super().forward(input_ids) * mask_rate[..., None]

    module, pairs = Parrot("abc"), [("ab", choice) for choice in "abcd"]
    assert [flag for _, flag in likelihoods(model_of(module, batch_size=1), pairs)] == [False, False, True, False]
    assert module.passes == 1

    timed, ids = Timed("abc"), torch.tensor([[END, *b"aba"]])
    expected = timed.log_likelihood(ids, ids.masked_fill(torch.arange(4) < 3, -100), draws=4, seed=0).value
    assert likelihoods(model_of(timed, draws=4), pairs[:1])[0][0] == pytest.approx(expected.item())


def test_a_last_block_is_not_filled_up_unasked():
    filled, plain = small(block_size=4, end_token_id=END), small(block_size=4)
    pairs = [("ab", "cd<|boundary|>")]
    assert likelihoods(model_of(filled), pairs) == likelihoods(model_of(plain), pairs)


def test_a_bounds_error_survives_the_harnesss_cache():
    ((value, _),) = likelihoods(model_of(small(), draws=4), [("a", "bcdef")])
    copy = pickle.loads(pickle.dumps(value))
    assert (copy, copy.stderr) == (value, value.stderr)
    assert value.stderr > 0


def test_a_likelihood_that_is_nan_is_refused():
    module = small_causal()
    module.net.norm.weight.data[0] = math.nan
    with pytest.raises(ValueError, match="a likelihood that is NaN"):
        likelihoods(model_of(module), [("a", "b")])


def test_a_module_of_grpo_answers_as_in_its_rollouts_but_is_greedy_by_confidence():
    module = small(DiffusionGRPOLM, max_new_tokens=4, rollout_block_size=2, rewards={"one": lambda rollouts: 1})
    plain, model = small(), model_of(module, draws=2)
    plain.net.load_state_dict(module.net.state_dict())
    assert likelihoods(model, PAIRS) == likelihoods(model_of(plain, draws=2), PAIRS)
    answers(model, ["a"])
    (used,) = model.get_model_info()["requests"]["t"]["generation"]
    assert (used["max_new_tokens"], used["block_size"], used["sampler"]) == (4, 2, module.rollout_sampler)


def test_greedy_means_that_confidence_decoding_writes_the_continuation():
    module = small()
    module.net.head.weight.data[128:] = 0  # so that it writes ASCII

    def decoded(context, length):
        row = [END, *context.encode(), *[257] * length]
        while 257 in row:
            best, tokens = log_probs(module, row).max(-1)
            index = max((i for i, token in enumerate(row) if token == 257), key=lambda i: best[i])
            row[index] = int(tokens[index])
        return bytes(row[-length:]).decode()

    right = [(context, decoded(context, length)) for context, length in [("a", 1), ("bc", 3), ("def", 5)]]
    wrong = [(context, text[:-1] + chr(ord(text[-1]) ^ 1)) for context, text in right]
    assert [flag for _, flag in likelihoods(model_of(module, draws=2), right + wrong)] == [True] * 3 + [False] * 3


def test_the_first_wrong_token_ends_the_greedy_check():
    module = Parrot("abcdefghijkl")
    model = model_of(module, draws=2)
    assert likelihoods(model, [("ab", "cdefghijkl")])[0][1]
    module.passes = 0
    assert not likelihoods(model, [("ab", "cdefghijk?")])[0][1]
    assert module.passes == 2 + 1


def test_a_text_that_spells_the_mask_has_no_blank(tmp_path):
    name = save_encoder(tmp_path)
    model = HarnessLM(PretrainedDiffusionLM(name), draws=2)
    assert likelihoods(model, [("a [MASK]", " [MASK] b")]) == likelihoods(model, [("a [mask]", " [mask] b")])


def test_an_answer_ends_at_a_stop_string_or_an_end_token_and_takes_no_more_passes():
    module = Parrot("one two. three")
    model = model_of(module, generation={"block_size": 2})
    assert answers(model, ["one"], until=["ree", "."], max_gen_toks=20) == [" two"]
    assert module.passes == 6
    assert answers(model, ["one"], max_gen_toks=20) == [" two. three"]
    assert answers(model, ["one"], max_gen_toks=2) == [" t"]
    assert model.get_model_info()["requests"]["t"]["unfinished_answers"] == 1


def test_a_stop_string_is_found_as_an_uncased_tokenizer_writes_it(tmp_path):
    model = HarnessLM(PretrainedDiffusionLM(save_encoder(tmp_path)))
    (text,) = answers(model, ["a"], max_gen_toks=8)
    stop = next(letter for letter in text if letter.isalpha())
    with pytest.warns(UserWarning, match=r"The stop string '\\n' has no effect"):
        assert answers(model, ["a"], max_gen_toks=8, until=[stop.upper(), "\n"]) == [text[: text.index(stop)]]


def test_each_repeat_of_a_request_is_another_sample():
    repeated = [request("generate_until", "a", {"max_gen_toks": 8, "temperature": 5.0}, doc_id=0)] * 3
    first, again, other = (model_of(small_causal(), seed=seed).generate_until(repeated) for seed in (0, 0, 1))
    assert first == again
    assert len({*first, *other}) == 6


def test_the_users_generation_arguments_win_over_the_tasks():
    model = model_of(small(), generation={"temperature": 0.5, "max_new_tokens": 3, "steps": 2})
    answers(model, ["a"], do_sample=False, temperature=0.0, max_gen_toks=9, num_beams=1, until="x")
    (used,) = model.get_model_info()["requests"]["t"]["generation"]
    assert used == {"max_new_tokens": 3, "until": ["x"], "temperature": 0.5, "steps": 2, "sampler": "ancestral"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_beams": 4}, "`num_beams` has no effect"),
        ({"steps": 4}, "`steps` has no effect, since CausalLM does not take it"),
        ({"top_p": 0.5}, "`top_p` has no effect, since decoding is greedy"),
        ({"do_sample": False, "temperature": 0.7}, "Decoding is greedy, since do_sample is False"),
    ],
)
def test_a_tasks_argument_without_effect_is_warned_of(arguments, message):
    model = model_of(small_causal())
    with pytest.warns(UserWarning, match=message):
        assert answers(model, ["a"], **arguments) == answers(model, ["a"])


def test_a_prompt_that_does_not_fit_is_counted_and_loses_its_start():
    model = model_of(small(), max_length=8)
    with pytest.warns(UserWarning, match="2 of the 3 prompts of t do not fit into max_length=8"):
        first, second, _ = answers(model, ["a long prompt", "another prompt", "abc"], max_gen_toks=4)
    assert first == second
    assert model.get_model_info()["requests"]["t"]["cut_prompts"] == 2
    with pytest.raises(ValueError, match="has 8 tokens, which leave no room for a prompt"):
        likelihoods(model, [("a", "12345678")])
    with pytest.raises(ValueError, match="8 new tokens leave no room for a prompt"):
        answers(model, ["a"], max_gen_toks=8)


def test_without_a_template_a_chat_is_written_as_for_training():
    module, question = small_causal(), ChatEncoder(Tokenizer()).encode_question("hi")
    model = model_of(module)
    prompt = model.apply_chat_template([{"role": "user", "content": "hi"}])
    ((value, _),) = likelihoods(model, [(prompt, "y")])
    scores = log_probs(module, question)  # the harness counts the prompt's last new line to the answer
    assert value == pytest.approx((scores[-2, ord("\n")] + scores[-1, ord("y")]).item())


def test_a_tokenizer_may_be_an_object(llamas):
    tokenizer = AutoTokenizer.from_pretrained(llamas[True])
    module = small_causal(vocab_size=len(tokenizer))
    by_name, by_object = (likelihoods(model_of(module, tokenizer=given), PAIRS) for given in (llamas[True], tokenizer))
    assert by_name == by_object
    assert all(math.isfinite(value) for value, _ in by_name)


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (small_causal, {"draws": 8}, "draws is for diffusion models"),
        (small, {"draws": 1}, "draws must be an integer of at least 2"),
        (small, {"canvas": True}, "canvas needs a diffusion module with an end_token_id"),
        (small, {"batch_size": "auto"}, "batch_size must be an integer"),
        (small, {"generation": {"stpes": 2}}, "no generation argument `stpes`. It takes .*steps"),
        (small_causal, {"generation": {"sampler": "confidence"}}, "no generation argument `sampler`"),
        (small, {"max_length": None}, "Give max_length"),
        (lambda: Parrot("a"), {"tokenizer": None}, "Give `tokenizer`"),
        (lambda: small(vocab_size=9), {}, "The model has 9 token ids, but the tokenizer 257"),
        (lambda: torch.nn.Linear(1, 1), {}, "Linear can't be evaluated on text"),
    ],
)
def test_a_bad_option_is_refused(module, options, message):
    with pytest.raises(ValueError, match=message):
        model_of(module(), **options)
