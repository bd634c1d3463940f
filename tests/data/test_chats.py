"""Chats: each answer is scored once, after the prompt that inference gives, and ends where the model stops."""

import datetime
import json
import random
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from lit_loss.data import TextDataModule
from lit_loss.data.chats import turns
from tests.harness.chats import TEMPLATES, assistant, call, marked_rows, save_tokenizer, user
from tests.harness.data import documents_of
from tests.harness.pretrained import WORDS, save_decoder

STOPS = ("<|end|>", "<|done|>", "<|call|>", "<|user|>", "<|tool|>", "<|eos|>")
TWO = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]
REASONED = [user("Q1"), assistant("A1", reasoning_content="R1"), user("Q2"), assistant("<think>\nR2\n</think>\n\nA2")]
TOOL = {"type": "function", "function": {"name": "area"}}
WITH_CALL = [user("Q"), assistant(None, tool_calls=[call("area", {"height": 3})]), {"role": "tool", "content": "9"}]
WITH_CALL += [assistant("A")]
LISTED = f"<|turn|>tools:{json.dumps([TOOL])}<|end|>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"), stops=STOPS)


@pytest.fixture
def rows(folder):
    def rows(template, messages, *, tools=None, record=(), **options):
        records = [{"messages": messages, "tools": tools, **dict(record)}]
        options = {"tokenizer_name": folder, "chat_template": TEMPLATES.get(template, template)} | options
        return marked_rows(records, **options)

    return rows


FIRST, SECOND = "<|turn|>user:Q1<|end|>", "<|turn|>user:Q2<|end|>"
TWO_ANSWERS = {
    "plain": [f"{FIRST};<|turn|>assistant:«A1<|end|>»;{SECOND};<|turn|>assistant:«A2<|end|>»;"],
    "rewrites": [
        f"{FIRST};<|turn|>assistant:«<think></think>A1<|end|>»",
        f"{FIRST};<|turn|>assistant:A1<|end|>;{SECOND};<|turn|>assistant:«<think></think>A2<|end|>»;",
    ],
    "own_endings": [
        f"{FIRST}<|turn|>assistant:«A1<|done|>»",
        f"{FIRST}<|turn|>assistant:A1<|end|>{SECOND}<|turn|>assistant:«A2<|done|>»",
    ],
    "opens_block": [
        f"{FIRST}<|turn|>assistant:<think>\n«\n</think>\n\nA1<|end|>»",
        f"{FIRST}<|turn|>assistant:A1<|end|>{SECOND}<|turn|>assistant:<think>\n«\n</think>\n\nA2<|end|>»",
    ],
    "closes_block": [
        f"{FIRST}<|turn|>assistant:<think></think>«A1<|end|>»",
        f"{FIRST}<|turn|>assistant:A1<|end|>{SECOND}<|turn|>assistant:<think></think>«A2<|end|>»",
    ],
    "next_role": ["<|user|>Q1<|bot|>«A1<|user|>»Q2<|bot|>«A2<|user|>»"],
    "no_markers": ["user:Q1\n\nassistant:«A1<|end|>»", "user:Q1\n\nassistant:A1\n\nuser:Q2\n\nassistant:«A2<|end|>»"],
    "ends_chat": [f"{FIRST};<|turn|>assistant:«A1<|end|>»;{SECOND};<|turn|>assistant:«A2<|end|>»;<|eos|>"],
    "needs_parts": [f"{FIRST}<|turn|>assistant:«A1<|end|>»{SECOND}<|turn|>assistant:«A2<|end|>»"],
}


@pytest.mark.parametrize("template", TWO_ANSWERS)
def test_two_answers_are_each_scored_once_up_to_their_stop_token(template, rows):
    assert rows(template, TWO) == TWO_ANSWERS[template]


