"""A diffusion model looks to its right, so nothing may follow a chat's answer in its row."""

import json

import lightning as L
import pytest

from lit_loss.data import TextDataModule
from lit_loss.data.chats import turns
from lit_loss.models import CausalLM, DiffusionLM
from tests.harness.chats import TEMPLATES, assistant, marked_rows, save_tokenizer, user
from tests.harness.command import CONFIGS, lit_loss
from tests.harness.runs import QUIET

CHAT = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2", weight=0), user("Q3"), assistant("A3")]
STOPS = ("<|end|>", "<|done|>", "<|call|>", "<|user|>", "<|tool|>", "<|eos|>")
NOT_HELD_OUT = {"val_fraction": 0, "test_fraction": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"), stops=STOPS)


@pytest.mark.parametrize("template", [None, "plain", "rewrites", "next_role", "no_markers", "ends_chat"])
def test_each_row_is_the_chat_up_to_one_answer(template, folder):
    def rows(messages, **options):
        tokenizer = {"tokenizer_name": folder, "chat_template": TEMPLATES[template]} if template else {}
        return marked_rows([{"messages": messages}], **tokenizer, **options)

    alone = [rows(CHAT[:length], scored_turns="last")[0] for length in (2, 6)]
    found = rows([*CHAT, user("Q4")], row_per_answer=True, warns=["goes on after its last answer"])
    assert found == [row[: row.index("»") + 1] for row in alone]


@pytest.mark.parametrize("streaming", [False, True])
def test_the_module_decides_unless_the_option_is_set(streaming):
    def rows_of_epoch(module):
        seen = []
        module.on_train_batch_start = lambda batch, _: seen.append(len(batch["input_ids"]))
        L.Trainer(accelerator="cpu", logger=False, max_epochs=1, limit_val_batches=0, **QUIET).fit(module, data)
        return sum(seen)

    data = TextDataModule(dataset=[{"messages": CHAT}], streaming=streaming, **NOT_HELD_OUT)
    sizes = {"width": 8, "layers": 1, "heads": 1}
    modules = [DiffusionLM(**sizes), CausalLM(**sizes), *(DiffusionLM(block_size=n, **sizes) for n in (4, 1))]
    assert [rows_of_epoch(module) for module in modules] == [2, 1, 2, 1]
    data.row_per_answer = False
    assert rows_of_epoch(DiffusionLM(**sizes)) == 1


@pytest.mark.parametrize(("block_size", "count"), [(4, 2), (1, 1)])
def test_preview_shows_the_rows_of_the_run(block_size, count, folder, tmp_path):
    (path := tmp_path / "chats.jsonl").write_text(json.dumps({"messages": CHAT}))
    data = [f"--data.path={path}", f"--data.tokenizer_name={folder}", "--data.val_fraction=0", "--data.test_fraction=0"]
    shown = lit_loss("preview", f"--config={CONFIGS}/convert.yaml", f"--model.block_size={block_size}", *data)
    assert shown.count("Q1") == count


def test_a_pair_whose_answer_has_several_turns_is_refused_with_a_fix():
    pair = {"prompt": CHAT[:1], "chosen": [*CHAT[1:3], assistant("yes")], "rejected": [*CHAT[1:3], assistant("no")]}
    pair["rejected"][0] = assistant("B1")
    with pytest.raises(ValueError, match=r'would see the later turns.*scored_turns="last"'):
        TextDataModule(dataset=[pair], row_per_answer=True, **NOT_HELD_OUT).setup("fit")
    data = TextDataModule(dataset=[pair], row_per_answer=True, scored_turns="last", **NOT_HELD_OUT)
    batch = next(iter(data.train_dataloader()))
    assert [(batch[side]["labels"] >= 0).sum() for side in ("chosen", "rejected")] == [len("yes") + 1, len("no") + 1]


def test_rows_that_would_fill_the_memory_are_refused(monkeypatch):
    monkeypatch.setattr(turns, "MAX_CHAT_CHARACTERS", 15)
    monkeypatch.setenv("LIT_LOSS_CACHE", "unused_so_far")
    with pytest.raises(ValueError, match=r'with row_per_answer.*scored_turns="last"'):
        marked_rows([{"messages": CHAT}], row_per_answer=True)
    assert len(marked_rows([{"messages": CHAT}], row_per_answer=True, scored_turns="last")) == 1
