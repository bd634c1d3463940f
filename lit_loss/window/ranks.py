"""Our collectives. Each carries a small Python value per rank, or that rank's error, so that all raise together."""

import builtins
import io
import pickle
import warnings
import zlib
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist

from lit_loss.window.batches import tensors_in

T = TypeVar("T")

_HEADER_BYTES = 8
_FIRST_ROUND_BYTES = 1024
_RAISED_EVERYWHERE = "_raised_on_every_rank"


def collective_device(backend: str, root_device: torch.device) -> torch.device:
    """NCCL takes only the rank's own GPU; gloo works on the host, where the values already are."""
    return torch.device("cpu") if "gloo" in backend else root_device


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

    def gather(
        self,
        purpose: str,
        produce: Callable[[], T],
        *,
        replicated: Callable[[], Any] = tuple,
        compare: Callable[[T, T], None] | None = None,
    ) -> list[T]:
        """Call ``produce`` and return every rank's result. If it raises on any rank, this raises on all.

        Python numbers travel as they are, so counts never round, and ranks need not know each other's term names.
        ``replicated`` is called afterwards, for batches that the replicas must have in common. ``compare`` gets the
        first replica's result and another's, and raises if they disagree.
        """
        if self.is_alone:
            return [produce()]
        own_error = None
        try:
            message = pickle.dumps((purpose, None, produce(), self._digest(replicated)))
        except Exception as error:
            if hasattr(error, _RAISED_EVERYWHERE):  # by a collective inside `produce`: no rank is listening now
                raise
            own_error = error
            message = pickle.dumps((purpose, (type(error).__name__, str(error)), None, None))

        purposes, failures, values, digests = zip(*map(pickle.loads, self._exchange(message)), strict=True)
        shared_error = own_error or _error_from_others(purposes, failures) or self._error_from_replicas(digests)
        if shared_error is not None:
            setattr(shared_error, _RAISED_EVERYWHERE, True)
            raise shared_error
        for rank, value in enumerate(values):
            if compare is not None and rank % self.replicas:
                compare(values[rank - rank % self.replicas], value)
        return list(values[:: self.replicas])

    def each(self, purpose: str, produce: Callable[[], T]) -> T:
        """This rank's own result, which is not sent. If ``produce`` raises on any rank, this raises on all."""
        results: list[T] = []
        self.gather(purpose, lambda: results.append(produce()))
        return results[0]

    def lend(self, batch: Any, lender: int) -> Any:
        """The lender's batch, copied to the host of every rank."""
        buffer = io.BytesIO()

        def serialize() -> int:
            if self.rank == lender:
                torch.save(batch, buffer)
            return buffer.tell()

        size = self.gather("lending a filler", serialize)[lender]
        data = self._on_device(buffer.getvalue(), size)
        dist.broadcast(data, lender * self.replicas)
        return torch.load(io.BytesIO(data.cpu().numpy().tobytes()), map_location="cpu", weights_only=False)

    def join_rows(self, rows: torch.Tensor, counts: list[int]) -> torch.Tensor:
        """Every rank's rows, one rank after another, where all know the ``counts``. On NCCL they stay on the GPU."""
        if self.size == 1 or 0 in (sum(counts), *rows.shape[1:]):
            return rows if self.size == 1 else rows.new_empty(sum(counts), *rows.shape[1:])
        own = rows.new_zeros(max(counts), *rows.shape[1:], device=collective_device(dist.get_backend(), self.device))
        own[: len(rows)] = rows
        # As bytes, which every backend can send.
        gathered = self._all_gather_tensor(own.view(-1).view(torch.uint8)).view(rows.dtype).view(-1, *own.shape)
        parts = [part[:count] for part, count in zip(gathered[:: self.replicas], counts, strict=True)]
        return torch.cat(parts).to(rows.device)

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

    def _exchange(self, message: bytes) -> list[bytes]:
        # One round nearly always suffices; `all_gather_object` takes two, the first only to learn the sizes.
        framed = len(message).to_bytes(_HEADER_BYTES, "little") + message
        frames = self._all_gather(framed, _FIRST_ROUND_BYTES)
        ends = [_HEADER_BYTES + int.from_bytes(frame[:_HEADER_BYTES], "little") for frame in frames]
        if max(ends) > _FIRST_ROUND_BYTES:
            frames = self._all_gather(framed, max(ends))
        return [frame[_HEADER_BYTES:end] for frame, end in zip(frames, ends, strict=True)]

    def _all_gather(self, data: bytes, size: int) -> list[bytes]:
        return [row.tobytes() for row in self._all_gather_tensor(self._on_device(data, size)).cpu().numpy()]

    def _all_gather_tensor(self, own: torch.Tensor) -> torch.Tensor:
        gathered = own.new_empty(self._processes.world_size, len(own))
        all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its deprecated name
        all_gather(gathered.view(-1), own)
        return gathered

    def _on_device(self, data: bytes, size: int) -> torch.Tensor:
        padded = torch.frombuffer(bytearray(data[:size].ljust(size, b"\0")), dtype=torch.uint8)
        return padded.to(collective_device(dist.get_backend(), self.device))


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