@pytest.mark.parametrize("prompt", ["<|turn|>assistant<|start|>;", "{{ '<|turn|>' + 'assistant<|start|>' }};"])
def test_a_generation_prompt_after_every_chat_ends_no_answer(prompt, rows, tmp_path):
    """As with LLaDA's instruct models, whose generation config does not stop at the end of a turn."""
    turns = "{% for m in messages %}<|turn|>{{ m.role }}<|start|>;{{ m.content }}<|call|>{% endfor %}"
    options = {"tokenizer_name": save_tokenizer(tmp_path, stops=["<|end|>"]), "warns": [r"ends in <\|call\|>"]}
    when_asked = turns + "{% if add_generation_prompt %}" + prompt + "{% endif %}"
    found = rows(turns + prompt, TWO, **options)
    assert found == rows(when_asked, TWO, **options)
    assert scored(found) == ["A1<|call|>", "A2<|call|>"]


def test_a_prompt_that_an_answer_would_rewrite_is_the_one_of_inference(rows):
    assert rows("moves_system", [{"role": "system", "content": "S"}, *TWO]) == [
        "<|user|>S/Q1<|bot|>«A1<|end|>»",
        "<|user|>Q1<|bot|>A1<|end|><|user|>S/Q2<|bot|>«A2<|end|>»",
    ]


def scored(rows):
    return [part.partition("»")[0] for row in rows for part in row.split("«")[1:]]


@pytest.mark.parametrize(
    ("template", "answer"),
    [
        ("rewrites", "<think>R{0}</think>A{0}<|end|>"),
        ("own_endings", "(R{0})<|bot|>A{0}<|done|>"),
        ("opens_block", "R{0}\n</think>\n\nA{0}<|end|>"),
        ("closes_block", "R{0}</think>A{0}<|end|>"),
    ],
)
def test_reasoning_is_scored_in_its_own_turn_from_a_key_or_the_content(template, answer, rows):
    found = rows(template, REASONED)
    assert scored(found) == [answer.format(1), answer.format(2)]
    assert "R1" not in found[1]


def test_thinking_that_the_user_switched_off_stays_off(rows):
    off = {"enable_thinking": False}
    for options in ({"chat_template_kwargs": off}, {"record": {"chat_template_kwargs": off}}):
        found = rows("closes_block", REASONED[:2], warns=["leaves out an answer's reasoning"], **options)
        assert found == [f"{FIRST}<|turn|>assistant:<think></think>«A1<|end|>»"]


def test_a_block_in_markers_of_the_models_own_is_closed_or_taken_as_given(rows):
    turn = "{% for m in messages %}<|turn|>{% if m.thinking %}<idea>{{ m.thinking }}<eadi>{% endif %}{{ m.content }}"
    template = turn + "<|end|>{% endfor %}{% if add_generation_prompt %}<|turn|>ASKS{% endif %}"
    assert rows(template.replace("ASKS", "<idea>"), TWO[:2]) == ["<|turn|>Q1<|end|><|turn|><idea>«<eadi>A1<|end|>»"]
    assert rows(template.replace("ASKS", "<idea><eadi>"), TWO[:2]) == [
        "<|turn|>Q1<|end|><|turn|><idea><eadi>«A1<|end|>»"
    ]
    with pytest.raises(ValueError, match=r"record 0: .*writes message 2 otherwise.*`chat_template`"):
        rows(template.replace("ASKS", "Well, "), TWO[:2])


def turns_with(answer, asks="", question="{{ m.content }}<|end|>", after=""):
    """A template from how it writes an answer, what its generation prompt adds, and what follows any chat."""
    turn = "{% if m.role == 'assistant' %}<|bot|>" + answer + "<|end|>{% else %}<|user|>" + question + "{% endif %}"
    prompt = "{% if add_generation_prompt %}<|bot|>" + asks + "{% endif %}"
    return "{% for m in messages %}" + turn + "{% endfor %}" + after + prompt


