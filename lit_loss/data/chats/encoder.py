"""Turning a chat's turns into tokens."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, datetime, time
from itertools import accumulate
from typing import Any, Literal

from lit_loss.data.chats.endings import Endings
from lit_loss.data.chats.omissions import Omissions
from lit_loss.data.chats.template import Template, stand_in
from lit_loss.data.chats.turns import Turn, check_size, turns_of
from lit_loss.data.notes import Findings
from lit_loss.data.plans import Document, Plan, Span
from lit_loss.data.records import Chat, Message
from lit_loss.data.tokenizer import Tokenizer, any_of

ScoredTurns = Literal["all", "last"]


class ChatEncoder:
    """Writes chats by a template, or else each turn as its role, a colon, a new line, its text and the end token.

    Args:
        tokenizer: Gives the markers, and the template by default.
        template: Jinja text, or several by name as a tokenizer may have them.
        options: Variables for the template.
        scored_turns: Whether all answers are scored, or the last alone.
        row_per_answer: Whether each scored answer ends a row of its own.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str | Mapping[str, str] | None = None,
        options: Mapping[str, Any] | None = None,
        *,
        scored_turns: ScoredTurns = "all",
        row_per_answer: bool = False,
    ) -> None:
        template = template or tokenizer.chat_template or {}
        self._sources = {"default": template} if isinstance(template, str) else dict(template)
        self._tokenizer, self._options, self._scored_turns = tokenizer, dict(options or {}), scored_turns
        self.row_per_answer = row_per_answer
        # None unless the template writes the date. It may be set to another day until the first chat is written.
        self.today = date.today() if any("strftime_now" in source for source in self._sources.values()) else None
        self._writers: dict[str, _Writer] = {}

    @property
    def fingerprint(self) -> str:
        rows = ("a row per answer",) * self.row_per_answer
        return repr((self._sources, sorted(self._options.items()), self._scored_turns, self.today, *rows))

    def plan(self, chat: Chat, findings: Findings) -> Plan:
        messages = self._with_scored_turns(chat.messages, findings)
        chat = replace(chat, messages=messages)
        if not (writer := self._checked_writer(chat, findings)):
            return Plan([], False, lambda _: Document.of(self._sequences_without_template(messages)))
        if messages[0].weight:
            findings.add("the assistant speaks first, and that message is only context, since no prompt leads to it")
            messages[0] = replace(messages[0], weight=0.0)
        return writer.plan(chat, findings, row_per_answer=self.row_per_answer)

    def plan_prompt(self, chat: Chat, findings: Findings) -> Plan:
        """The whole chat as context for an answer. A last message of the assistant's is that answer's start."""
        is_begun = chat.messages[-1].role == "assistant"
        if writer := self._checked_writer(chat, findings):
            return writer.plan_prompt(chat, findings, is_begun=is_begun)
        spans = self._spans_without_template(chat.messages + [Message("assistant", "")] * (not is_begun))
        ids = [token for part, _ in spans for token in part][:-1]  # without the answer's end token
        return Plan([], False, lambda _: Document.of([[(ids, 0.0)]]))

    def scores(self, chat: Chat, index: int) -> bool:
        """Whether the message at ``index`` is scored."""
        return bool(self._with_scored_turns(chat.messages, Findings())[index].weight)

    def encode_question(self, text: str) -> list[int]:
        """A user's turn, and the start of the assistant's."""
        question = Message("user", text)
        if self._sources:
            template = self._writer(has_tools=False).template
            prompt = template.render(template.written([question]), [], {}, asks=True)
            return self._tokenizer.encode(prompt, parse_markers=True)
        spans = self._spans_without_template([question, Message("assistant", "", weight=1.0)])
        return [token for ids, weight in spans if not weight for token in ids]

    def answer_end_ids(self) -> list[int]:
        """The tokens in which the template ends the answers that are trained on."""
        writers = [self._writer(has_tools=has_tools) for has_tools in (False, True)] if self._sources else []
        return [token for writer in writers for token in writer.endings.answer_end_ids()]

    def _with_scored_turns(self, messages: list[Message], findings: Findings) -> list[Message]:
        if messages[-1].role != "assistant":
            findings.add("the chat goes on after its last answer, and nothing is learnt from that part")
        last = max(index for index, message in enumerate(messages) if message.role == "assistant")
        is_all = self._scored_turns == "all"
        return [m if is_all or index == last else replace(m, weight=0.0) for index, m in enumerate(messages)]

    def _writer(self, *, has_tools: bool) -> "_Writer":
        name = "tool_use" if has_tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise ValueError(
                f"the tokenizer has no default chat template. Set `chat_template` to one of {[*self._sources]}"
            )
        if name not in self._writers:
            midnight = datetime.combine(self.today or date.min, time())
            template = Template(self._sources[name], self._tokenizer.named_markers | self._options, midnight)
            self._writers[name] = _Writer(template, self._tokenizer)
        return self._writers[name]

    def _checked_writer(self, chat: Chat, findings: Findings) -> "_Writer | None":
        """None if there is no template."""
        writer = self._writer(has_tools=bool(chat.tools)) if self._sources else None
        for name in (*self._options, *chat.options):
            if not writer or name not in writer.template.variables_read:
                findings.add(f"`chat_template_kwargs` sets `{name}`, which the chat template does not read")
        if writer:
            return writer
        if chat.tools or any(message.calls for message in chat.messages):
            raise ValueError("tools need a chat template, and the tokenizer has none. Set `chat_template`")
        if any(message.reasoning for message in chat.messages):
            findings.add("an answer's reasoning is left out, since there is no chat template. Set `chat_template`")
        findings.unread_keys.update(key for message in chat.messages for key in message.extras)
        return None

    def _sequences_without_template(self, messages: list[Message]) -> list[list[Span]]:
        spans = self._spans_without_template(messages)
        answers = [place for place, (_, weight) in enumerate(spans) if weight]
        if not (self.row_per_answer and answers):
            return [spans]
        sizes = accumulate(len(message.content) for message in messages)
        check_size(sum(size for size, m in zip(sizes, messages, strict=True) if m.weight), row_per_answer=True)
        return [[*((ids, 0.0) for ids, _ in spans[:place]), spans[place]] for place in answers]

    def _spans_without_template(self, messages: list[Message]) -> list[Span]:
        tokenizer = self._tokenizer
        spans: list[Span] = [(list(tokenizer.first_ids), 0.0)]
        for message in messages:
            texts = f"{message.role}:\n", message.content
            header, content = (
                tokenizer.encode_pair(*texts) if tokenizer.starts_a_word else tokenizer.encode_many([*texts])
            )
            spans += [(header, 0.0), ([*content, tokenizer.end_id], message.weight)]
        return spans


