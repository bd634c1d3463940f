"""Pairs of a chosen and a rejected answer, in the forms that preference sets have."""

import csv
import json
import random
import re
import warnings
from pathlib import Path

import pytest
import yaml

from lit_loss.data import TextDataModule
from tests.harness.chats import TEMPLATES, assistant, call, marked, marked_rows, save_tokenizer, user

END = "<|boundary|>"
SYSTEM = {"role": "system", "content": "S"}
GOOD, BAD = assistant("good"), assistant("bad")
PLAIN = {"prompt": "Q\n", "chosen": "good", "rejected": "bad"}
ANSWERS = {"chosen": "good", "rejected": "bad"}
EARLIER = [user("P"), assistant("a"), user("Q")]
WHOLE = {"chosen": [user("Q"), GOOD], "rejected": [user("Q"), BAD]}
ULTRAFEEDBACK = WHOLE | {"prompt": "Q", "messages": WHOLE["chosen"], "score_chosen": 8.0}
OPENAI = {"input": {"messages": EARLIER}, "preferred_output": [GOOD], "non_preferred_output": [BAD]}
HH = "\n\nHuman: P\n\nAssistant: a\n\nHuman: Q\n\nAssistant:"


def sharegpt(*messages):
    return [{"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]} for m in messages]


def factory(*prompt):
    return {"conversations": sharegpt(*prompt), "chosen": sharegpt(GOOD)[0], "rejected": sharegpt(BAD)[0]}


def after(prompt, answers=("good", "bad")):
    return tuple(f"{END}{prompt}«{answer}{END}»" for answer in answers)


def after_chat(*messages):
    return after("".join(f"{m['role']}:\n{m['content']}{END}" for m in messages) + "assistant:\n")


def marked_pairs(records=None, *, path=None, warns=(), **options):
    """Each pair's two texts, with their scored parts in «». Exactly the warnings that match ``warns`` must come."""
    options = {"val_dataset": records, "val_path": path, "max_length": 500, "batch_size": 1} | options
    data = TextDataModule(dataset=["a"], test_fraction=0, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        data.setup("validate")
    found = [str(warning.message) for warning in caught if warning.category is UserWarning]
    assert len(found) == len(warns), found
    assert all(any(re.search(pattern, text) for text in found) for pattern in warns), found
    sides = ("chosen", "rejected")
    return [tuple(marked(batch[side], data.tokenizer) for side in sides) for batch in data.val_dataloader()]


FORMS = {
    "strings": (PLAIN, {}, after("Q\n")),
    "messages": ({"prompt": EARLIER, "chosen": [GOOD], "rejected": [BAD]}, {}, after_chat(*EARLIER)),
    "string, then messages": ({"prompt": "Q", "chosen": [GOOD], "rejected": [BAD]}, {}, after_chat(user("Q"))),
    "messages, then strings": ({"prompt": EARLIER} | ANSWERS, {}, after_chat(*EARLIER)),
    "whole chats": ({"chosen": [*EARLIER, GOOD], "rejected": [*EARLIER, BAD]}, {}, after_chat(*EARLIER)),
    "whole chats beside their prompt": (WHOLE | {"prompt": "Q "}, {}, after_chat(user("Q"))),
    "whole chats beside its messages": (WHOLE | {"prompt": [user("Q")]}, {}, after_chat(user("Q"))),
    "chats after a prompt": (WHOLE | {"prompt": [SYSTEM]}, {}, after_chat(SYSTEM, user("Q"))),
    "ultrafeedback": (ULTRAFEEDBACK, {"pairs": True}, after_chat(user("Q"))),
    "stored with its answer": ({"messages": WHOLE["chosen"]} | ANSWERS, {"pairs": True}, after_chat(user("Q"))),
    "hh-rlhf": ({"chosen": f"{HH} I do", "rejected": f"{HH} I don't"}, {}, after(HH, [" I do", " I don't"])),
    "whole texts": ({"chosen": "It is blue", "rejected": "It is black"}, {}, after("It is", [" blue", " black"])),
    "without spaces": ({"chosen": "天是蓝的", "rejected": "天是黑的"}, {}, after("天是", ["蓝的", "黑的"])),
    "orca": ({"system": "S", "question": "Q"} | ANSWERS, {}, after_chat(SYSTEM, user("Q"))),
    "input alone": ({"system": "", "input": "Q"} | ANSWERS, {}, after_chat(user("Q"))),
    "sharegpt": (factory(user("Q")) | {"system": "S"}, {}, after_chat(SYSTEM, user("Q"))),
    "alpaca": (
        {"Instruction": "Q", "Input": "I", "history": [["P", "a"]], "Chosen": "good", "Rejected": "bad"},
        {},
        after_chat(*EARLIER[:2], user("Q\nI")),
    ),
    "medicalgpt": (
        {"system": "S", "history": [["P", "a"]], "question": "Q"} | ANSWERS,
        {},
        after_chat(SYSTEM, *EARLIER),
    ),
    "question and input": ({"question": "Q", "input": "I"} | ANSWERS, {}, after_chat(user("Q\nI"))),
    "openai": (OPENAI, {}, after_chat(*EARLIER)),
    "two outputs": ({"instruction": "Q", "output": ["good", "bad"]}, {"pairs": True}, after_chat(user("Q"))),
    "own keys": (
        {"query": "Q\n", "j": "good", "k": "bad", "text": "other"},
        {"columns": {"prompt": "query", "chosen": "j", "rejected": "k"}},
        after("Q\n"),
    ),
    "a chat and one answer": (
        {"messages": [*EARLIER, GOOD], "rejected_response": "bad"},
        {"columns": {"chosen": "messages", "rejected": "rejected_response"}},
        after_chat(*EARLIER),
    ),
}


@pytest.mark.parametrize(("record", "options", "expected"), FORMS.values(), ids=FORMS)
def test_only_the_answers_are_scored_in_every_form_and_format(record, options, expected):
    import pyarrow as pa
    from pyarrow import parquet

    Path("pairs.jsonl").write_text(json.dumps(record))
    Path("pairs.json").write_text(json.dumps([record], indent=1))
    parquet.write_table(pa.Table.from_pylist([record]), "pairs.parquet")
    with Path("pairs.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([record, [v if isinstance(v, str) else json.dumps(v) for v in record.values()]])
    assert marked_pairs([record], **options) == [expected]
    for suffix in ("jsonl", "json", "parquet", "csv"):
        assert marked_pairs(path=f"pairs.{suffix}", **options) == [expected]


@pytest.mark.parametrize("seed", range(20))
def test_whole_texts_lose_nothing_and_share_all_that_is_not_scored(seed):
    rng = random.Random(seed)
    start, tail = ("".join(rng.choices("ab ,\n", k=rng.randrange(6))) for _ in range(2))
    texts = [f"Q: {start}{first}{tail}" for first in rng.sample("ab ,\n", 2)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        records = [dict(zip(("chosen", "rejected"), texts, strict=True))]
        data = TextDataModule(dataset=records, val_fraction=0, test_fraction=0)
        (batch,) = data.train_dataloader()
    rows = [marked(side, data.tokenizer) for side in batch.values()]
    assert [re.sub("[«»]", "", row) for row in rows] == [f"{END}{text}{END}" for text in texts]
    prompts = {row.partition("«")[0] for row in rows}
    assert len(prompts) == 1
    assert f"{END}Q: {start}".rstrip("ab").removesuffix(" ") in prompts.pop()


@pytest.mark.parametrize(
    ("beside", "text"),
    [
        ({"text": "T"}, f"{END}«T{END}»"),
        ({"completion": "C"}, f"{END}Q\n«C{END}»"),
        ({"messages": WHOLE["chosen"]}, after_chat(user("Q"))[0]),
    ],
)
def test_a_record_of_another_kind_stays_that_until_pairs_are_asked_for(beside, text):
    record = PLAIN | beside
    hints = [rf"`{side}` is left unread.* set pairs=True" for side in ANSWERS]
    assert marked_rows([record], warns=hints) == marked_rows([record], warns=hints, pairs=False) == [text]
    unread = ["`messages` is left unread"] * ("messages" in beside)
    assert marked_pairs([record], pairs=True, warns=unread) == [after("Q\n")]


def test_a_prompt_with_earlier_answers_is_a_pair_in_a_file_of_pairs():
    records, expected = [factory(*EARLIER), factory(user("Q"))], [after_chat(*EARLIER), after_chat(user("Q"))]
    assert marked_pairs(records) == expected
    assert marked_rows(records, pairs=False) == [chosen for chosen, _ in expected]
    (as_chat,) = marked_rows(records[:1], warns=["goes on after", "`chosen`.*pairs=True", "`rejected`.*pairs=True"])
    assert f"«a{END}»" in as_chat


@pytest.mark.parametrize("records", [[PLAIN, {"text": "T"}], [{"text": "T"}, PLAIN], [PLAIN, "T"]])
def test_pairs_do_not_mix_with_other_records_but_their_chosen_answers_do(records):
    with pytest.raises(ValueError, match=r"record 1: .*pairs=False"):
        marked_pairs(records)
    assert set(marked_rows(records, pairs=False)) == {after("Q\n")[0], f"{END}«T{END}»"}


@pytest.mark.parametrize(
    ("record", "warning"),
    [
        (PLAIN | {"rejected": "good"}, "are the same"),
        (WHOLE | {"rejected": WHOLE["chosen"]}, "are the same"),
        (WHOLE | {"rejected": [user("other"), BAD]}, "differ before their answers"),
        ({"chosen": f"{HH} a", "rejected": f"{HH.replace('Q', 'R')} b"}, "differ before their answers"),
        ({"chosen": f"{HH} a", "rejected": f"{HH.replace('P', 'R')} b"}, "differ before their answers"),
        (PLAIN | {"prompt": ""}, "prompt is empty"),
        ({"prompt": None, "chosen": "It is", "rejected": "It was"}, "prompt is empty"),
        ({"prompt": [], "chosen": [GOOD], "rejected": [BAD]}, "prompt is empty"),
    ],
)
def test_a_pair_with_nothing_to_compare_is_left_out_and_named(record, warning):
    assert marked_pairs([PLAIN, record], warns=[f"record 1.*{warning}.*left out"]) == [after("Q\n")]
    with pytest.raises(ValueError, match=f"no pair to compare.*{warning}"):
        marked_pairs([record])


def test_an_empty_answer_is_its_end_token_or_else_is_left_out():
    records = [PLAIN | {"rejected": ""}, PLAIN]
    assert marked_pairs(records, warns=["is empty"]) == [after("Q\n", ["good", ""]), after("Q\n")]
    assert len(marked_pairs(records, add_end_token=False, warns=["is empty", "1 of the 2 val pairs .* left out"])) == 1


def test_a_prompt_under_an_unknown_key_is_never_lost_in_silence():
    record = {"query": "Q Q"} | ANSWERS
    with pytest.raises(ValueError, match=r"no `prompt`.*\{instruction: query\}.*\{prompt: query\}"):
        marked_pairs([record])
    with pytest.raises(ValueError, match=r"no `prompt`.*\{prompt: query\}"):
        marked_pairs([record | {"chosen": [GOOD], "rejected": [BAD]}])
    marked_pairs([record | {"chosen": "It is", "rejected": "It was"}], warns=["If it is in `query`"])
    assert marked_pairs([record], columns={"prompt": "query"}) == [after("Q Q")]
    assert marked_pairs([record], columns={"instruction": "query"}) == [after_chat(user("Q Q"))]


def advised_columns(records=None, path=None):
    with pytest.raises(ValueError, match="`columns`") as error:
        marked_pairs(records, path=path)
    return [yaml.safe_load(found) for found in re.findall(r"\{\w+: .*?\}", str(error.value))]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "Q", "history": [["P", "a"]], "chosen": [GOOD], "rejected": [BAD]}, after_chat(*EARLIER)),
        ({"question": "Q", "history": EARLIER[:2]} | ANSWERS, after_chat(*EARLIER)),
        ({"question": "Q", "history": [["P", "a"]]} | WHOLE, after_chat(*EARLIER)),
        ({"prompt": [SYSTEM, user("Q")]} | WHOLE, after_chat(SYSTEM, user("Q"))),
        # Copies of what the prompt has
        ({"question": "Q", "input": [], "history": EARLIER} | ANSWERS, after_chat(*EARLIER)),
        (PLAIN | {"question": "Q", "input": " ", "history": "[]"}, after("Q\n")),
        ({"question": "Q", "input": "Say: Q"} | ANSWERS, after_chat(user("Say: Q"))),
        ({"prompt": EARLIER, "question": "Q", "history": [["P", "a"]]} | ANSWERS, after_chat(*EARLIER)),
    ],
)
def test_each_part_of_a_prompt_is_there_once(record, expected):
    assert marked_pairs([record]) == [expected]


@pytest.mark.parametrize(
    ("prompt", "part", "whole"),
    [
        ({"prompt": "Q"}, {"input": "I"}, [user("Q\nI")]),
        ({"Prompt": "Q"}, {"History": [["P", "a"]]}, EARLIER),
        ({"prompt": "Q"}, {"question": "I"}, [user("Q\nI")]),
        ({"instruction": "Q"}, {"question": "I"}, [user("Q\nI")]),
        ({"instruction": "S", "input": "I"}, {"question": "Q"}, [SYSTEM, user("Q\nI")]),
        ({"conversations": [user("Q")]}, {"instruction": "S"}, [SYSTEM, user("Q")]),
    ],
)
def test_a_part_without_a_place_is_refused_with_columns_that_use_it_or_do_without(prompt, part, whole):
    record = prompt | part | ANSWERS
    using, without = advised_columns([record])
    assert marked_pairs([record], columns=using) == [after_chat(*whole)]
    unread = [f"`{key}` is left unread" for key in part]
    assert marked_pairs([record], columns=without, warns=unread) == marked_pairs([prompt | ANSWERS])


@pytest.mark.parametrize("prompt", [{"question": "Q"}, {"messages": [user("Q")]}])
def test_the_advice_for_unknown_keys_reads_a_pair(prompt):
    record = prompt | {"better": "good", "worse": "bad"}
    assert marked_pairs([record], columns=advised_columns([record])[-1]) == [after_chat(user("Q"))]


def test_the_advice_for_an_unknown_header_reads_a_pair():
    Path("pairs.csv").write_text("question,better,worse\nQ,good,bad\n")
    assert marked_pairs(path="pairs.csv", columns=advised_columns(path="pairs.csv")[-1]) == [after_chat(user("Q"))]


def test_two_outputs_and_a_prefill_are_refused_with_what_to_change():
    with pytest.raises(ValueError, match=r"list of two.*set pairs=True"):
        marked_pairs([FORMS["two outputs"][0]])
    with pytest.raises(ValueError, match="remove it and put its text at the start of `chosen` and of `rejected`"):
        marked_pairs([{"prompt": [user("Q"), assistant("It is ")]} | ANSWERS])


def test_what_a_pair_leaves_unread_or_repeats_is_said():
    record = PLAIN | {"system": "S"}
    marked_pairs([record], warns=[r"`system` is left unread.*\{instruction: prompt\}"])
    assert marked_pairs([record], columns={"instruction": "prompt"}) == [after_chat(SYSTEM, user("Q\n"))]
    for beside in ({"prompt": "Q", "messages": [*EARLIER, GOOD]}, {"prompt": [user("Q"), assistant("a"), user("R")]}):
        marked_pairs([WHOLE | beside], pairs=True, warns=["part of the prompt is left unread"])
    marked_pairs([WHOLE | {"prompt": "other"}], warns=["`prompt` is left unread"])
    marked_pairs([{"prompt": HH, "chosen": f"{HH} a", "rejected": f"{HH} b"}], warns=["there twice"])


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (PLAIN | {"rejected": None}, r"needs `chosen` and `rejected`, but it has only \['prompt', 'chosen'\]"),
        (PLAIN | {"chosen": 1}, "`chosen` must be a string, but is int"),
        (PLAIN | {"rejected": [1, 2]}, "in `rejected`, message 1 must be an object"),
        (WHOLE | {"chosen": [user("Q")]}, "no message of `chosen` is the assistant's"),
        (ANSWERS | {"prompt": EARLIER[:2]}, "`prompt` must end in the message that is answered"),
    ],
)
def test_a_broken_pair_is_named_with_its_cause(record, cause):
    with pytest.raises(ValueError, match=f"record 1: .*{cause}"):
        marked_pairs([PLAIN, record])