REPLY = "{{ m.content.split('</think>')[-1] }}"
CALLS = "{% for c in m.tool_calls %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"
ASKED = "<|user|>Q<|end|><|bot|>"
# A template, and what follows ASKED for an answer without reasoning, with it under a key, and with it in the content.
BLOCKS = {
    "left_open": (
        turns_with("<think>{{ m.content }}", "<think>"),
        ["<think>«</think>A", "<think>«R</think>A", "<think>«R</think>A"],
    ),
    "always_empty": (
        turns_with("<think></think>{{ m.content }}"),
        ["«<think></think>A", "«<think>R</think>A", "«<think>R</think>A"],
    ),
    "empty_though_opened": (
        turns_with("<think></think>" + REPLY, "<think>{{ '' if thinking else '</think>' }}"),
        ["<think></think>«A", "<think>«R</think>A", "<think>«R</think>A"],
    ),
    "empty_unless_thinking": (
        turns_with(
            "{{ '' if thinking else '<think></think>' }}{{ m.content }}", "{{ '' if thinking else '<think></think>' }}"
        ),
        ["<think></think>«A", "«<think>\nR\n</think>\n\nA", "«<think>R</think>A"],
    ),
    "under_a_key_alone": (
        turns_with("<think>{{ m.reasoning_content }}</think>{{ m.content }}", "<think>"),
        ["<think>«</think>A", "<think>«R</think>A", "<think>«R</think>A"],
    ),
    "own_tag": (
        turns_with("{% if m.thought %}<my:think>{{ m.thought }}</my:think>{% endif %}{{ m.content }}"),
        ["«A", "«<my:think>R</my:think>A", "«<my:think>R</my:think>A"],
    ),
    "always_stripped": (turns_with(REPLY), ["«A", "«<think>\nR\n</think>\n\nA", "«<think>\nR\n</think>\n\nA"]),
    "only_before_calls": (
        turns_with(
            "{% if m.tool_calls and m.reasoning %}<idea>{{ m.reasoning }}<eadi>{% endif %}{{ m.content }}" + CALLS,
            "{{ '' if enable_thinking else '<idea><eadi>' }}",
        ),
        ["<idea><eadi>«A", "«<idea>R<eadi>A", "«<idea>R<eadi>A"],
    ),
    "as_a_part": (
        turns_with(
            "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
            "{{ '(' + p.thinking + ')' if p.thinking else p.text }}{% endfor %}{% endif %}"
        ),
        ["«A", "«(R)A", "«(R)A"],
    ),
    "demanded": (turns_with("{{ '(' + m.reasoning + ')' }}{{ m.content }}"), ["«()A", "«(R)A", "«(R)A"]),
}


@pytest.mark.parametrize("kind", BLOCKS)
def test_a_prompt_and_its_answer_hold_one_closed_block_with_the_reasoning(kind, folder):
    template, expected = BLOCKS[kind]
    answers = [assistant("A"), assistant("A", reasoning_content="R"), assistant("<think>R</think>A")]
    records = [{"messages": [user("Q"), answer]} for answer in answers]
    found = marked_rows(records, tokenizer_name=folder, chat_template=template)
    assert found == [f"{ASKED}{text}<|end|>»" for text in expected]


def test_reasoning_under_a_key_that_the_template_does_not_read_is_in_no_later_prompt(rows):
    found = rows(turns_with("{# </think> #}{{ m.content }}"), [*REASONED[:3], assistant("A2")])
    assert found == [
        "<|user|>Q1<|end|><|bot|>«<think>\nR1\n</think>\n\nA1<|end|>»",
        "<|user|>Q1<|end|><|bot|>A1<|end|><|user|>Q2<|end|><|bot|>«A2<|end|>»",
    ]


def test_reasoning_without_a_place_leaves_the_answer_as_it_is_without(rows):
    template = turns_with("<idea>{{ m.reasoning }}<eadi>{{ m.content }}", "<idea>{{ '' if effort else '<eadi>' }}")
    messages = [user("Q"), assistant("A", reasoning="R")]
    found = rows(template, messages, warns=["leaves out an answer's reasoning.*`chat_template_kwargs`"])
    assert found == [f"{ASKED}<idea><eadi>«A<|end|>»"]
    assert rows(template, messages, chat_template_kwargs={"effort": 1}) == [f"{ASKED}<idea>«R<eadi>A<|end|>»"]


def test_an_empty_block_in_the_prompt_may_come_before_an_answers_own_marker(rows):
    template = turns_with("<say>{{ m.content }}", after="<|bot|><start_thinking><end_thinking>")
    template = template.replace("add_generation_prompt", "false")
    assert rows(template, [user("Q"), assistant("A")])[0].startswith(
        f"{ASKED}<start_thinking><end_thinking>«<say>A<|end|>»"
    )


