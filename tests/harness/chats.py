"""Short chat templates of our own, each with a trait of real ones, and tiny tokenizers to go with them."""

import json
import re
import warnings
from itertools import groupby
from pathlib import Path

from lit_loss.data import TextDataModule

MARKERS = ["<|end|>", "<|start|>", "<|turn|>", "<|user|>", "<|bot|>", "<|tool|>", "<|done|>", "<|call|>", "<|eos|>"]

_ASKS = "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
_TOOLS = "{% if tools %}<|turn|>tools:{{ tools | tojson }}<|end|>{% endif %}"
_CALLS = "{% for c in m.tool_calls %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"
_REPLY = "{% set reply = m.content.split('</think>')[-1].lstrip('\\n') %}"
_THOUGHT = (
    "{% set thought = m.reasoning_content or ('</think>' in m.content and "
    "m.content.split('</think>')[0].split('<think>')[-1].strip('\\n')) or '' %}"
)


def _each(body, before="", after=_ASKS):
    return before + "{% for m in messages %}" + body + "{% endfor %}" + after


TEMPLATES = {
    # Every turn is written alike, with a stop token and a separator after it.
    "plain": _each("<|turn|>{{ m.role }}:{{ m.content }}<|end|>;"),
    "with_tools": _each("<|turn|>{{ m.role }}:{{ m.content }}" + _CALLS + "<|end|>;", _TOOLS),
    # Only the last answer keeps its reasoning block.
    "rewrites": _each(
        _REPLY + _THOUGHT + "<|turn|>{{ m.role }}:"
        "{% if m.role == 'assistant' and loop.last %}<think>{{ thought }}</think>{% endif %}{{ reply }}<|end|>;"
    ),
    # The last answer ends in another token than earlier ones, and a call in a third. Reasoning has a key of its own.
    "own_endings": _each(
        "<|turn|>{{ m.role }}:{% if m.thinking and loop.last %}({{ m.thinking }})<|bot|>{% endif %}{{ m.content }}"
        + _CALLS
        + "{{ '<|call|>' if m.tool_calls else '<|done|>' if loop.last and m.role == 'assistant' else '<|end|>' }}",
        _TOOLS,
    ),
    # The generation prompt opens a reasoning block, which the template never writes.
    "opens_block": _each(
        _REPLY + "<|turn|>{{ m.role }}:{{ reply }}<|end|>",
        after="{% if add_generation_prompt %}<|turn|>assistant:<think>\n{% endif %}",
    ),
    # The generation prompt holds an empty block, unless thinking is on.
    "closes_block": _each(
        _REPLY + _THOUGHT + "<|turn|>{{ m.role }}:"
        "{% if thought and loop.last %}<think>{{ thought }}</think>{% endif %}{{ reply }}<|end|>",
        after=_ASKS.replace("{% endif", "<think>{{ '' if enable_thinking else '</think>' }}{% endif"),
    ),
    # Nothing closes a turn but the next one's marker.
    "next_role": _each(
        "{{ {'user': '<|user|>', 'assistant': '<|bot|>', 'tool': '<|tool|>'}[m.role] }}{{ m.content }}" + _CALLS,
        _TOOLS,
        "{% if add_generation_prompt %}<|bot|>{% endif %}",
    ),
    "no_markers": _each(
        "{{ m.role }}:{{ m.content }}\n\n", after="{% if add_generation_prompt %}assistant:{% endif %}"
    ),
    # An end token follows the whole chat.
    "ends_chat": _each(
        "<|turn|>{{ m.role }}:{{ m.content }}<|end|>;", after=_ASKS.replace("{% endif", "{% else %}<|eos|>{% endif")
    ),
    # The system message moves to the last question, and vanishes once that is answered.
    "moves_system": _each(
        "{% if m.role == 'user' %}<|user|>{{ messages[0].content ~ '/' if loop.last }}{{ m.content }}<|bot|>"
        "{% elif m.role == 'assistant' %}{{ m.content }}<|end|>{% endif %}",
        after="",
    ),
    "needs_parts": _each("<|turn|>{{ m.role }}:{% for p in m.content %}{{ p.text }}{% endfor %}<|end|>"),
    "text_arguments": _each(
        "<|turn|>{{ m.role }}:{{ m.content }}"
        "{% for c in m.tool_calls %}[{{ c.function.name + ' ' + c.function.arguments }}]{% endfor %}<|end|>",
        _TOOLS,
    ),
}


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def save_tokenizer(folder, template=None, *, stops=("<|end|>",), pieces=False, merges=(), **settings):
    """Bytes as tokens or, with ``pieces``, characters in SentencePiece's way, which starts each text with a space."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = ["\u2581", "\n", *map(chr, range(33, 127))] if pieces else sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate([*alphabet, *map("".join, merges), "<unk>"])}
    backend = Tokenizer(models.BPE(vocabulary, list(merges), unk_token="<unk>"))
    if pieces:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(MARKERS)
    settings = {"eos_token": stops[0], "bos_token": "<|start|>", "unk_token": "<unk>"} | settings
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **settings)
    tokenizer.save_pretrained(folder)
    stop_ids = tokenizer.convert_tokens_to_ids(list(stops))
    Path(folder, "generation_config.json").write_text(json.dumps({"eos_token_id": stop_ids}))
    return str(folder)


def marked_rows(records=None, *, path=None, warns=(), **options):
    """Each row's text, with its scored parts in «». Exactly the warnings that match ``warns`` must come."""
    options = {"val_dataset": records, "val_path": path, "max_length": 2000, "batch_size": 1} | options
    data = TextDataModule(dataset=["a"], test_fraction=0, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        data.setup("validate")
    found = [str(warning.message) for warning in caught if warning.category is UserWarning]
    assert len(found) == len(warns), found
    assert all(any(re.search(pattern, text) for text in found) for pattern in warns), found
    return [marked(batch, data.tokenizer) for batch in data.val_dataloader()]


def marked(batch, tokenizer):
    ids, text, end = batch["input_ids"][0].tolist(), "", 0
    for is_scored, run in groupby((batch["labels"][0] != -100).tolist()):
        start, end = end, end + len(list(run))
        part = tokenizer.spell(ids[:end])[len(tokenizer.spell(ids[:start])) :]
        text += f"«{part}»" if is_scored else part
    return text
