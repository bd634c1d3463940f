"""Our collectives. Each carries every rank's result or its error, so that all raise together.

All of them start with a round of one fixed size, so ranks that are out of step still meet, and find that out. Numbers
travel in that round, by reductions, at a cost that does not grow with the ranks. Only if a rank has news, such as an
error or a name that has no slot yet, do all go on to send their results as objects.
"""

import builtins
import io
import pickle
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from lit_loss.window.batches import tensors_in
from lit_loss.window.numbers import LOWEST, Maxima, Message, Slots, key_words, reduced_message
from lit_loss.window.replicas import spread_weights, weight_of
from lit_loss.window.wire import Round, all_gather, collective_device, exchange, has_few_processes

T = TypeVar("T")

# The first round's room. What does not fit takes a second.
_SUM_WORDS, _MAX_WORDS, _DATA_BYTES = 512, 256, 1024
_LENGTH_BYTES = 8
_NO_WORDS = np.zeros(0, np.int64)
_RAISED_EVERYWHERE = "_raised_on_every_rank"


class _Outcome(NamedTuple):
    """What became of a call on one process."""

    value: Any
    error: Exception | None
    digest: int  # of the batches that its replicas must have too


class Processes(Protocol):
    """Where this process stands among the others. A strategy is one."""

    @property
    def world_size(self) -> int: ...
    @property
    def global_rank(self) -> int: ...
    @property
    def root_device(self) -> torch.device: ...


def replicas_of(processes: object) -> int:
    """The number of neighbouring processes that get the same rows."""
    return getattr(processes, "tensor_parallel_size", 1) * getattr(processes, "sequence_parallel_size", 1)


