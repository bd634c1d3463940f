"""Where an answer ends: in the token on which the model stops, wherever the template puts that."""

import re
from functools import cached_property

from lit_loss.data.chats.template import ANSWER, QUESTION, RESULT, Template
from lit_loss.data.notes import Findings
from lit_loss.data.records.messages import Call, Message
from lit_loss.data.tokenizer import Tokenizer, any_of

_LOOKS_LIKE_MARKER = re.compile(r"<[|\uff5c][^\s<>|\uff5c'\"]+[|\uff5c]>|<(?:start|end)_of_turn>")
_QUESTION, _ANSWER = Message("user", QUESTION), Message("assistant", ANSWER)
_CALL = Message("assistant", "", calls=[Call("f", {"x": ANSWER})])


class Endings:
    """The markers of a template in a vocabulary, and which of them ends an answer."""

    def __init__(self, template: Template, tokenizer: Tokenizer) -> None:
        self._template, self._tokenizer = template, tokenizer
        sample = template.try_out(_QUESTION, _ANSWER, _QUESTION, _ANSWER)
        used = sample + template.source + template.try_out(_QUESTION, _CALL, Message("tool", RESULT))
        stop_ids = tokenizer.stop_ids
        self.markers = {
            marker: token
            for marker, token in tokenizer.markers.items()
            if (marker in used or token in stop_ids) and tokenizer.encode(marker, parse_markers=True) == [token]
        }
        self._stops = {marker for marker, token in self.markers.items() if token in stop_ids}
        self._pattern, self._stop_pattern = any_of(list(self.markers)), any_of(list(self._stops))
        self._end_marker = tokenizer.spell([tokenizer.end_id])
        self._closing = sample.rpartition(ANSWER)[2]  # what the template writes after the last answer's text
        self._missing = [marker for marker in _LOOKS_LIKE_MARKER.findall(sample) if marker not in tokenizer.markers]

    def cut(self, written: str, *, awaits_tool: bool, findings: Findings) -> tuple[str, str]:
        """What the template writes for an answer, as the text up to and with its stop token, and the rest."""
        if self._missing:
            findings.add(f"the chat template's {self._missing[0]} is no token of this tokenizer, so it is plain text")
        # A plain answer's closing is known. Another kind of answer may have its own, which is at its end.
        is_usual = written.endswith(self._closing) and self._pattern.search(self._closing)
        usual = self._pattern.finditer(written, len(written) - len(self._closing))
        closers = list(usual) if is_usual else self._last_markers(written)
        stops = [found for found in closers if found[0] in self._stops]
        if closers and (self._pattern.search(self._closing) or (stops and not written[closers[-1].end() :].strip())):
            stop = stops[0] if stops else closers[-1]
            answer, marker, rest = written[: stop.end()], stop[0], written[stop.end() :]
        else:
            gap, marker = self._next_openers[awaits_tool]
            if not marker:  # the space between two turns is no part of an answer
                written, marker = written.removesuffix(self._closing[len(self._closing.rstrip()) :]), self._end_marker
            answer, rest = written + gap + marker, ""
        if early := self._stop_pattern.search(answer.removesuffix(marker)):
            findings.add(
                f"an answer goes on after {early[0]}, on which the model stops, so the rest is never generated"
            )
        if self._tokenizer.model_stop_ids and marker not in self._stops:
            findings.add(
                f"an answer ends in {marker}, on which the model's generation_config.json does not stop. "
                "Add it to `eos_token_id` when you generate"
            )
        return answer, rest

    def answer_end_ids(self) -> list[int]:
        """The tokens in which a plain answer and a tool call end."""
        ids = []
        for answer in (_ANSWER, _CALL):
            _, is_shown, closing = self._template.try_out(_QUESTION, answer).rpartition(ANSWER)
            text, _ = self.cut(closing, awaits_tool=answer is _CALL, findings=Findings())
            if is_shown and (marker := self.from_last_marker(text)) in self.markers:
                ids.append(self.markers[marker])
        return ids

    def from_last_marker(self, text: str) -> str:
        """A marker is never merged with its neighbours, so this much of a text decides the tokens that follow."""
        return text[max([0, *map(text.rfind, self.markers)]) :]

    def pieces(self, text: str) -> list[str]:
        """Parts that can be tokenized apart. Each later one starts with the stop token that ends the one before."""
        stops = list(self._stop_pattern.finditer(text))
        starts, ends = [0, *(found.start() for found in stops)], [*(found.end() for found in stops), len(text)]
        return [text[start:end] for start, end in zip(starts, ends, strict=True)]

    def _last_markers(self, text: str) -> list[re.Match[str]]:
        """The last marker, with those that come right before it."""
        run: list[re.Match[str]] = []
        for found in self._pattern.finditer(text):
            run = [*run[-8:], found] if run and not text[run[-1].end() : found.start()].strip() else [found]
        return run

    @cached_property
    def _next_openers(self) -> list[tuple[str, str]]:
        """Where nothing closes a turn, the marker that opens the user's or the tool's, and the space before it."""
        user = self._opener(_ANSWER, _QUESTION)
        tool = self._opener(_CALL, Message("tool", RESULT))
        return [user, tool if tool[1] else user]

    def _opener(self, answer: Message, following: Message) -> tuple[str, str]:
        alone, followed = (
            self._template.try_out(_QUESTION, answer, *rest).partition(ANSWER)[2] for rest in ([], [following])
        )
        added = followed[len(alone) :] if followed.startswith(alone) else ""
        found = self._pattern.search(added)
        return (added[: found.start()], found[0]) if found and not added[: found.start()].strip() else ("", "")
