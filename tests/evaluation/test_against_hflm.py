"""Our class gives what the harness's own ``HFLM`` gives."""

import string

import pytest
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import AutoTokenizer

from benchmarks.evaluation import main as benchmark
from lit_loss.evaluation import HarnessLM
from lit_loss.models import PretrainedCausalLM, PretrainedDiffusionLM
from tests.harness.command import rows_of_table
from tests.harness.evaluation import answers, likelihoods, rolling, save_llama, save_task

PAIRS = [
    ("over", " the hill"),
    ("over ", "the hill"),  # the space belongs to the next token
    ("over \n ", "x"),
    ("over \n ", "y"),
    ("t", "hen"),  # a token spans both
    ("", "the end"),
    ("", "<|start|>the end"),
    ("<|start|>u:é<|end|>", "a"),
]


def theirs(name, **options):
    return HFLM(name, device="cpu", dtype="float32", **options)


def converted(name):
    return PretrainedDiffusionLM(name, block_size=1, shift_logits=True)


@pytest.mark.parametrize("adds_start", [False, True])
@pytest.mark.parametrize("load", [PretrainedCausalLM, converted])
def test_each_kind_of_request_has_the_same_result(llamas, load, adds_start):
    name = llamas[adds_start]
    assert (AutoTokenizer.from_pretrained(name).encode("a")[0] >= 256) == adds_start
    reference, module = theirs(name), load(name)
    model, prompts = HarnessLM(module, batch_size=3), ["over the", "a", "the hill and the dale"]

    free = answers(reference, prompts, until=[], max_gen_toks=6)
    assert answers(model, prompts, until=[], max_gen_toks=6) == free
    until = {"until": [free[0][2:4], "<|end|>"], "max_gen_toks": 6}
    assert answers(model, prompts, **until) == answers(reference, prompts, **until) != free

    pairs = zip(string.ascii_letters, answers(model, string.ascii_letters, max_gen_toks=2), strict=True)
    written = [(context, text) for context, text in pairs if text and text.isascii()]
    expected, found = likelihoods(reference, PAIRS + written), likelihoods(model, PAIRS + written)
    assert [value for value, _ in found] == pytest.approx([value for value, _ in expected], abs=1e-4)
    assert [flag for _, flag in found] == [flag for _, flag in expected]
    assert {flag for _, flag in found} == {False, True}

    # A diffusion model also reads a row's last token, so it needs one more position for the same rows.
    short, reference = HarnessLM(module, max_length=8 + (load is converted)), theirs(name, max_length=8)
    texts = ["a", "abcdefgh", "the quick brown fox jumps over the dog"]
    assert rolling(short, texts) == pytest.approx(rolling(reference, texts), abs=1e-4)
    with pytest.warns(UserWarning, match="1 of the 2 prompts of t do not fit into max_length"):
        found = likelihoods(short, pairs := [(texts[2], " a"), ("a", "b")])
    assert [value for value, _ in found] == pytest.approx([v for v, _ in likelihoods(reference, pairs)], abs=1e-4)


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({}, {}),
        ({"gen_prefix": "It is"}, {"num_fewshot": 2, "apply_chat_template": True, "system_instruction": "Add."}),
    ],
)
def test_a_converted_model_gets_the_causal_models_scores_on_a_task(llamas, local_harness, tmp_path, config, options):
    task, manager = save_task(tmp_path, **config), TaskManager(include_defaults=False)
    expected = simple_evaluate(theirs(llamas[True]), tasks=[task], task_manager=manager, **options)
    found = HarnessLM(converted(llamas[True])).evaluate(task, **options)

    exact = {"acc_sampling_stderr,none": 0, "acc_norm_sampling_stderr,none": 0}
    assert found["results"]["sums"] == expected["results"]["sums"] | exact
    for ours, reference in zip(found["samples"]["sums"], expected["samples"]["sums"], strict=True):
        assert ours["arguments"] == reference["arguments"]
        values = ([value for value, _ in sample["filtered_resps"]] for sample in (ours, reference))
        assert next(values) == pytest.approx(next(values), abs=1e-4)


def test_rows_are_not_padded_beyond_the_length_at_which_rotary_positions_change(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    rope |= {"original_max_position_embeddings": 8, "factor": 16.0}
    name, pairs = save_llama(tmp_path, adds_start=False, rope_parameters=rope), [("abc", "d"), ("abcdefghijkl", "m")]
    found, expected = (likelihoods(model, pairs) for model in (HarnessLM(PretrainedCausalLM(name)), theirs(name)))
    assert [value for value, _ in found] == pytest.approx([value for value, _ in expected], abs=1e-4)


def test_the_benchmark_finds_the_classes_in_agreement(llamas, local_harness, capsys):
    benchmark(["--model", llamas[False], "--documents=2"])
    rows = rows_of_table(capsys.readouterr().out)
    assert [row["Class"] for row in rows] == ["HFLM", "HarnessLM, causal", "HarnessLM, blocks of 1"]
    assert all(float(row["Largest difference (nats)"]) < 1e-4 for row in rows)
