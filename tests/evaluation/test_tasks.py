"""Whole tasks, and their errors from the masks."""

import json
import math
import random
from pathlib import Path

import datasets
import pytest
import yaml

from lit_loss.evaluation import HarnessLM
from tests.harness.docs import blocks_in
from tests.harness.evaluation import QUESTIONS, rolling, save_task, small, small_causal

pytestmark = pytest.mark.usefixtures("local_harness")


def test_each_metric_of_a_task_or_group_has_its_error_from_the_masks(tmp_path):
    save_task(tmp_path, "first", "loglikelihood_rolling")
    save_task(tmp_path, "second", "loglikelihood_rolling", doc_to_target="{{question}}{{choices[1]}}")
    mean = [{"metric": "bits_per_byte", "weight_by_size": False}]
    group = {"group": "both", "task": ["first", "second"], "aggregate_metric_list": mean}
    (tmp_path / "both.yaml").write_text(yaml.safe_dump(group))
    model = HarnessLM(small(), max_length=32, draws=4)
    results = model.evaluate("both", include_path=tmp_path)

    def exact(texts):
        return math.hypot(*(value.stderr for value in rolling(model, texts))) / len("".join(texts)) / math.log(2)

    first = exact([question["question"] for question in QUESTIONS])
    second = exact([question["question"] + question["choices"][1] for question in QUESTIONS])
    found = {name: metrics["bits_per_byte_sampling_stderr,none"] for name, metrics in results["results"].items()}
    assert [found.pop("both"), results["groups"]["both"]["bits_per_byte_sampling_stderr,none"]] == pytest.approx(
        [math.hypot(first, second) / 2] * 2, rel=0.25
    )
    assert list(found.values()) == pytest.approx([first, second], rel=0.25)


def test_an_accuracy_has_an_error_where_the_masks_could_change_an_answer(tmp_path):
    task = save_task(tmp_path, doc_to_choice=["abcde", "abced", "bacde", "abdce"])
    noisy = HarnessLM(small(), max_length=32, draws=2).evaluate(task)
    assert 0.02 < noisy["results"]["sums"]["acc_sampling_stderr,none"] < 0.5 / math.sqrt(len(QUESTIONS)) * 1.2
    assert noisy["config"]["requests"]["sums"]["likelihood_stderr"] > 0


def test_options_without_effect_are_warned_of(tmp_path):
    model = HarnessLM(small(), max_length=32, draws=2, generation={"steps": 2}, chat_template="{{ messages }}")
    with pytest.warns(UserWarning, match="no effect") as caught:
        model.evaluate(save_task(tmp_path, num_fewshot=0), num_fewshot=3, limit=1)
    assert [str(warning.message) for warning in caught if "no effect" in str(warning.message)] == [
        "num_fewshot has no effect on sums, whose config sets it to 0.",
        "`chat_template` has had no effect, since no chat was written.",
        "`generation` has had no effect, since no text was generated.",
    ]
    with pytest.raises(ValueError, match="`batch_size` would have no effect here"):
        model.evaluate("sums.yaml", batch_size=2)


def test_a_task_that_shuffles_when_it_is_loaded_is_seeded_on_any_rank(tmp_path, monkeypatch):
    def shuffled(documents):
        return documents.select(order.setdefault("rows", random.sample(range(6), 6)))

    monkeypatch.setenv("LOCAL_RANK", "1")
    order, config = {}, yaml.safe_load(Path(save_task(tmp_path)).read_text())
    results = HarnessLM(small_causal(), max_length=32).evaluate(config | {"process_docs": shuffled})
    assert [sample["doc"] for sample in results["samples"]["sums"]] == random.Random(0).sample(QUESTIONS, 6)


def test_a_bad_generation_argument_fails_before_any_task_has_run(tmp_path, monkeypatch):
    tasks = [save_task(tmp_path), save_task(tmp_path, "writing", "generate_until")]
    model = HarnessLM(small(block_size=2), max_length=32, generation={"block_size": 4, "max_new_tokens": 4})
    monkeypatch.setattr(model, "loglikelihood", lambda requests: pytest.fail("A task has run."))
    with pytest.raises(ValueError, match="cannot generate in blocks of 4"):
        model.evaluate(tasks)
    with pytest.raises(ValueError, match="fewer examples than num_fewshot"):
        model.evaluate(tasks[0], num_fewshot=50)


def test_no_load_of_a_dataset_is_reported():
    assert not datasets.config.HF_UPDATE_DOWNLOAD_COUNTS


def test_the_manuals_task_runs(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    Path("quiz.yaml").write_text(blocks_in("text")["evaluation#a-task-of-your-own"].code)
    Path("quiz.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    results = HarnessLM(small_causal(), max_length=64).evaluate(Path("quiz.yaml"))
    assert results["n-samples"]["quiz"]["effective"] == len(QUESTIONS)
