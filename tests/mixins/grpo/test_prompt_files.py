"""GRPO on a TextDataModule, with no option set: what the rewards get, in any layout and after a resume."""

import json
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_loss.data import TextDataModule
from lit_loss.models import DiffusionGRPOLM, DiffusionLM
from tests.harness.command import lit_loss
from tests.harness.layouts import DDP, ONE_DEVICE
from tests.harness.runs import assert_all_raise, run

TINY = {"width": 8, "layers": 1, "heads": 1}
NOTHING_HELD_OUT = {"val_fraction": 0, "test_fraction": 0}
# Three share a prompt, so only their columns tell them apart.
RECORDS = [
    {"prompt": f"{max(i, 2)}=", "answer": f"0{i}", "numbers": [*range(i)]} | ({"meta": {"k": [i]}} if i == 1 else {})
    for i in range(7)
]


def written(records, folder=Path()):
    (path := folder.absolute() / "prompts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def train(layout, path, *, data=None, load=None, options=None, **arguments):
    """Each outcome's result is what its reward has seen of each rollout."""

    def script(trainer, rank):
        seen = []

        def reward(rollouts):
            texts = {name: getattr(rollouts, name) for name in ("prompt_texts", "answer_texts", "completion_texts")}
            values = dict(rollouts.batch) | texts | {"completions": rollouts.completions}
            rows = [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]
            seen.extend([] if module.is_filler else rows)
            return [sum(row["completions"]) % (2 + len(row.get("numbers", ()))) for row in rows]

        L.seed_everything(0, verbose=False)
        module = DiffusionGRPOLM(**TINY, max_new_tokens=3, group_size=2, rewards={"r": reward}, **options or {})
        module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 0.1)
        settings = NOTHING_HELD_OUT | {"cache_dir": path.parent / "cache"} | (data or {})
        trainer.fit(module, TextDataModule(path, **settings), ckpt_path=load, weights_only=True)
        return seen

    return run(layout, script, **arguments)


def test_a_records_other_columns_and_the_texts_reach_the_reward():
    (outcome,) = train(ONE_DEVICE, written(RECORDS), data={"batch_size": 2})
    rows = sorted(outcome.result, key=lambda row: row["answer"])
    for row, record in zip(rows, [record for record in RECORDS for _ in range(2)], strict=True):
        assert {name: row[name] for name in ("prompt", "answer", "numbers", "meta")} == {"meta": None} | record
        assert (row["prompt_texts"], row["answer_texts"]) == (record["prompt"], "")
        text = [*row["completions"], 256]
        assert row["completion_texts"] == bytes(text[: text.index(256)]).decode(errors="replace")


def test_a_text_stays_the_answer_to_the_start_token_and_brings_its_columns():
    (outcome,) = train(ONE_DEVICE, written([{"text": "abc", "level": 3}]))
    assert [(row["prompt_texts"], row["answer_texts"], row["level"]) for row in outcome.result] == [("", "abc", 3)] * 2
    assert any("prompts=True" in text and "prompts=False" in text for text in outcome.warnings)


@pytest.mark.parametrize("has_own", [False, True])
def test_without_a_kl_term_the_reference_is_never_asked_for(has_own):
    kind = type("Own", (DiffusionGRPOLM,), {"reference_model": lambda self: self.built_for_kl} if has_own else {})
    module = kind(**TINY, max_new_tokens=1, rewards={"r": lambda rollouts: rollouts.passes})
    (outcome,) = run(ONE_DEVICE, lambda trainer, _: trainer.fit(module, TextDataModule(written(RECORDS))))
    assert any("reference_model has no effect" in text for text in outcome.warnings) == has_own


def test_a_chat_needs_no_answer():
    record = {"messages": [{"role": "user", "content": "Hi"}], "level": 3}
    row, _ = train(ONE_DEVICE, written([record]))[0].result
    assert (row["prompt_texts"], row["level"]) == ("user:\nHiassistant:\n", 3)


def test_an_answer_that_overruns_max_length_invents_no_prompt_and_reaches_the_reward_whole():
    path = written([{"prompt": "Why?", "completion": "Because " * 9}])
    (outcome,) = train(ONE_DEVICE, path, data={"max_length": 16})
    assert [(row["prompt_texts"], row["answer_texts"]) for row in outcome.result] == [("Why?", "Because " * 9)] * 2


@pytest.mark.parametrize("streaming", [False, True], ids=["cached", "streamed"])
def test_ranks_get_the_same_updates_and_a_run_resumes_between_two_uses_of_a_window(streaming, tmp_path):
    path, data = written(RECORDS, tmp_path), {"global_batch_size": 6, "streaming": streaming}
    options = {"updates_per_rollout": 2, "kl_coefficient": 1.0}
    (whole,) = train(ONE_DEVICE, path, data=data, options=options)
    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    split = {"data": data | {"batch_size": 2}, "options": options}
    unbroken, _ = train(DDP, path, **split, callbacks=[saving], enable_checkpointing=True)
    assert len(whole.weights) == 5
    assert not [text for text in unbroken.warnings if "can hang" in text]
    torch.testing.assert_close(unbroken.weights, whole.weights, rtol=1e-5, atol=1e-6)
    resumed, _ = train(DDP, path, **split, load=tmp_path / "step=1.ckpt")
    assert all(torch.equal(*pair) for pair in zip(resumed.weights, unbroken.weights[1:], strict=True))


@pytest.mark.parametrize(("prompts", "text"), [(None, "for a GRPO module"), (True, "learns from answers")])
def test_a_supervised_module_refuses_the_same_file(prompts, text):
    data = TextDataModule(written(RECORDS), prompts=prompts)
    outcomes = run(ONE_DEVICE, lambda trainer, _: trainer.fit(DiffusionLM(**TINY), data), may_fail=True)
    assert_all_raise(outcomes, ValueError, text)


def test_a_reward_that_asks_for_another_column_is_told_which_there_are():
    module = DiffusionGRPOLM(**TINY, max_new_tokens=1, rewards={"r": lambda rollouts: rollouts.batch["target"]})
    data = TextDataModule(written(RECORDS))
    outcomes = run(ONE_DEVICE, lambda trainer, _: trainer.fit(module, data), may_fail=True)
    assert_all_raise(outcomes, RuntimeError, "no column 'target', only ['answer', 'meta', 'numbers', 'prompt']")


def test_a_column_is_found_in_any_letter_case():
    data = TextDataModule(dataset=[{"PROMPT": "a", "Answer": "b"}], prompts=True, **NOTHING_HELD_OUT)
    columns = DiffusionGRPOLM(**TINY, max_new_tokens=1).rollout(next(iter(data.train_dataloader()))).batch
    assert columns["answer"] == columns.get("ANSWER") == ["b"]
    assert columns.get("other") is None


def test_preview_shows_prompts_with_their_columns():
    path = written([*RECORDS, {"prompt": "long " * 50}])
    held_out = ["--data.val_fraction=0", "--data.test_fraction=0"]
    with pytest.warns(UserWarning, match="1 of the 8 train prompts"):
        text = lit_loss("preview", "--model=lit_loss.models.DiffusionGRPOLM", f"--data.path={path}", *held_out)
    for part in ("7 (besides 1 too long)", "answer, meta, numbers, prompt", '2=\n  answer: "01"\n  meta: {"k": [1]}'):
        assert part in text