@pytest.mark.parametrize("end", ["{{ '' if loop.last else '/' }}<|end|>", "{{ '<|end|>' if loop.last }}"])
@pytest.mark.parametrize("answer", ["A", "A<|tool|>B"])
def test_an_answer_is_found_where_the_end_of_the_message_before_it_changes(end, answer, tmp_path):
    folder = save_tokenizer(tmp_path, turns_with("{# <|tool|> #}{{ m.content }}", question="{{ m.content }}" + end))
    assert marked_rows([[user("Q"), assistant(answer)]], tokenizer_name=folder) == [f"{ASKED}«{answer}<|end|>»"]


def test_instructions_that_follow_any_chat_are_no_part_of_an_answer(rows):
    template = turns_with("{{ m.content }}", after="<|turn|>Use {{ tools[0].function.name }}<|end|>")
    assert rows(template, [user("Q"), assistant("A")], tools=[TOOL]) == [
        "<|user|>Q<|end|><|turn|>Use area<|end|><|bot|>«A<|end|>»"
    ]


def test_an_answer_may_carry_on_the_turn_of_its_call(rows):
    template = (
        "{% for m in messages %}{{ '<|user|>' if m.role == 'user' }}"
        "{{ '<|bot|>' if loop.index == 2 }}{{ m.content }}" + CALLS + "{{ '<|end|>' if m.role == 'assistant' }}"
        "{% endfor %}{{ '<|bot|>' if add_generation_prompt }}"
    )
    assert rows(template, WITH_CALL) == ['<|user|>Q<|bot|>«[area {"height": 3}]<|end|>»9<|bot|>«A<|end|>»']


def test_a_templates_variables_reach_it_or_are_named(rows):
    assert rows("with_tools", TWO, chat_template_kwargs={"tools": [TOOL]})[0].startswith(LISTED)
    assert rows("with_tools", TWO, record={"chat_template_kwargs": {"tools": [TOOL]}})[0].startswith(LISTED)
    rows("closes_block", TWO, chat_template_kwargs={"enable_thinkng": True}, warns=["`enable_thinkng`.*does not read"])


def test_a_name_that_is_only_in_a_templates_text_is_not_read(rows, folder):
    warns = ["`thinking`.*does not read"]
    found = rows("closes_block", REASONED[:2], chat_template_kwargs={"thinking": False}, warns=warns)
    assert scored(found) == ["R1</think>A1<|end|>"]
    records = [{"messages": [user("Q", tools="[]", mood="calm"), assistant("A")]}]
    options = {"chat_template": "{{ messages[0]['mood'] }}" + TEMPLATES["with_tools"], "tokenizer_name": folder}
    summary = TextDataModule(dataset=records, val_fraction=0, test_fraction=0, **options).preview(0)
    assert summary.partition("Unread keys")[2].split() == ["tools"]


def test_a_variable_that_a_template_lacks_is_named(rows):
    template = "{{ functions + ';' }}" + TEMPLATES["plain"]
    with pytest.raises(ValueError, match=r"record 0: .*Set `functions` in `chat_template_kwargs`"):
        rows(template, TWO)
    assert rows(template, TWO, chat_template_kwargs={"functions": "f"}) == ["f;" + TWO_ANSWERS["plain"][0]]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("with_tools", ['[area {"height": 3}]<|end|>', "A<|end|>"]),
        ("text_arguments", ['[area {"height": 3}]<|end|>', "A<|end|>"]),
        ("own_endings", ['[area {"height": 3}]<|call|>', "A<|done|>"]),
        ("next_role", ['[area {"height": 3}]<|tool|>', "A<|user|>"]),
    ],
)
@pytest.mark.parametrize("arguments", [{"height": 3}, '{"height": 3}'], ids=["object", "string"])
def test_a_tool_call_is_scored_and_its_result_is_not(template, expected, arguments, rows):
    messages = [WITH_CALL[0], assistant(None, tool_calls=[call("area", arguments)]), *WITH_CALL[2:]]
    (row,) = rows(template, messages, tools=[TOOL])
    assert scored([row]) == expected
    assert row.startswith(LISTED)
    assert "9" in row


