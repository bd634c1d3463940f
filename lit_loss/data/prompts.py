"""A prompt as tokens: the prompt, then any reference answer, with the record's columns beside them."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from lit_loss.data.collate import collate_padded
from lit_loss.data.documents import Body, Encoder
from lit_loss.data.notes import Findings
from lit_loss.data.pairs import LeftOut
from lit_loss.data.plans import Document, Plan
from lit_loss.data.records import Chat, Text
from lit_loss.data.records.prompts import AnswerText, PromptReader
from lit_loss.mixins.grpo import DiffusionGRPOMixin
from lit_loss.mixins.grpo.columns import COLUMNS_KEY
from lit_loss.mixins.token_batch import TokenBatchMixin
from lit_loss.network.view import overrides


class PromptEncoder(Encoder):
    """In each sequence that it makes, only the reference answer counts as scored, and a prompt comes before that."""

    reader_class = PromptReader
    reader: PromptReader

    def __init__(self, *args: Any, prompts: bool | None, **options: Any) -> None:
        super().__init__(*args, **options)
        self._option = self.reader.prompts = prompts

    @property
    def fingerprint(self) -> str:
        return f"prompts={self._option} {super().fingerprint}"

    def _plan(self, body: Body, findings: Findings) -> Plan:
        if isinstance(body, Text) and not isinstance(body, AnswerText):
            text = self._checked(body.text, findings)
            return Plan([text], self.parse_markers, lambda ids: self._prompt_alone(ids[text]))
        if isinstance(body, Chat) and not body.messages[-1].weight:
            return self.chats.plan_prompt(body, findings)
        plan = super()._plan(body, findings)
        return Plan(plan.texts, plan.parse_markers, lambda ids: self._with_one_answer(plan.finish(ids)))

    def _prompt_alone(self, ids: list[int]) -> Document:
        return Document.of([[([*self._start_for(ids), *ids], 0.0)]] if ids else [])

    def _with_one_answer(self, document: Document) -> Document:
        """Of several scored stretches in a sequence, the last is the answer, and the others are part of its prompt.

        One that should have an answer and has none gets no prompt, so it gives no row. It stays a document, so that
        the same others are held out as in supervised training.
        """
        sequences = []
        for ids in document.sequences:
            starts = [place for place, token in enumerate(ids) if token >= 0 and (not place or ids[place - 1] < 0)]
            if starts == [0] and self.reader.prompts:
                raise LeftOut("there is an answer but no prompt, so the record is left out")
            start = max([1, *starts])  # as in any row, the first token is only context
            if self.reader.prompts or max(ids[start:], default=-1) >= 0:
                sequences.append([min(token, ~token) for token in ids[:start]] + ids[start:])
            else:
                sequences.append([max(token, ~token) for token in ids])
        return Document(sequences)


def collate_prompts(names: Collection[str], rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A padded batch, with each row's columns. Those of ``names`` that a record lacks are None."""
    batch: dict[str, Any] = collate_padded([{key: row[key] for key in ("input_ids", "labels")} for row in rows])
    if not rows:  # the collator's placeholder, which must not be taken for a prompt
        batch["attention_mask"] = torch.zeros_like(batch["attention_mask"])
    columns = [json.loads(row[COLUMNS_KEY]) for row in rows] or [{}]
    return batch | {COLUMNS_KEY: [dict.fromkeys(names) | own for own in columns]}


def reads_prompts(option: bool | None, module: Any) -> bool:
    """Whether rows are prompts, as they always are for a GRPO module. ``option`` is the DataModule's."""
    is_grpo = isinstance(module, DiffusionGRPOMixin)
    if option and isinstance(module, TokenBatchMixin) and not (is_grpo or overrides(module, "prepare_window")):
        raise ValueError(
            f"prompts=True gives rows that may have no answer, but {type(module).__name__} learns from answers. "
            "Leave it out, or train a module with DiffusionGRPOMixin."
        )
    return is_grpo or bool(option)