def test_a_cell_holds_messages_only_if_they_have_roles_and_then_must_be_json():
    def table(chosen):
        with Path("pairs.csv").open("w", newline="") as file:
            csv.writer(file).writerows([PLAIN, ["Q", chosen, "bad"]])
        return marked_pairs(path="pairs.csv")

    assert table('{"from": "Paris"}') == [after("Q", ['{"from": "Paris"}', "bad"])]
    with pytest.raises(ValueError, match="line 2: `chosen` must be a list or an object, or its JSON"):
        table(repr([GOOD]))


def test_an_answer_may_call_tools_whose_results_are_not_scored(tmp_path):
    calling = [assistant("", tool_calls=[call("f", {})]), {"role": "tool", "content": "7"}, GOOD]
    record = {"prompt": [user("Q")], "chosen": calling, "rejected": [BAD], "tools": [{"name": "f"}]}
    prompt = '<|turn|>tools:[{"name": "f"}]<|end|><|turn|>user:Q<|end|>;<|turn|>assistant:'
    chosen = f"{prompt}«[f {{}}]<|end|>»;<|turn|>tool:7<|end|>;<|turn|>assistant:«good<|end|>»;"
    folder, rejected = save_tokenizer(tmp_path, TEMPLATES["with_tools"]), f"{prompt}«bad<|end|>»;"
    assert marked_pairs([record], tokenizer_name=folder) == [(chosen, rejected)]
    request = {"messages": record["prompt"], "tools": record["tools"], "parallel_tool_calls": True}
    openai = OPENAI | {"input": request, "preferred_output": calling}
    assert marked_pairs([openai], tokenizer_name=folder) == [(chosen, rejected)]
    last = chosen.replace("«", "", 1).replace("»", "", 1)
    assert marked_pairs([record], tokenizer_name=folder, scored_turns="last") == [(last, rejected)]


