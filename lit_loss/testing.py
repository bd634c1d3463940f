"""The exactness harness for your own objective, to be called from a test."""

import atexit
import random
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch.distributed as dist
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lit_loss.functional.options import check_whole_number
from lit_loss.loops.compat.packages import package_of
from lit_loss.verification.comparison import Comparison
from lit_loss.verification.inputs import independent, sampled_rows
from lit_loss.verification.processes import Processes
from lit_loss.verification.rows import short_length
from lit_loss.verification.subject import Subject, subject_of

__all__ = ["LAYOUTS", "assert_exact"]

_ZERO_STAGES = {f"zero{stage}": stage for stage in range(4)}
_STRATEGIES = {"one_device": "auto", "ddp": "exact_ddp", "fsdp": "exact_fsdp"}
_SMALL_BUCKETS = {"allgather_bucket_size": 100_000, "reduce_bucket_size": 100_000}  # by default each takes 800 MB
_RANKS, _MOST_ROWS, _MOST_ACCUMULATION = 2, 3, 4
_TIMEOUT_SECONDS = 300.0

LAYOUTS: tuple[str, ...] = (*_STRATEGIES, *(_ZERO_STAGES if find_spec("deepspeed") else ()))
"""One device, and two ranks under each engine that is installed."""

_kept_ranks: dict[tuple[int, bool], Processes] = {}


def assert_exact(
    make_module: Callable[[], nn.Module],
    dataset: Any,
    *,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    layout: str = "one_device",
    objective: Callable[[Any, Any], Tensor] | None = None,
    splits: int = 2,
    seed: int = 0,
    tolerance: float | None = None,
    timeout: float = _TIMEOUT_SECONDS,
    **trainer_arguments: Any,
) -> None:
    """Raise an AssertionError, with the table of :func:`lit_loss.verify`, unless random splits equal one batch.

    The splits are hostile: microbatches of unequal sizes, a short window, and a rank that runs out early. The ranks are
    real processes, and serve later calls too.

    Args:
        make_module: Builds the LightningModule. It is called several times.
        dataset: The rows to draw from, for training and validation. They should differ in length.
        collate_fn: Makes a batch of rows, as for a DataLoader.
        layout: The devices and the engine to test on: one of :data:`LAYOUTS`.
        objective: Takes the module and one batch, and returns the loss that you mean, written in plain PyTorch. Without
            it, the reference is the module's own ``training_step`` on one batch.
        splits: The number of random splits to try.
        seed: The seed of the first split. Each further split takes the next number.
        tolerance: The largest relative error that passes. By default it follows the precision.
        timeout: The seconds that the ranks may take for one split.
        **trainer_arguments: Further arguments of the Trainer. The accelerator is the CPU unless it is given.
    """
    __tracebackhide__ = True
    if layout not in (*_STRATEGIES, *_ZERO_STAGES):
        raise ValueError(f"layout must be one of {LAYOUTS}, but is {layout!r}.")
    check_whole_number("splits", splits, 1)
    if own := trainer_arguments.keys() & {"strategy", "devices", "accumulate_grad_batches"}:
        raise ValueError(f"assert_exact chooses {sorted(own)} itself. To check one given set-up, use lit_loss.verify.")
    make_own = independent(make_module)
    for split_seed in range(seed, seed + splits):
        accumulation, shards = _random_split(1 if layout == "one_device" else _RANKS, split_seed)
        rows: Any = sampled_rows(dataset, sum(len(batch) for shard in shards for batch in shard), split_seed)
        arguments = {"accelerator": "cpu", "devices": len(shards), "use_distributed_sampler": False}
        arguments |= trainer_arguments | {"accumulate_grad_batches": accumulation}
        loader = partial(DataLoader, rows, batch_sampler=_OwnShard(shards), collate_fn=collate_fn)
        build = partial(_build, make_own, loader, layout, arguments)
        report = Comparison(build, split_seed, tolerance, None, timeout, objective).run(_on_kept_ranks)
        if not report.ok:
            sizes = [[len(batch) for batch in shard] for shard in shards]
            raise AssertionError(f"With seed={split_seed}, the ranks' microbatches have {sizes} rows.\n\n{report}")


def _random_split(ranks: int, seed: int) -> tuple[int, list[list[list[int]]]]:
    """The accumulation, and each rank's microbatches of indices. One rank is longer than the others."""
    rng = random.Random(seed)
    accumulation = rng.randint(2, _MOST_ACCUMULATION)
    longest = accumulation + short_length(accumulation)
    lengths = [longest, *(rng.randrange(longest) for _ in range(ranks - 1))]
    rng.shuffle(lengths)
    indices = iter(range(ranks * longest * _MOST_ROWS))
    shards = [[[next(indices) for _ in range(rng.randint(1, _MOST_ROWS))] for _ in range(n)] for n in lengths]
    return accumulation, shards


class _OwnShard:
    def __init__(self, shards: list[list[list[int]]]) -> None:
        self._shards = shards

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self._shards[dist.get_rank() if dist.is_initialized() else 0])


def _build(
    make_module: Callable[[], LightningModule], loader: Callable[[], Any], layout: str, arguments: dict[str, Any]
) -> Subject:
    module, strategy = make_module(), _STRATEGIES.get(layout)
    if strategy is None:
        deepspeed = package_of(module).strategies.StrategyRegistry["exact_deepspeed"]["strategy"]
        strategy = deepspeed(stage=_ZERO_STAGES[layout], **_SMALL_BUCKETS)
    loaders = {"train_dataloaders": loader(), "val_dataloaders": loader()}
    return subject_of(module, loaders, arguments | {"strategy": strategy}, overrides_window=True)


def _on_kept_ranks(function: Callable[[], Any], size: int, on_cpu: bool, timeout: float) -> list[Any]:
    if (size, on_cpu) not in _kept_ranks or _kept_ranks[size, on_cpu].is_closed:
        _kept_ranks[size, on_cpu] = Processes(size, on_cpu=on_cpu)
        atexit.register(_kept_ranks[size, on_cpu].close)
    return _kept_ranks[size, on_cpu].call(function, timeout)