class Ranks:
    """The data-parallel ranks.

    Under tensor or sequence parallelism each is several neighbouring processes, its replicas. They hold the same rows
    and reach the same results, so only the first replica's values are used.
    """

    def __init__(self, processes: Processes) -> None:
        self._processes = processes  # read when needed, since a launcher starts the others after this is built
        self._slots: dict[str, Slots] = defaultdict(Slots)  # by purpose

    @property
    def size(self) -> int:
        return self._processes.world_size // self.replicas

    @property
    def rank(self) -> int:
        return self._processes.global_rank // self.replicas

    @property
    def replicas(self) -> int:
        return replicas_of(self._processes)

    @property
    def device(self) -> torch.device:
        return self._processes.root_device

    @property
    def is_alone(self) -> bool:
        """Whether there is no other process to wait for."""
        return self._processes.world_size == 1

    def warn(self, message: str) -> None:
        """Warn on the first rank only, about something that every rank has found."""
        if self._processes.global_rank == 0:
            warnings.warn(message, stacklevel=1)

    def replica_weight(self, *, tensor_parallel_only: bool = False) -> int:
        """This process's weight in a sum that compares replicas, as ``replicas.py`` explains."""
        size = getattr(self._processes, "tensor_parallel_size", 1) if tensor_parallel_only else self.replicas
        return weight_of(self._processes.global_rank, size)

    def spread_replica_weights(self) -> dict[int, int]:
        return spread_weights(self._processes.global_rank, self.replicas)

    @property
    def is_first_replica(self) -> bool:
        return self._processes.global_rank % self.replicas == 0

    def reduce(
        self,
        purpose: str,
        produce: Callable[[], Message],
        *,
        replicated: Callable[[], Any] = tuple,
        of_all_replicas: tuple[str, ...] = (),
    ) -> Message:
        """Call ``produce`` and return the ranks' messages, reduced to one. If it raises on any rank, this does on all.

        Ranks need not know each other's names, and counts never round. ``replicated`` is called afterwards, for
        batches that the replicas must have in common. Only the parts ``of_all_replicas`` are taken from every process.
        """
        if self.is_alone:
            return produce()
        slots, outcome = self._slots[purpose], self._attempt(produce, replicated)
        own = outcome.value or {}
        sent = own if self.is_first_replica else {name: own[name] for name in of_all_replicas if name in own}
        # Where every message has had new names lately, a round that only finds that out again would be wasted.
        if slots.news_in_a_row < 2:
            found = self._send(f"{purpose} in slots", outcome, slots.encode(sent), key_words(sent).tobytes())
            if found is not None:
                filled = slots.decode(found.sums.tolist(), found.maxima.tolist())
                return reduced_message(own, filled, *_joined_words(found.data[:: self.replicas], self.rank))
            messages = self._exchange_objects(purpose, outcome._replace(value=sent))
        else:
            messages = self._objects(purpose, outcome._replace(value=sent))
        keys = [key_words(message) for message in messages[:: self.replicas]]
        return reduced_message(own, slots.learn(messages), np.concatenate(keys), sum(map(len, keys[: self.rank])))

    def reduce_tensor(self, values: torch.Tensor, operation: Any) -> torch.Tensor:
        """An all-reduce of float64 or int64, in place or not, after the ranks have agreed on its shape."""
        values = values.to(collective_device(dist.get_backend(), self.device)).contiguous()
        if not self.is_first_replica and operation == dist.ReduceOp.SUM:
            values.zero_()
        dist.all_reduce(values, operation)
        return values

    def gather(
        self,
        purpose: str,
        produce: Callable[[], T],
        *,
        replicated: Callable[[], Any] = tuple,
        compare: Callable[[T, T], None] | None = None,
    ) -> list[T]:
        """As :meth:`reduce`, but return every rank's result, which may be any object. Its cost grows with the ranks.

        ``compare`` gets the first replica's result and another's, and raises if they disagree.
        """
        if self.is_alone:
            return [produce()]
        values = self._objects(purpose, self._attempt(produce, replicated))
        for rank, value in enumerate(values):
            if compare is not None and rank % self.replicas:
                compare(values[rank - rank % self.replicas], value)
        return values[:: self.replicas]

    def each(self, purpose: str, produce: Callable[[], T]) -> T:
        """This rank's own result, which is not sent. If ``produce`` raises on any rank, this raises on all."""
        results: list[T] = []
        self.reduce(purpose, lambda: results.append(produce()) or {})  # type: ignore[func-returns-value]
        return results[0]

    def lend(self, batch: Any, lender: int) -> Any:
        """The lender's batch, copied to the host of every rank."""
        buffer = io.BytesIO()

        def serialize() -> Message:
            if self.rank == lender:
                torch.save(batch, buffer)
            return {"sizes": Maxima(batch=(buffer.tell(),))}

        (size,) = self.reduce("lending a filler", serialize)["sizes"]["batch"]
        data = torch.frombuffer(bytearray(buffer.getvalue()[:size].ljust(size, b"\0")), dtype=torch.uint8)
        data = data.to(collective_device(dist.get_backend(), self.device))
        dist.broadcast(data, lender * self.replicas)
        return torch.load(io.BytesIO(data.cpu().numpy().tobytes()), map_location="cpu", weights_only=False)

    def join_rows(self, rows: torch.Tensor, counts: list[int]) -> torch.Tensor:
        """Every rank's rows, one rank after another, where all know the ``counts``. On NCCL they stay on the GPU."""
        if self.size == 1 or 0 in (sum(counts), *rows.shape[1:]):
            return rows if self.size == 1 else rows.new_empty(sum(counts), *rows.shape[1:])
        own = rows.new_zeros(max(counts), *rows.shape[1:], device=collective_device(dist.get_backend(), self.device))
        own[: len(rows)] = rows
        # As bytes, which every backend can send.
        gathered = all_gather(own.view(-1).view(torch.uint8)).view(rows.dtype).view(-1, *own.shape)
        parts = [part[:count] for part, count in zip(gathered[:: self.replicas], counts, strict=True)]
        return torch.cat(parts).to(rows.device)

    def _attempt(self, produce: Callable[[], Any], replicated: Callable[[], Any]) -> _Outcome:
        try:
            return _Outcome(produce(), None, self._digest(replicated))
        except Exception as error:
            if hasattr(error, _RAISED_EVERYWHERE):  # by a collective inside `produce`: no rank is listening now
                raise
            return _Outcome(None, error, 0)

    def _send(
        self, purpose: str, outcome: _Outcome, words: tuple[np.ndarray, np.ndarray] | None, data: bytes
    ) -> Round | None:
        """Reduce the words and gather the data. None on all ranks if any has no words, or anything is wrong."""
        sums, maxima = words or (_NO_WORDS, _NO_WORDS)
        point = zlib.crc32(f"{purpose} {len(sums)} {len(maxima)}".encode())
        data, room = _with_length(data) if data else b"", _DATA_BYTES if has_few_processes() else 0
        header = [words is None or outcome.error is not None, point, -point, len(data)]
        balance = outcome.digest and self.replica_weight() * outcome.digest
        first = exchange(
            _padded([balance], sums, _SUM_WORDS, 0),
            _padded(header, maxima, _MAX_WORDS, LOWEST),
            data,
            room,
            self.device,
        )
        has_news, highest, lowest, size = first.maxima[: len(header)].tolist()
        if has_news or highest != -lowest or first.sums[0]:
            return None
        found = Round(first.sums[1:], first.maxima[len(header) :], first.data[:, :size])
        if len(sums) <= _SUM_WORDS and len(maxima) <= _MAX_WORDS and size <= room:
            return found
        rest = exchange(sums[_SUM_WORDS:], maxima[_MAX_WORDS:], data, size if size > room else 0, self.device)
        sums, maxima = np.concatenate([found.sums, rest.sums]), np.concatenate([found.maxima, rest.maxima])
        return Round(sums, maxima, rest.data if size > room else found.data)

    def _objects(self, purpose: str, outcome: _Outcome) -> list[Any]:
        """Every process's value."""
        outcome, data = _pickled(outcome, outcome.value)
        found = self._send(purpose, outcome, (_NO_WORDS, _NO_WORDS), data)
        if found is None:
            return self._exchange_objects(purpose, outcome)
        return list(map(pickle.loads, _unpadded(found.data)))

    def _exchange_objects(self, purpose: str, outcome: _Outcome) -> list[Any]:
        """After a first round with news: raise what any process has found, or return every process's value."""
        outcome, data = _pickled(outcome, (purpose, None, outcome.value, outcome.digest))
        if outcome.error is not None:
            data = pickle.dumps((purpose, (type(outcome.error).__name__, str(outcome.error)), None, None))
        data = _with_length(data)
        room = _DATA_BYTES if has_few_processes() else 0
        _, (size,), rows = exchange(_NO_WORDS, np.array([len(data)], np.int64), data, room, self.device)
        if size > room:
            rows = exchange(_NO_WORDS, _NO_WORDS, data, int(size), self.device).data
        purposes, failures, values, digests = zip(*map(pickle.loads, _unpadded(rows)), strict=True)
        shared_error = outcome.error or _error_from_others(purposes, failures) or self._error_from_replicas(digests)
        if shared_error is not None:
            setattr(shared_error, _RAISED_EVERYWHERE, True)
            raise shared_error
        return list(values)

    def _digest(self, replicated: Callable[[], Any]) -> int:
        digest = 0
        for values in tensors_in(replicated()) if self.replicas > 1 else ():
            flat = values.detach().to_dense().cpu().clone(memory_format=torch.contiguous_format).view(-1)
            data = flat.view(torch.uint8).numpy().data
            digest = zlib.crc32(data, zlib.crc32(str(values.shape).encode(), digest))
        return digest

    def _error_from_replicas(self, digests: tuple[int, ...]) -> Exception | None:
        for rank, digest in enumerate(digests):
            if digest != digests[first := rank - rank % self.replicas]:
                return ValueError(
                    f"Ranks {first} and {rank} are tensor or sequence parallel, so they need the same batches, but "
                    "theirs differ. Shard the data by `trainer.strategy.distributed_sampler_kwargs`, not by the global "
                    "rank, and seed what is random in it alike on both: `seed_everything`, without workers=True."
                )
        return None