def end_ids_of(tokenizer: Tokenizer, chats: Callable[[], ChatEncoder]) -> list[int]:
    """The tokens that end a document or an answer, the document's first."""
    end_ids = [tokenizer.end_id, *tokenizer.model_stop_ids]
    with suppress(ValueError):  # the data reports a broken template if it has a chat, and otherwise needs none
        end_ids += chats().answer_end_ids()
    return list(dict.fromkeys(end_ids))


class _Writer:
    """Gives each prompt the ids that it has alone, as at inference, and yet tokenizes shared context only once."""

    def __init__(self, template: Template, tokenizer: Tokenizer) -> None:
        self.template, self._tokenizer = template, tokenizer
        self.endings = Endings(template, tokenizer)
        self._omissions = Omissions(template, self.endings)
        # Reasoning and calls that are written into the content are meant as markers.
        self._unmeant = any_of([m for m in tokenizer.special_markers if not re.search("think|tool", m)])

    def plan(self, chat: Chat, findings: Findings, *, row_per_answer: bool) -> Plan:
        self._note_markers(chat, findings)
        turns = turns_of(chat, self.template, self.endings, findings, row_per_answer=row_per_answer)
        if not turns:  # it stays a document, to be counted among those with nothing to score
            template = self.template
            text = template.render(template.written(chat.messages), template.written_tools(chat.tools), chat.options)
            return Plan([text], True, lambda ids: Document.of([[(ids[text], 0.0)]]))
        self._omissions.check(chat, turns, findings)
        pieces, stop = [], ""
        for turn in turns:
            context = stop + turn.context if turn.continues else turn.context
            header, stop = self.endings.from_last_marker(context), self.endings.from_last_marker(turn.answer)
            pieces.append(_Pieces(turn, self.endings.pieces(context), header, header + turn.answer, stop + turn.rest))
        texts = [text for p in pieces for text in (*p.context, p.header, p.headed_answer)] + [pieces[-1].rest]
        return Plan(texts, True, lambda ids: Document.of(self._sequences(pieces, ids)))

    def plan_prompt(self, chat: Chat, findings: Findings, *, is_begun: bool) -> Plan:
        self._note_markers(chat, findings)
        template, (*earlier, last), end = self.template, chat.messages, stand_in("end")
        messages = [*earlier, replace(last, content=last.content + end)] if is_begun else chat.messages
        tools = template.written_tools(chat.tools)
        text = template.render(template.written(messages), tools, chat.options, asks=not is_begun)
        if is_begun:
            text, found, _ = text.rpartition(end)
            if not found:
                raise ValueError("the prompt ends in a message of the assistant's, which the chat template leaves out")
        return Plan([text], True, lambda ids: Document.of([[(ids[text], 0.0)]]))

    def _note_markers(self, chat: Chat, findings: Findings) -> None:
        for found in filter(None, (self._unmeant.search(message.content) for message in chat.messages)):
            findings.add(f"a message spells out {found[0]}, which is read as that special token, as in transformers")

    def _sequences(self, turns: list["_Pieces"], ids: Mapping[str, list[int]]) -> list[list[Span]]:
        sequences: list[list[Span]] = []
        prompt, can_continue = "", False
        for pieces in turns:
            turn = pieces.turn
            prompt = prompt + turn.context if turn.continues else turn.context
            context = list(ids[pieces.context[0]])
            for piece in pieces.context[1:]:
                context += ids[piece][1:]
            if turn.continues and can_continue:
                sequences[-1].append((context[1:], 0.0))
            else:
                context = self._tokenizer.encode(prompt, parse_markers=True) if turn.continues else context
                sequences.append([(context, 0.0)])
            header, headed = ids[pieces.header], ids[pieces.headed_answer]
            answer = headed[len(header) :]
            # Where the answer's start merges with the header, later prompts hold other ids for the same text.
            can_continue = headed[: len(header)] == header
            if not can_continue:
                kept, answer = self._tokenizer.encode_pair(pieces.header, turn.answer, parse_markers=True)
                context, _ = sequences[-1][-1]
                sequences[-1][-1] = context[: max(len(context) - len(header) + len(kept), 0)], 0.0
            sequences[-1].append((answer, turn.weight))
            prompt += turn.answer
        sequences[-1].append((ids[turns[-1].rest][1:], 0.0))
        return sequences


@dataclass
class _Pieces:
    """A turn's texts for the tokenizer. One that carries on from another starts with that one's last marker."""

    turn: Turn
    context: list[str]  # in pieces, since the rows of one chat repeat most of them
    header: str  # the end of the context
    headed_answer: str
    rest: str
