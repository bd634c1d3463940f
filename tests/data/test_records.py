"""The kinds of records, and the marks that other trainers' formats put on them."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from lit_loss.data import TextDataModule
from tests.harness.chats import TEMPLATES, assistant, call, marked_rows, save_tokenizer, user
from tests.harness.exactness import relative_error
from tests.harness.layouts import DDP_3, ONE_DEVICE, on
from tests.harness.pretrained import save_decoder
from tests.harness.runs import flat_weights, run
from tests.harness.tasks import VOCAB, Attending

END = "<|boundary|>"
CHAT = [f"{END}system:\nS{END}user:\nQ\nI{END}assistant:\n«A{END}»"]
SYSTEM = {"role": "system", "content": "S"}


def part(kind, **values):
    return {"type": kind, **values}


SAME_CHAT = {
    "openai": {"messages": [SYSTEM, user("Q\nI"), assistant("A")]},
    "bare_list": [SYSTEM, user("Q\nI"), assistant("A")],
    "letter_case": {"Messages": [{"Role": "SYSTEM", "Content": "S"}, user("Q\nI", role="User"), assistant("A")]},
    "system_key": {"system": "S", "messages": [user("Q\nI"), assistant("A")]},
    "alpaca": {"instruction": "Q", "input": "I", "output": "A", "system": "S", "history": []},
    "alpaca_in_capitals": {"INSTRUCTION": "Q\nI", " Input": "", "Output": "A", "System": "S"},
    "sharegpt": {
        "conversations": [{"from": f, "value": v} for f, v in [("system", "S"), ("Human", "Q\nI"), ("gpt", "A")]]
    },
    "trl": {"prompt": [SYSTEM, user("Q\nI")], "completion": [assistant("A")]},
    "half_trl": {"prompt": [SYSTEM, user("Q\nI")], "completion": "A"},
    "as_json": {"messages": json.dumps([SYSTEM, user("Q\nI"), assistant("A")])},
    "parts": {"messages": [SYSTEM, user([part("text", text="Q\n"), "I"]), assistant([part("output_text", text="A")])]},
    "factory": {
        "messages": [SYSTEM, user([part("text", value="Q\nI")], loss_weight=0.0), assistant("A", loss_weight=1)]
    },
    "empty_beside_refusal": {"messages": [SYSTEM, user("Q\nI"), assistant("", refusal="A")]},
    "refusal": {"messages": [SYSTEM, user("Q\nI"), assistant(None, refusal="A")]},
}


@pytest.mark.parametrize("kind", SAME_CHAT)
def test_every_format_gives_the_same_chat(kind):
    assert marked_rows([SAME_CHAT[kind]]) == CHAT


def save_table(records):
    keys = list(dict.fromkeys(key for record in records for key in record))
    with open("data.csv", "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, keys)
        writer.writeheader()
        writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in r.items()} for r in records)
    return "data.csv"


def test_a_table_gives_the_rows_of_the_same_json_lines():
    records = [{"prompt": "007,", "completion": '"[1]"'}, {"text": "NA"}, {"input_ids": [1, 2], "labels": [-100, 2]}]
    records += [SAME_CHAT[kind] for kind in ("openai", "alpaca", "sharegpt", "trl")] + [
        {"prompt": "a", "completion": ""}
    ]
    assert marked_rows(path=save_table(records)) == marked_rows(records)


def test_columns_name_the_users_own_keys_and_decide_the_kind():
    record = {"Question": "Q", "answer": "A", "text": "other", "prompt": "unused"}
    columns = {"prompt": "question", "completion": "Answer"}
    assert (
        marked_rows([record], columns=columns)
        == marked_rows(path=save_table([record]), columns=columns)
        == [f"{END}Q«A{END}»"]
    )
    turns = [{"who": "user", "says": "Q\nI"}, {"who": "bot", "says": "A"}]
    columns = {"messages": "dialog", "role": "who", "content": "says", "system": "persona"}
    assert marked_rows([{"dialog": turns, "persona": "S"}], columns=columns) == CHAT
    with pytest.raises(ValueError, match=r"it needs `answr`, as `columns` says, but its keys are \['Question'"):
        marked_rows([record], columns={"completion": "answr"})
    with pytest.raises(ValueError, match="'question' is none of ours"):
        TextDataModule(columns={"question": "prompt"})


def test_a_released_kind_wins_and_says_what_it_passes_over():
    record = SAME_CHAT["alpaca_in_capitals"] | {"text": "T", "System": ""}
    assert marked_rows([record], warns=["`Output` is left unread.*`columns`"]) == [f"{END}«T{END}»"]
    assert "«A" in marked_rows([record], columns={"output": "output"})[0]
    assert marked_rows([{"text": "T", "Messages": [user("Q")]}], warns=["`Messages` is left unread"]) == [
        f"{END}«T{END}»"
    ]
    assert marked_rows([{"prompt": "ab", "completion": "c", "text": "an extra key"}]) == [f"{END}ab«c{END}»"]
    assert marked_rows([{"prompt": "ab", "completion": "c"}], add_end_token=False) == [f"{END}ab«c»"]


def test_history_is_scored_in_alpaca_and_a_prompts_answers_are_not():
    (row,) = marked_rows([{"instruction": "Q", "output": "A", "history": [["q", "a"]]}])
    assert row == f"{END}user:\nq{END}assistant:\n«a{END}»user:\nQ{END}assistant:\n«A{END}»"
    (trl,) = marked_rows([{"prompt": [user("q"), assistant("a"), user("Q")], "completion": [assistant("A")]}])
    assert trl == row.replace(f"«a{END}»", f"a{END}")


WRITTEN_CALL = '{"name": "f", "arguments": {"x": 1}}'
DESCRIPTION = {"name": "f", "description": "d"}
CALLS = {
    "openai": {"messages": [user("Q"), assistant(None, tool_calls=[call("f", '{"x":1}') | {"id": "7"}])]},
    "flat": {"messages": [user("Q"), assistant("", tool_calls=[json.loads(WRITTEN_CALL)])]},
    "legacy": {"messages": [user("Q"), assistant(None, function_call=call("f", '{"x": 1}')["function"])]},
    "part": {"messages": [user("Q"), assistant([part("tool_call", value=WRITTEN_CALL)])]},
    "sharegpt": {"conversations": [user("Q"), {"from": "function_call", "value": WRITTEN_CALL}]},
    "tagged": {
        "conversations": [user("Q"), {"from": "function_call", "value": f"<tool_call>{WRITTEN_CALL}</tool_call>"}]
    },
}


@pytest.mark.parametrize("kind", CALLS)
def test_every_format_gives_the_same_call_and_tools(kind, tmp_path):
    wrapped = [{"type": "function", "function": DESCRIPTION}]
    tools = {"tools": json.dumps([DESCRIPTION]) if "conversations" in CALLS[kind] else wrapped}
    record = CALLS[kind] | ({"functions": [DESCRIPTION]} if kind == "legacy" else tools)
    assert marked_rows([record], tokenizer_name=save_tokenizer(tmp_path, TEMPLATES["with_tools"])) == [
        f'<|turn|>tools:{json.dumps(wrapped)}<|end|><|turn|>user:Q<|end|>;<|turn|>assistant:«[f {{"x": 1}}]<|end|>»;'
    ]


def test_a_reasoning_part_is_reasoning(tmp_path):
    record = {"messages": [user("Q"), assistant([part("reasoning", value="R"), part("text", value="A")])]}
    (row,) = marked_rows([record], tokenizer_name=save_tokenizer(tmp_path, TEMPLATES["rewrites"]))
    assert "«<think>R</think>A<|end|>»" in row


@pytest.mark.parametrize("mark", [{"weight": 0}, {"loss_weight": 0.0}, {"train": False}, {"Masked": True}], ids=str)
def test_an_answer_that_is_marked_off_is_only_context(mark):
    (row,) = marked_rows([{"messages": [user("q"), assistant("a", **mark), user("Q"), assistant("A", weight=1)]}])
    assert (row.count("«"), f"assistant:\na{END}" in row, f"«A{END}»" in row) == (1, True, True)


def test_an_answer_that_kto_marks_as_bad_is_not_learnt_unseen():
    good, bad = (SAME_CHAT["sharegpt"] | {"kto_tag": tag} for tag in (True, False))
    assert marked_rows([good, bad], warns=["`kto_tag` marks", "1 of the 2 val documents have nothing to score"]) == CHAT
    assert marked_rows([SAME_CHAT["trl"] | {"label": False}], warns=["as KTO marks a bad answer"]) == CHAT


IDS = list(b"abcde")


@pytest.mark.parametrize(
    ("marks", "expected"),
    [
        ({"completion_mask": [0, 0, 1, 1, 1]}, ["ab«cde»"]),
        ({"assistant_masks": [0, 1, 0, 1, 1], "completion_mask": [False, True, True, True, False]}, ["a«b»c«d»e"]),
        ({"labels": [-100, -100, *b"cde"], "assistant_masks": np.array([1, 1, 1, 0, 1])}, ["ab«c»d«e»"]),
        ({"loss_weights": [1, 0, 1, 1, 0]}, ["ab«cd»e"]),
        ({"seq_lengths": [2, 3]}, ["a«b»", "c«de»"]),
        ({"position_ids": [0, 0, 1, 0, 1], "attention_mask": [0, 1, 1, 1, 1]}, ["b«c»", "d«e»"]),
    ],
    ids=lambda value: "+".join(value),
)
def test_marks_on_tokens_are_honoured(marks, expected):
    assert marked_rows([{"input_ids": IDS, **marks}]) == expected


WEIGHTED = [
    {"input_ids": [1, 2, 3]},
    {"input_ids": [4, 5, 6, 7], "loss_weights": [9, 0.5, 0, 2], "group_id": 7},
    {"input_ids": [3, 1], "loss_weights": 3, "group_id": "7"},
    {"input_ids": [2, 2, 5, 1], "seq_lengths": [2, 2]},
    {"input_ids": [6, 6, 1], "group_id": "a name"},
]
SEQUENCES = [  # ids, the weights of their targets, and the group
    *(([1, 2, 3], [1, 1], 0), ([4, 5, 6, 7], [0.5, 0, 2], 1), ([3, 1], [3], 1)),
    *(([2, 2], [1], 2), ([5, 1], [1], 2), ([6, 6, 1], [1, 1], 3)),
]


@on(ONE_DEVICE, DDP_3)
@pytest.mark.parametrize("options", [{}, {"packing": True}], ids=str)
def test_weights_and_groups_give_the_update_of_plain_pytorch(layout, options):
    task = Attending(options={"reduction": "group_mean"})

    def script(trainer, _):
        sizes = {"global_batch_size": 7, "batch_size": 1, "val_fraction": 0, "test_fraction": 0}
        trainer.fit(task.module(), TextDataModule(dataset=WEIGHTED, **sizes, **options))

    reference, totals, counts = task.module(), [0] * 4, [0] * 4
    for ids, weights, group in SEQUENCES:
        losses = torch.nn.functional.cross_entropy(
            reference(torch.tensor([ids]))[0, :-1, :VOCAB], torch.tensor(ids[1:]), reduction="none"
        )
        totals[group] += (losses * torch.tensor(weights)).sum()
        counts[group] += sum(weights)
    (sum(total / count for total, count in zip(totals, counts, strict=True)) / 4).backward()
    before = flat_weights(reference)
    reference.configure_optimizers().step()
    for outcome in run(layout, script, max_steps=1):
        assert relative_error(outcome.weights[1] - outcome.weights[0], flat_weights(reference) - before) < 1e-5


def test_a_turns_weight_and_a_records_multiply(monkeypatch):
    monkeypatch.setattr("lit_loss.data.documents._CHARACTERS_AT_ONCE", 1)  # so the weights' file starts late
    chat = {"messages": [user("q"), assistant("a", weight=0.5), user("Q"), assistant("A")], "loss_weights": "4"}
    data = TextDataModule(dataset=["x", chat, {"text": "y", "loss_weights": 0.25}], val_fraction=0, test_fraction=0)
    rows = data.train_dataloader().dataset
    assert [row["loss_weights"][row["labels"] != -100].tolist() for row in rows] == [[1, 1], [2, 2, 4, 4], [0.25, 0.25]]


@pytest.mark.parametrize(
    ("prompt", "completion"),
    [("name.up", "per()"), ("name.", "upper()"), ("a", " b"), ("a ", "b"), ("", "per"), ("a", "")],
)
def test_a_completion_carries_on_from_its_prompt_without_a_space(prompt, completion, tmp_path):
    folder = save_tokenizer(tmp_path, pieces=True, merges=[("p", "p"), ("\u2581", "b"), ("\u2581", "p")])
    (row,) = marked_rows([{"prompt": f"x{prompt}", "completion": completion}], tokenizer_name=folder)
    assert row == f"x{prompt}«{completion}<|end|>»"


def test_word_pieces_join_too(tmp_path):
    (row,) = marked_rows([{"prompt": "ab", "completion": "c d"}], tokenizer_name=save_decoder(tmp_path))
    assert row == "[CLS] ab«c d [SEP]»"


def test_spelt_markers_stay_text_with_a_warning_or_are_read_on_request(tmp_path):
    options = {
        "tokenizer_name": save_tokenizer(tmp_path),
        "dataset": ["<|turn|>a<|end|>"],
        "val_fraction": 0,
        "test_fraction": 0,
    }
    with pytest.warns(UserWarning, match=r"spells out <\|turn\|>.*parse_special_tokens=True"):
        assert len(TextDataModule(**options).train_dataloader().dataset[0]["input_ids"]) == 17
    assert len(TextDataModule(**options, parse_special_tokens=True).train_dataloader().dataset[0]["input_ids"]) == 3
    records = [f"{END}a{END}", {"prompt": f"{END}a{END}", "completion": "b"}]
    assert marked_rows(records, parse_special_tokens=True) == [f"{END}«a{END}»", f"{END}a{END}«b{END}»"]


@pytest.mark.parametrize(
    ("settings", "stops", "end"),
    [
        ({"sep_token": "<|turn|>"}, ["<|end|>"], "<|end|>"),
        ({"eos_token": "<|eos|>"}, ["<|end|>", "<|eos|>"], "<|eos|>"),
        ({"eos_token": "<|eos|>"}, ["<|done|>"], "<|done|>"),
        ({"eos_token": "<|eos|>"}, ["x"], "<|eos|>"),
    ],
)
def test_a_document_ends_in_a_token_on_which_its_model_stops(settings, stops, end, tmp_path):
    assert marked_rows(["ab"], tokenizer_name=save_tokenizer(tmp_path, stops=stops, **settings)) == [f"a«b{end}»"]


@pytest.mark.parametrize(
    ("record", "warning"),
    [
        ({"text": "a\u00e9"}, "writes its unknown token"),
        (SAME_CHAT["openai"] | {"images": ["1.jpg"]}, "`images` is left unread"),
        ({"input_ids": [1, 2], "pixel_values": [0.5]}, "`pixel_values` is left unread"),
        ({"input_ids": [1, 2], "Weight": 0}, "`Weight` is left unread.*{loss_weights: Weight}"),
        ({"messages": [user("Q"), assistant("A", loss=False)]}, "a message's `loss` is left unread"),
        (SAME_CHAT["openai"] | {"system": "Another"}, "`system` is left out"),
        ({"prompt": "a", "completion": "b", "completion_mask": [0, 1]}, "`completion_mask` is left unread"),
    ],
)
def test_what_a_record_says_in_vain_is_counted(record, warning, tmp_path):
    options = {"tokenizer_name": save_tokenizer(tmp_path, pieces=True)}
    assert (
        len(
            marked_rows(
                ["fine", record, record],
                warns=[rf"In 2 records \(first: val_dataset, record 1\).*{warning}"],
                **options,
            )
        )
        == 3
    )


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (["x", "y"], '["x", "y"]'),
        ([], "[]"),
        ([{"type": "hotel", "name": "x"}], '[{"type": "hotel", "name": "x"}]'),
        ([{"text": "x", "score": 3}], '[{"text": "x", "score": 3}]'),
        ([part("text", text="x", score=3)], '[{"type": "text", "text": "x", "score": 3}]'),
        ([part("text", text="x"), part("text", text="y")], "xy"),
    ],
)
def test_a_tools_result_that_is_a_list_keeps_all_that_it_holds(result, text):
    assert marked_rows([[user(result, role="tool"), assistant("A")]]) == [
        f"{END}tool:\n{text}{END}assistant:\n«A{END}»"
    ]


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        (assistant("A", reasoning_content="", thinking="R"), "(R)<|bot|>A<|done|>"),
        (assistant([part("thinking", thinking=[part("text", text="R")]), "A"]), "(R)<|bot|>A<|done|>"),
        (assistant("", tool_calls=[], function_call={"name": "f", "arguments": "{}"}), "[f {}]<|call|>"),
    ],
)
def test_reasoning_and_calls_are_found_beside_empty_keys_and_in_nested_parts(answer, text, tmp_path):
    folder = save_tokenizer(tmp_path, TEMPLATES["own_endings"], stops=("<|done|>", "<|call|>"))
    assert marked_rows([[user("Q"), answer]], tokenizer_name=folder) == [
        f"<|turn|>user:Q<|end|><|turn|>assistant:«{text}»"
    ]


def test_the_advice_for_preference_data_keeps_the_good_answers():
    asked, good, bad = [SYSTEM, user("Q\nI")], assistant("A"), assistant("B")
    pair = {"conversations": asked, "chosen": good, "rejected": bad}
    with pytest.raises(ValueError, match=r"record 0: no message.*\{prompt: conversations, completion: chosen\}"):
        marked_rows([{"conversations": asked, "chosen": good}])
    columns = {"prompt": "conversations", "completion": "chosen"}
    assert marked_rows([pair], columns=columns, warns=["`rejected` is left unread"]) == CHAT
    labelled = [{"messages": [*asked, answer], "label": answer is good} for answer in (good, bad)]
    marked_rows(labelled, warns=[r"`columns` to \{loss_weights: label\}"])
    assert marked_rows(labelled, columns={"loss_weights": "label"}, warns=["1 of the 2 .* left out"]) == CHAT


def test_a_column_that_no_key_matches_is_named():
    record = {"instruction": "Q", "context": "I", "output": "A"}
    marked_rows([record], columns={"input": "contxt"}, warns=["`columns` names `contxt`, but there is no such key"])
    marked_rows(
        [record | {"id": 1, "context": None}, {"instruction": "Q", "output": "A"}], columns={"input": "context"}
    )


@pytest.mark.parametrize(
    ("ids", "text"), [([97, 195, 169, 98], "a\u27e6\u00e9b\u27e7"), ([7, 8, 900, 9], "[7][8]\u27e6[900][9]\u27e7")]
)
def test_a_preview_shows_a_split_character_and_ids_of_another_vocabulary(ids, text):
    data = TextDataModule(dataset=[{"input_ids": ids, "loss_mask": [0, 0, 1, 1]}], val_fraction=0, test_fraction=0)
    assert data.preview().endswith(f"---\n{text}")


def chat(*messages, **more):
    return json.dumps({"messages": messages, **more})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"content": "a"}', r"its keys are \['content'\].*`columns`"),
        ('{"text": 5}', "`text` must be a string, but is int"),
        ('{"text": "\\ud83d"}', "half a character"),
        ('{"completion": "a"}', "`prompt` must be a string, but is missing"),
        ('{"prompt": "a"}', "it needs"),
        ('{"prompt": "a", "completion": null, "text": null}', "it needs"),
        ('{"prompt": "a", "chosen": "b", "rejected": "c"}', "it is a pair"),
        ('{"output": "a"}', "neither `instruction` nor `input`"),
        ('{"instruction": "a", "output": "b", "history": ["c"]}', "list of pairs"),
        ('{"messages": "hi"}', "must be a list"),
        ('{"messages": []}', "no message is the assistant's"),
        (chat(user("a")), "no message is the assistant's"),
        (chat("a"), "message 1 must be an object"),
        (chat(user("a", role="Narrator")), "in message 1, the `role` is 'Narrator'"),
        (chat(user("a"), assistant([1])), "in message 2, `content` must be a string"),
        (chat(user("a"), assistant(None)), "`content` must be a string, but is missing"),
        (chat(user([part("image_url", image_url={"url": "a"})])), "of type 'image_url'"),
        (chat(assistant([part("text", text="a", weight=0)])), "its own `weight`"),
        (chat(assistant([part("text", text="a", masked=True)])), "its own `masked`"),
        (chat(user([part("image")], role="tool"), assistant("a")), "of type 'image'"),
        (chat(assistant("a", train_detail=[{"train": False}])), "`train_detail`"),
        (chat(assistant("a", weight=-1)), "`weight` must be one number of at least 0"),
        (chat(assistant("", tool_calls=[call("f", "{'x': 1}")])), "call to f are not valid JSON"),
        (chat(assistant("", tool_calls=[call("f", json.loads("[" * 150 + "]" * 150))])), "nested more than 100"),
        (chat(assistant("", tool_calls=[call("f", "[" * 100_000)])), "nested too deeply"),
        (chat(assistant("a"), tools=[1]), "`tools` must be a list of objects"),
        (chat(*[assistant("a")] * 2001), "more than 2,000 messages"),
        ('{"text": "a", "loss_weights": [1, 2]}', "`loss_weights` must be one number"),
        ('{"input_ids": [1, -2]}', "one row of token ids"),
        ('{"input_ids": [[1], [2, 3]]}', "one row of token ids"),
        ('{"input_ids": [1, 2], "labels": [2, 3]}', "unshifted"),
        ('{"input_ids": [1, 2], "completion_mask": [1]}', "one number for each of the 2"),
        ('{"input_ids": [1, 2], "assistant_masks": [1, 2]}', "0 and 1 alone"),
        ('{"input_ids": [1, 2], "loss_weights": [1, -2]}', "not negative"),
        ('{"input_ids": [1, 2], "seq_lengths": [1, 2]}', "add up to the 2"),
        ('{"input_ids": [1, 2], "group_id": [1, 2]}', "one value for the whole record"),
        ('{"input_ids": [1, 2], "token_scales": [2, 3]}', "would be lost"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_record_is_one_line_with_file_line_and_cause(line, cause):
    Path("data.jsonl").write_text(f'{{"text": "fine"}}\n\n{line}\n{{"text": "fine"}}\n')
    with pytest.raises(ValueError, match=rf"\Adata.jsonl, line 3: .*{cause}.*\Z"):
        marked_rows(path="data.jsonl")
