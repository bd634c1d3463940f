"""The loader of a stream: what a Trainer sees of it, and what a checkpoint keeps."""

import math
import warnings
import zlib
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch.distributed as dist
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

from lit_loss.data.pairs import collate_pairs
from lit_loss.data.prompts import collate_prompts
from lit_loss.data.rows import Overlong
from lit_loss.data.streaming.blocks import Start
from lit_loss.data.streaming.dealer import deal_for
from lit_loss.data.streaming.epoch import OTHER_DATA, Epoch, Finding
from lit_loss.data.streaming.mix import Mix, Offset, StreamSource
from lit_loss.data.streaming.position import Deal, Position
from lit_loss.data.streaming.rows import Row, RowMaker, as_prompt, collate
from lit_loss.data.streaming.survey import Survey, survey_of
from lit_loss.data.streaming.worker import in_worker

_KEY = "stream"  # tells our state from that of another loader


class StreamLoader:
    """One rank's microbatches, tokenized as they are needed. It has no length, and uses no collective.

    Args:
        sources: Either all have a weight, or none has.
        held_out: The identities of the records that are never trained on.
        max_length: The most tokens in a row.
        overlong: Whether a longer sequence is split into several rows, or truncated.
        packing: Join a microbatch's rows into one, with no padding.
        room: If given, a microbatch is one pack of at most this many tokens.
        per_microbatch: Without ``room``, the most rows in a microbatch.
        per_update: The packs or rows of an update, over all ranks.
        seed: Decides each epoch's order.
        num_workers: From 1 on, one process works ahead. More would each have to read the whole stream.
        column_names: If the records are prompts, the columns that every batch has.
    """

    _trainer_ranks: tuple[int, int] | None = None  # set by the Trainer's window for the length of a run
    _shared_order: int | None = None  # which the window compares between the ranks

    def __init__(
        self,
        sources: list[StreamSource],
        *,
        held_out: Container[bytes],
        max_length: int,
        overlong: Overlong,
        packing: bool,
        room: int | None,
        per_microbatch: int,
        per_update: int,
        seed: int,
        num_workers: int,
        column_names: Sequence[str] | None = None,
    ) -> None:
        weights = [source.weight for source in sources]
        if set(weights) != {None} and not (weights and all(w is not None and 0 < w < math.inf for w in weights)):
            raise ValueError(f"Give every source of a stream a weight above 0, or none, but the weights are {weights}.")
        self._sources, self._held_out, self._seed = sources, held_out, seed
        self._maker = RowMaker(sources, max_length, overlong)
        self._cutting = f"{max_length} {overlong}"
        self._packing, self._room, self._column_names = packing, room, column_names
        self._per_microbatch = per_microbatch if room is None else 1
        self._has_pairs = any(source.encoder.reader.gives_pairs for source in sources)
        longest, is_one_item = max_length * (1 + self._has_pairs), overlong == "truncate" or self._has_pairs
        is_one_item |= column_names is not None
        self._deal = deal_for(per_update, longest, has_packs=room is not None, truncates=is_one_item)
        self.num_workers = min(num_workers, 1)
        self.epoch = 0
        self._state: dict[str, Any] = {}
        self._loaded: Position | None = None
        self._warned: set[str] = set()
        if num_workers > 1:
            rank_zero_warn(f"A stream uses one worker process on each rank, so num_workers={num_workers} acts as 1.")

    @property
    def sampler(self) -> "StreamLoader":
        """Lightning calls ``set_epoch`` on a loader's ``sampler``, never on the loader."""
        return self

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """A generator, since Lightning tries ``iter`` on a loader before the Trainer has told it its ranks."""
        if self._trainer_ranks is None and self._ranks()[1] > 1:
            rank_zero_warn(
                "A stream gives the ranks different numbers of batches, so they can hang at the end of an epoch. "
                "Use one of lit_loss's strategies, such as exact_ddp, or end the run before that with max_steps."
            )
        yield from map(self.collate, self.microbatches())

    def microbatches(self) -> Iterator[list[Row]]:
        """The rows of each, for :meth:`collate`."""
        position = self._starting_position().dealt_as(self._deal)
        shared = f"{position.seed % 2**32} {self._cutting} {self._room}"
        self._shared_order = zlib.crc32(shared.encode(), self._survey.contents)
        mix = Mix(self._sources, self._held_out, position.seed, self.epoch)
        epoch = Epoch(mix, self._maker, position, self._room, self._per_microbatch, *self._ranks())
        for item in in_worker(epoch) if self.num_workers else epoch:
            if isinstance(item, Finding):
                self._warn(item)
            else:
                self._state = {_KEY: item.state, "ranks": [epoch.rank, epoch.ranks]}
                yield item.rows

    def collate(self, rows: list[Row]) -> dict[str, Any]:
        if self._column_names is not None:
            return collate_prompts(self._column_names, [as_prompt(row) for row in rows])
        of_rows = partial(collate, packing=self._packing, has_groups=self._survey.has_groups)
        return collate_pairs(of_rows, [row.as_pair() for row in rows]) if self._has_pairs else of_rows(rows)

    def state_dict(self) -> dict[str, Any]:
        """This rank's position after its last microbatch. It is empty before the first."""
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up a state of this same rank, or of a run on one device."""
        if _KEY in state and state["ranks"] != [0, 1] and not self._is_own(state):
            rank, ranks = state["ranks"]
            raise ValueError(
                f"The stream's state is that of rank {rank} of {ranks} alone, and says nothing of the other ranks' "
                "rows. Resume with one of lit_loss's strategies, which save every rank's."
            )
        self._load_states([state])
        self._state = state if _KEY in state else {}

    def _load_states(self, states: Sequence[dict[str, Any]]) -> None:
        """Take up the states of all the ranks of a run, whatever its layout was."""
        if positions := [state[_KEY] for state in states if _KEY in state]:
            self._loaded = Position.of_states(positions)
            self.epoch = max(self.epoch, self._loaded.epoch)
            self._state = {_KEY: self._loaded.state(), "ranks": [0, 1]}  # since it covers every lane
        elif any(states):
            rank_zero_warn(
                "The checkpoint was not trained on a stream. If it is from inside an epoch, that starts over."
            )

    def _starting_position(self) -> Position:
        loaded, self._loaded = self._loaded, None
        data, start = f"{self._survey.digest} {self._cutting}", Start(0, (Offset(),) * len(self._sources))
        fresh = Position(self.epoch, self._seed, data, start, self._deal.from_block(start.block))
        if loaded is None:
            return fresh
        if loaded.data != data:
            self._warn(OTHER_DATA)
        if loaded.seed != self._seed:
            rank_zero_warn(
                f"The checkpoint's stream has seed {loaded.seed}, but this run has seed {self._seed}. An epoch that "
                "has begun keeps its order, so that no row is repeated or missed. Later epochs follow the new seed."
            )
        if loaded.epoch != self.epoch:
            return fresh
        if len(loaded.start.offsets) != len(self._sources):
            rank_zero_warn(f"The number of sources has changed, so epoch {self.epoch} starts over.")
            return replace(fresh, batches=loaded.batches)
        return replace(loaded, data=data)

    def _is_own(self, state: dict[str, Any]) -> bool:
        return state["ranks"] == list(self._ranks()) and Deal.parse(state[_KEY]["deal"]).is_like(self._deal)

    @cached_property
    def _survey(self) -> Survey:
        return survey_of(Mix(self._sources, self._held_out, self._seed, 0), self._maker)

    def _ranks(self) -> tuple[int, int]:
        is_distributed = dist.is_available() and dist.is_initialized()
        return self._trainer_ranks or ((dist.get_rank(), dist.get_world_size()) if is_distributed else (0, 1))

    def _warn(self, finding: Finding) -> None:
        """On any rank, since no other may ever meet such a record."""
        if finding.kind not in self._warned:
            self._warned.add(finding.kind)
            warnings.warn(finding.warning, stacklevel=1)