def test_calls_get_ids_where_the_template_demands_them(rows):
    template = (
        TEMPLATES["with_tools"].replace("[{{", "[{{ c.id + ' ' }}{{").replace(":{{ m.c", ":{{ m.tool_call_id }}{{ m.c")
    )
    (row,) = rows(template, WITH_CALL, tools=[TOOL])
    assert '«[call00000 area {"height": 3}]<|end|>»;<|turn|>tool:call000009' in row


@pytest.mark.parametrize(
    "answer",
    [
        "{% if m.content is none %}" + CALLS + "{% else %}{{ m.content }}{% endif %}",
        CALLS + "{% if m.content is not none %}{{ '<|end|><|bot|>' if m.tool_calls }}{{ m.content }}{% endif %}",
        "{{ m.content }}" + CALLS,
    ],
    ids=["drops_the_call", "adds_an_answer", "prints_none"],
)
@pytest.mark.parametrize("content", [None, ""])
def test_a_call_without_text_has_the_content_that_its_template_expects(answer, content, rows):
    messages = [WITH_CALL[0], WITH_CALL[1] | {"content": content}, *WITH_CALL[2:]]
    assert rows(turns_with(answer), messages) == [
        f'{ASKED}«[area {{"height": 3}}]<|end|>»<|user|>9<|end|><|bot|>«A<|end|>»'
    ]


@pytest.mark.parametrize("named", [{"tool_call_id": "2"}, {"name": "g"}])
def test_results_in_another_order_than_their_calls_are_matched_to_them(named, rows):
    template = turns_with("{{ m.content }}" + CALLS, question="{{ m.tool_call_id }}{{ m.name }}={{ m.content }}<|end|>")
    calls = [call("f", {}) | {"id": "1"}, call("g", {}) | {"id": "2"}]
    results = [user("G", role="tool", **named), user("F", role="tool")]
    (row,) = rows(template, [user("Q"), assistant("", tool_calls=calls), *results, assistant("A")])
    assert "<|user|>2g=G<|end|><|user|>1f=F<|end|>" in row


def test_arrow_adds_no_keys_to_a_calls_arguments(folder):
    import datasets

    records = [{"messages": [user("Q"), assistant("", tool_calls=[call("f", a)])]} for a in ({"city": "X"}, {"zip": 1})]
    table, options = (
        datasets.Dataset.from_list(records),
        {"tokenizer_name": folder, "chat_template": TEMPLATES["with_tools"]},
    )
    table.to_parquet("chats.parquet")
    expected = ['[f {"city": "X"}]<|end|>', '[f {"zip": 1}]<|end|>']
    assert scored(marked_rows(table, **options)) == scored(marked_rows(path="chats.parquet", **options)) == expected


@pytest.mark.parametrize("template", ["plain", "rewrites"])
def test_the_last_turn_can_be_scored_alone(template, rows):
    (row,) = rows(template, TWO, scored_turns="last")
    assert scored([row]) == scored(TWO_ANSWERS[template])[1:]
    assert "A1" in row


@pytest.mark.parametrize("pieces", [False, True], ids=["bytes", "pieces"])
@pytest.mark.parametrize("template", ["plain", "rewrites", "own_endings", "opens_block", "next_role", "no_markers"])
def test_each_answer_follows_the_very_ids_that_transformers_would_prompt_with(template, pieces, tmp_path):
    """The merges span a header's end and an answer's start, as `\\n\\n` does in real vocabularies."""
    merges = [(":", "a"), ("a", "b"), ("\n", "\n") if pieces else ("\u010a", "\u010a")]
    folder = save_tokenizer(tmp_path / "own", TEMPLATES[template], stops=STOPS, pieces=pieces, merges=merges)
    reference, chance = AutoTokenizer.from_pretrained(folder), random.Random(0)

    def text():
        return "".join(chance.choices("ab c", k=chance.randint(0, 4))) + "."

    chats = [[turn(text()) for _ in range(chance.randint(1, 4)) for turn in (user, assistant)] for _ in range(30)]
    data = TextDataModule(
        dataset=[{"messages": c} for c in chats], tokenizer_name=folder, max_length=999, val_fraction=0, test_fraction=0
    )
    found = []
    for row in data.train_dataloader().dataset:
        ids, is_scored = row["input_ids"].tolist(), [*(row["labels"] != -100).tolist(), False]
        edges = [place for place in range(1, len(is_scored)) if is_scored[place] != is_scored[place - 1]]
        found += [(ids[:start], ids[:end]) for start, end in zip(edges[::2], edges[1::2], strict=True)]
    asked = [(chat[:index], chat[index]["content"]) for chat in chats for index in range(1, len(chat), 2)]
    assert len(found) == len(asked)
    for (context, whole), (before, answer) in zip(found, asked, strict=True):
        assert context == reference.apply_chat_template(before, add_generation_prompt=True, return_dict=False)
        written = reference.decode(whole[:-1]).removeprefix(reference.decode(context))
        assert written.split("</think>")[-1].lstrip("\n") == (answer.lstrip() if template == "opens_block" else answer)
        assert reference.convert_ids_to_tokens(whole[-1]) in STOPS