def test_an_answer_that_needs_several_rows_is_refused_with_a_fix(tmp_path):
    record = WHOLE | {"chosen": [user("Q"), assistant("a"), user("R"), GOOD]}
    folder = save_tokenizer(tmp_path, TEMPLATES["rewrites"])
    with pytest.raises(ValueError, match=r'record 0: .*several rows.*scored_turns="last"'):
        marked_pairs([record], tokenizer_name=folder)
    assert len(marked_pairs([record], tokenizer_name=folder, scored_turns="last")) == 1


def test_both_answers_follow_one_prompt_if_only_one_reasons(tmp_path):
    record = {"prompt": "Q", "chosen": [assistant("good", reasoning_content="hm")], "rejected": [BAD]}
    folder, prompt = (
        save_tokenizer(tmp_path, TEMPLATES["closes_block"]),
        "<|turn|>user:Q<|end|><|turn|>assistant:<think>",
    )
    expected = f"{prompt}«hm</think>good<|end|>»", f"{prompt}«</think>bad<|end|>»"
    assert marked_pairs([record], tokenizer_name=folder) == [expected]

    options = {"tokenizer_name": folder, "chat_template": "{{ 'T' if enable_thinking }}" + TEMPLATES["closes_block"]}
    with pytest.raises(ValueError, match=r"record 0: .*different prompts.*enable_thinking: true"):
        marked_pairs([record], **options)
    thinking = marked_pairs([record], chat_template_kwargs={"enable_thinking": True}, **options)
    assert thinking == [tuple(f"T{text}" for text in expected)]
