"""Continuing prompts up to an end token or a stop string."""

import hashlib
import warnings
from collections.abc import Collection, Iterable
from itertools import takewhile
from typing import Any, NamedTuple

import torch

from lit_loss.evaluation.batching import Batcher, padded
from lit_loss.evaluation.decoding import Decoding, Module
from lit_loss.evaluation.prompting import Ids, Prompting


class Prompt(NamedTuple):
    ids: Ids
    sample_id: int  # which decides its random numbers

    @classmethod
    def named(cls, ids: Ids, *names: Any) -> "Prompt":
        """One whose random numbers depend on its tokens and these names alone."""
        digest = hashlib.blake2b(repr((ids, names)).encode(), digest_size=7).digest()
        return cls(ids, int.from_bytes(digest))


class Answer(NamedTuple):
    ids: Ids  # before the first end token
    text: str  # before the first stop string too
    has_ended: bool  # at either of them, rather than at the length


class Writer:
    """A module, and how its answers are drawn and ended."""

    def __init__(
        self, module: Module, prompting: Prompting, decoding: Decoding, end_ids: Collection[int], seed: int
    ) -> None:
        self._module, self._prompting, self._decoding, self._seed = module, prompting, decoding, seed
        tokenizer, mask_id = prompting.tokenizer, getattr(module, "mask_token_id", None)
        # Decoding drops special tokens, so a stop string that is one would never be found in the text.
        ends = {*end_ids, *(tokenizer.markers[stop] for stop in decoding.until if stop in tokenizer.special_markers)}
        self._end_ids = sorted(i for i in ends if i != mask_id and i < (module.vocab_size or i + 1))
        stops = [stop for stop in decoding.until if stop not in tokenizer.special_markers]
        self._until = [spelling for stop in stops for spelling in self._spellings(stop)]

    def answers(self, prompts: Iterable[Prompt], batcher: Batcher) -> dict[Prompt, Answer]:
        decoding = self._decoding
        answers: dict[Prompt, Answer] = {}
        for batch in batcher(prompts, "Generating", lambda prompt: len(prompt.ids) + decoding.max_new_tokens):
            ids, mask = padded([prompt.ids for prompt in batch])
            rows = self._module.generate(
                ids,
                attention_mask=mask,
                max_new_tokens=decoding.max_new_tokens,
                end_token_id=self._end_ids,
                stop=self._has_stop if self._until else None,
                seed=self._seed,
                sample_id=torch.tensor([prompt.sample_id for prompt in batch], device="cpu"),
                **decoding.arguments,
            )
            answers |= dict(zip(batch, map(self._answer, rows[:, ids.shape[1] :].tolist()), strict=True))
        return answers

    def _spellings(self, stop: str) -> list[str]:
        """An uncased tokenizer writes "Question:" as "question :", and has no token for a new line."""
        if not self._prompting.plain(stop, parse_markers=False):
            warnings.warn(f"The stop string {stop!r} has no effect, since the tokenizer cannot write it.", stacklevel=1)
            return []
        written = self._prompting.as_written(stop)
        return [stop] if written.strip() in ("", stop.strip()) else [stop, written]

    def _answer(self, new: list[int]) -> Answer:
        ids = tuple(takewhile(lambda token: token not in self._end_ids, new))
        text = self._prompting.decode(ids)
        stop = min((text.index(until) for until in self._until if until in text), default=None)
        return Answer(ids, text[:stop], len(ids) < len(new) or stop is not None)

    def _has_stop(self, row: int, new: list[int]) -> bool:
        text = self._prompting.decode(new)
        return any(until in text for until in self._until)