def test_a_chat_without_a_template_and_one_in_word_pieces_keep_their_form(tmp_path):
    chat = [{"role": "system", "content": "x"}, user("y"), assistant("y z"), user("y z"), assistant("the")]
    records = [{"prompt": "an extra key", "messages": chat}]
    assert documents_of(dataset=records)[0][1] == [*b"y z", 256, *b"the", 256]
    ((ids, targets),) = documents_of(dataset=records, tokenizer_name=save_decoder(tmp_path / "model"))
    expected = "[CLS] s x [SEP] n [CLS] u y [SEP] n [CLS] a y z [SEP] n [CLS] u y z [SEP] n [CLS] a the [SEP] n"
    assert (" ".join(WORDS[i] for i in ids), " ".join(WORDS[i] for i in targets)) == (expected, "y z [SEP] the [SEP]")


def test_bytes_take_a_template_too():
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    template += "{{ 'a:' if add_generation_prompt }}"
    assert marked_rows([{"messages": TWO[:2]}], chat_template=template) == ["u:Q1<|boundary|>a:«A1<|boundary|>»"]


ONLY_TWO_ROLES = TEMPLATES["plain"].replace("in messages", "in messages if m.role in ('user', 'assistant')")


@pytest.mark.parametrize(
    ("template", "messages", "tools", "warning"),
    [
        ("plain", TWO, [TOOL], r"In 1 record \(first: val_dataset, record 0\), the chat template leaves out `tools`"),
        (
            ONLY_TWO_ROLES,
            [{"role": "system", "content": "user"}, *TWO],
            None,
            "leaves out a message of the role `system`",
        ),
        (ONLY_TWO_ROLES, [*TWO[:2], {"role": "tool", "content": "1"}, TWO[3]], None, "of the role `tool`"),
        ("plain", REASONED[:2], None, "leaves out an answer's reasoning"),
        ("plain", [user("Q", name="Ann"), assistant("A")], None, "a speaker's `name`"),
        ("plain", [*TWO, user("Thanks")], None, "goes on after its last answer"),
        ("plain", [assistant("Hello"), *TWO], None, "the assistant speaks first"),
        ("plain", [user("<|end|>?"), assistant("A")], None, r"spells out <\|end\|>"),
        ("plain", [user("Q", weight=1), assistant("A")], None, "a user message is marked to be scored"),
        (
            TEMPLATES["plain"].replace("m.content", "m.content | replace('A', 'a')"),
            TWO,
            None,
            "changes an answer's text",
        ),
        ("plain", [user("Q"), assistant("yes", reasoning_content="yes")], None, "leaves out an answer's reasoning"),
        (TEMPLATES["own_endings"].replace("<|bot|>", "<|end|>"), REASONED, None, r"goes on after <\|end\|>"),
        (TEMPLATES["plain"].replace("<|turn|>", "<|other|>"), TWO, None, r"<\|other\|> is no token of this tokenizer"),
        (TEMPLATES["plain"].replace("<|end|>", "<|bot|>"), TWO, None, r"ends in <\|bot\|>.*does not stop"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "",
)
def test_what_is_lost_or_doubtful_is_a_counted_warning_also_from_the_cache(template, messages, tools, warning, rows):
    assert rows(template, messages, tools=tools, warns=[warning]) == rows(
        template, messages, tools=tools, warns=[warning]
    )


def test_a_developers_message_becomes_a_system_message_where_only_that_is_shown(rows):
    messages = [{"role": "developer", "content": "D"}, *TWO[:2]]
    assert rows("plain", messages)[0].startswith("<|turn|>developer:D")
    assert rows(ONLY_TWO_ROLES.replace("'user'", "'system', 'user'"), messages)[0].startswith("<|turn|>system:D")


TWO_CALLS = [user("Q"), assistant("", tool_calls=[call("f", {}), call("g", {})])]


@pytest.mark.parametrize(
    ("template", "messages", "cause"),
    [
        ("plain", WITH_CALL, "leaves `tool_calls` out. Set `chat_template`"),
        (TEMPLATES["with_tools"].replace("m.tool_calls", "(m.tool_calls or [])[:1]"), TWO_CALLS, "some of message 2's"),
        (
            TEMPLATES["plain"].replace("m.content", "m.content if m.role == 'user'"),
            TWO,
            "leaves the answer in message 2",
        ),
        ("{{ raise_exception('No system\\nrole!') }}", TWO, "refuses it: No system role. Change"),
        ("{{ messages.__class__.__base__ }}", TWO, "refuses it: .*unsafe"),
        ("{{ messages[0].update(role='x') }}", TWO, "refuses it: .*unsafe"),
        ("{% for m in messages %}{{ loop._iterator.x }}{% endfor %}", TWO, "refuses it: .*unsafe"),
        ("{% for %}", TWO, "not valid Jinja"),
        (None, WITH_CALL, "tools need a chat template"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "",
)
def test_a_chat_that_would_teach_the_wrong_thing_is_refused_in_one_line(template, messages, cause, rows):
    with pytest.raises(ValueError, match=rf"\A[^\n]*{cause}[^\n]*\Z"):
        rows(template, messages)


def test_a_chat_whose_rows_would_be_too_long_is_refused_with_advice_that_works(rows, monkeypatch):
    monkeypatch.setattr(turns, "MAX_CHAT_CHARACTERS", 1500)
    with pytest.raises(ValueError, match=r'more than 1,500 characters.*scored_turns="last"'):
        rows("rewrites", TWO * 5)
    assert len(rows("rewrites", TWO * 5, scored_turns="last")) == 1


def test_a_template_is_given_as_text_a_file_a_name_or_another_tokenizer(folder, rows, tmp_path):
    template = TEMPLATES["next_role"]
    Path("own.jinja").write_text(template + "\r\n", "utf-8-sig")
    Path("wide.jinja").write_text(template, "utf-16")
    Path("tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    for given in (
        Path("own.jinja"),
        "wide.jinja",
        "tokenizer_config.json",
        save_tokenizer(tmp_path / "other", template),
    ):
        assert rows("", TWO, chat_template=given) == TWO_ANSWERS["next_role"]
    named = {"default": TEMPLATES["plain"], "tool_use": TEMPLATES["with_tools"], "other": template}
    options = {"tokenizer_name": save_tokenizer(tmp_path / "several", named, stops=STOPS)}
    assert rows("other", TWO, **options) == TWO_ANSWERS["next_role"]
    assert rows(None, TWO, **options) == TWO_ANSWERS["plain"]
    assert rows(None, WITH_CALL, tools=[TOOL], **options)[0].startswith(LISTED)
    with pytest.raises(FileNotFoundError, match=r"absent\.jinja does not exist"):
        rows("absent.jinja", TWO)
    with pytest.raises(ValueError, match="no template was found"):
        rows(folder, TWO)
    assert TextDataModule(chat_template="wide.jinja").hparams.chat_template == template


def test_a_template_that_writes_the_date_keeps_the_day_of_its_first_use(rows, tmp_path):
    dated, options = "{{ strftime_now('%Y-%m-%d %H') }}" + TEMPLATES["plain"], {"cache_dir": tmp_path / "cache"}
    days = [datetime.date.today()]
    (row,) = rows(dated, TWO, **options)
    assert row[:13] in [f"{day} 00" for day in (*days, datetime.date.today())]
    (remembered,) = Path(tmp_path, "cache").glob("*.date")
    remembered.write_text("2001-02-03")
    assert rows(dated, TWO, **options)[0].startswith("2001-02-03 00")