def _pickled(outcome: _Outcome, value: Any) -> tuple[_Outcome, bytes]:
    """A value that cannot be pickled is one more error for all ranks to raise."""
    try:
        return outcome, pickle.dumps(value)
    except Exception as error:
        return _Outcome(None, error, 0), b""


def _with_length(data: bytes) -> bytes:
    return np.int64(len(data)).tobytes() + data


def _unpadded(rows: np.ndarray) -> list[memoryview]:
    """Each process's data, from rows that :func:`_with_length` starts."""
    return [row[_LENGTH_BYTES:][: int(row[:_LENGTH_BYTES].view(np.int64)[0])].data for row in rows]


def _joined_words(rows: np.ndarray, own: int) -> tuple[np.ndarray, int]:
    """The same for data that is int64, as one array and without a loop. With it, where row ``own`` starts."""
    if not rows.size:
        return _NO_WORDS, 0
    words = rows.view(np.int64)
    counts = words[:, :1] // words.itemsize
    return words[:, 1:][np.arange(words.shape[1] - 1) < counts], int(counts[:own].sum())


def _padded(header: list[int], words: np.ndarray, room: int, padding: int) -> np.ndarray:
    padded = np.full(len(header) + room, padding, np.int64)
    padded[: len(header)] = header
    padded[len(header) : len(header) + len(words)] = words[:room]
    return padded


def _error_from_others(purposes: tuple[str, ...], failures: tuple[tuple[str, str] | None, ...]) -> Exception | None:
    for rank, failure in enumerate(failures):
        if failure is not None:
            name, text = failure
            message = f"Rank {rank} raised {name}: {text}"
            try:
                return getattr(builtins, name)(message)
            except (AttributeError, TypeError):  # not a built-in error, or one that takes other arguments
                return RuntimeError(message)
    if len(set(purposes)) > 1:
        return RuntimeError(
            f"The ranks are out of step: they reached {list(purposes)}. "
            "Every rank must call `window.sum`, `window.max` and `window.gather` equally often, fillers included."
        )
    return None
