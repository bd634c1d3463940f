"""A window's life, from top to bottom: open, prepare, count, step, close.

The aim is the gradient of one big batch, in which each term of the loss is Σ total / Σ count over all of the window's
microbatches on all ranks. With K the accumulation, W the number of ranks and M the number of real microbatches, a
microbatch's total passes through four factors, whose product is 1 / Σ count:

    M / Σ count    in the mixin's ``normalized_loss``; the M keeps the loss at the size of a mean, which suits float16
    1 / K          in the training loop, which divides every loss by the accumulation
    K · W / M      in `backward`, which cancels the M, the 1 / K and the 1 / W, however short the window is
    1 / W          in the engine (DDP, DeepSpeed or FSDP2), which averages the ranks' gradients

Every rank must make equally many forward and backward passes, since engines communicate in them. So a rank that runs
out of data goes on with fillers: copies of a real microbatch, whose factor is 0 and whose results are not reported.
A rank that has no microbatch at all in a window borrows one from another rank, and copies that.

The caller is ``loops/training.py``, but any loop will do::

    window = OpenWindow(Worker(module, engine, ranks), index=0, accumulation=K)
    if not window.open(lambda: Share(own_microbatches, has_more=False)):
        return  # no rank has data left
    while window.waiting:
        loss = window.forward(module.training_step, window.next_microbatch())
        window.backward(loss / K, torch.Tensor.backward)
    window.close()
    if window.should_step():
        optimizer.step()
    optimizer.zero_grad()

To prepare is to call the module's optional ``prepare_window`` hook, which may change the microbatches before they are
counted. The hook gets a `Window`, the small public view of an `OpenWindow`.

A loss that does not add up over rows enters as one more term, which ``whole/training.py`` computes.

Evaluation reads a few batches at a time through the same code, without counts, backward pass or `should_step`.
"""

import copy
import math
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from lit_loss.window.counts import announce, counts_message, terms_differ, window_scales
from lit_loss.window.fillers import make_fillers
from lit_loss.window.numbers import Maxima, Message, Sums, ranks_differ, to_compare
from lit_loss.window.objective import Precomputation
from lit_loss.window.prepare import Window
from lit_loss.window.replicas import may_differ, weighted_results
from lit_loss.window.results import PendingResults, WindowSums
from lit_loss.window.step import Scales, Step, attached_zero
from lit_loss.window.sums import TermSums, terms_in
from lit_loss.window.whole.evaluation import EvaluationSet
from lit_loss.window.whole.training import GradientCache
from lit_loss.window.worker import Worker

TRAINING_STEP = "training_step"


@dataclass
class Share:
    """What one rank has fetched for a window."""

    batches: list[Any]
    has_more: bool  # whether its data goes on after these
    order: Sequence[int | None] = ()  # for each loader that was sharded, a fingerprint of its rows' order
    fillers: list[Any] | None = None  # given only when a prepared window is used again
    requests: frozenset[str] = frozenset()  # what it asks of all ranks, such as to stop
    dealt_batch_size: int | None = None  # the rows of a microbatch, if the ranks were dealt single rows in turn

    def message(self, rank: int, ranks: int) -> Message:
        """What the rank tells the others when the window opens."""
        length = len(self.batches)
        return {
            "real": Sums(microbatches=(length,)),
            # The last is largest on the first of the longest ranks.
            "ends": Maxima(has_more=(self.has_more,), lengths=(length, -length, length * ranks - rank)),
            "orders": Maxima({index: to_compare(own) for index, own in enumerate(self.order) if own is not None}),
            "requests": Maxima(dict.fromkeys(self.requests, ())),
        }


class OpenWindow:
    """This rank's part of a window. It holds the microbatches, but never more than one's activations.

    Args:
        worker: This rank's module and engine, and its line to the other ranks.
        index: The number of updates before this one.
        accumulation: K, which the caller divides each loss by.
        step_name: The module's method that will get the microbatches.
        evaluation_set: In evaluation, where the features go for a loss over the whole set.
    """

    _is_manual = False
    _USE_OF_LOSS = "return the result of `normalized_loss(terms)`"

    def __init__(
        self,
        worker: Worker,
        *,
        index: int,
        accumulation: int = 1,
        step_name: str = TRAINING_STEP,
        evaluation_set: EvaluationSet | None = None,
    ) -> None:
        self._worker, self._step_name, self._evaluation_set = worker, step_name, evaluation_set
        self._cache: GradientCache | None = None  # in training, for a loss over the whole window
        self.index, self.accumulation, self.is_training = index, accumulation, step_name == TRAINING_STEP
        self.started_at = time.perf_counter()
        self.waiting: deque[Any] = deque()  # the real microbatches, then the fillers
        self.length = 0  # microbatches on every rank, fillers included
        self.local_real = self.global_real = 0  # microbatches that are not fillers
        self.is_last = False  # whether every rank's data ends here
        self.position = -1
        self.is_closed = False
        self.results = PendingResults()
        self.values: dict[str, Tensor] = {}  # the loss and each term of the whole window, from `should_step`
        self._announced: list[dict[str, TermSums]] = []
        self._counts: dict[str, TermSums] = {}  # of all ranks
        self._scales: Scales | None = None
        self._precomputation = Precomputation([])  # what the objective works out on the host, such as its noise
        self._precomputed: Iterator[Any] = iter(())
        self._step = Step(None)
        self._losses: list[Tensor] = []
        self._sums = WindowSums()  # of all ranks, once it is closed
        self._non_finite_ranks: list[int] = []
        self.gradient_norm: float | None = None  # once closed, unless the engine finds it only in its own step
        self.seconds = 0.0  # how long the slowest rank took

    # 1. Open: fetch, fill up, prepare and count, before any forward pass.

    def open(
        self, fetch: Callable[[], Share], *, pad_to: int = 0, obey: Callable[[frozenset[str]], None] = lambda _: None
    ) -> bool:
        """Get the microbatches ready. False if no rank has any.

        Fillers bring every rank up to the longest rank's length, or up to ``pad_to`` if that is more.
        ``obey`` gets the requests of all ranks, and may raise. This is between two updates, so it may also save.
        """
        worker, ranks = self._worker, self._worker.ranks
        must_prepare = worker.prepares(is_training=self.is_training)
        share = Share([], has_more=False)

        # Inside a collective, so that an error in one rank's loader is raised on all, instead of leaving them waiting.
        def fetch_and_count() -> Message:
            nonlocal share
            share = fetch()
            return share.message(ranks.rank, ranks.size) | ({} if must_prepare else self._count(share.batches))

        opened = counted = ranks.reduce("opening a window", fetch_and_count, replicated=lambda: share.batches)
        obey(frozenset(opened["requests"]))
        _check_same_order(opened["orders"])
        self.local_real, (self.global_real,) = len(share.batches), opened["real"]["microbatches"]
        self.is_last = not opened["ends"]["has_more"][0]
        if not self.global_real:
            return False
        is_new, fillers = share.fillers is None, share.fillers
        if fillers is None:
            longest, minus_shortest, best = opened["ends"]["lengths"]
            lender = longest * ranks.size - best
            fillers = make_fillers(share.batches, ranks, shortest=-minus_shortest, longest=longest, lender=lender)
        batches = share.batches + fillers
        is_filler = [position >= self.local_real for position in range(len(batches))]
        view = Window(self.index, is_filler, ranks, is_training=self.is_training)

        # `prepare_window` may change what is scored, so the counts have to follow it, in a collective of their own.
        def prepare_and_count() -> Message:
            if is_new:
                batches[:] = worker.prepare(batches, view)
            return self._count(batches[: self.local_real])

        if must_prepare:
            counted = ranks.reduce("counting a window", prepare_and_count, replicated=lambda: batches)
        batches += [copy.deepcopy(batches[-1]) for _ in range(pad_to - len(batches))]
        self.waiting, self.length = deque(batches), len(batches)
        if worker.objective is not None:
            worker.objective._agree_on_window(counted["survey"].get("maxima", ()), batches, view)
        self._precomputed = self._precomputation.for_each_microbatch(
            counted["shared"], index=self.index, fillers=batches[self.local_real :]
        )
        if self.is_training:
            self._counts = terms_in(counted)
            self._scales = window_scales(self._counts, self.global_real, ranks.device)  # M / Σ count, for each term
            worker.engine.open_window(terms_differ=terms_differ(counted))
            if worker.whole_loss is not None:
                self._cache = GradientCache(worker, worker.whole_loss, share.dealt_batch_size, self._is_manual)
        return True

    def _count(self, batches: list[Any]) -> Message:
        """Ask the mixin, on the host, how many items each term of each real microbatch has."""
        objective = self._worker.objective
        if objective is None:  # a plain module, whose losses are averaged over the real microbatches
            self._precomputation = Precomputation(batches)
        elif self.is_training:
            self._announced = [announce(objective, batch) for batch in batches]
            self._precomputation = objective._precompute_for_window(batches)
        else:
            for batch in batches:
                objective._check_evaluation_batch(batch, self._step_name)
            precompute = partial(objective._precompute_for_evaluation, step_name=self._step_name)
            self._precomputation = Precomputation(batches, precompute)
        survey = None if objective is None else objective._survey_window(batches)
        surveyed = Maxima({} if survey is None else {"maxima": tuple(survey)})
        return counts_message(self._announced) | {"shared": self._precomputation.shared, "survey": surveyed}

    # 2. Step: one forward and one backward pass for each microbatch. Nothing here waits for the device.

    @property
    def on_filler(self) -> bool:
        return self.position >= self.local_real

    @property
    def on_last(self) -> bool:
        return self.position == self.length - 1

    def next_microbatch(self) -> Any:
        self.position += 1
        self._step = Step(self._scales, precomputed=next(self._precomputed))
        self._worker.fillers.start_batch(self.on_filler)
        if self.is_training and self._worker.objective is not None:
            self._worker.objective._ends_window = self.on_last
        if self._cache is not None:
            self._cache.before_transfer(self.position)
        return self.waiting.popleft()

    def forward(self, step_method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call the step, whose ``normalized_loss`` reads the scales from a `Step`, and notes the terms in it."""
        worker = self._worker
        announced = self._announced[self.position] if self.position < len(self._announced) else None
        is_empty = self.is_training and all(term.is_empty for term in (announced or {}).values())
        step = self._step = Step(self._scales, is_empty, self._step.precomputed)  # an optimizer may call this twice
        if self._cache is not None:
            self._cache.before_step(self.position, self.waiting, self.local_real)
            step.whole_term = partial(self._cache.term, weakref.proxy(step), args[0], self.position, self.on_filler)
        elif self._evaluation_set is not None:
            step.whole_term = self._evaluation_set.for_step(args[0], is_filler=self.on_filler)
        if self.is_training:
            worker.engine.start_microbatch(is_first=self.position == 0, is_last=self.on_last)
        output = worker.call_step(step, step_method, *args, **kwargs)
        if self.is_training:
            output = self._finish_step(step, output)
        if not self.on_filler:
            self.results.add(step, announced)
        return output

    def _finish_step(self, step: Step, output: Any) -> Any:
        """The loss to run the backward pass on."""
        if self._worker.objective is not None and (output is None or not step.terms):
            self._refuse_other_loss()
            if output is None:  # the other ranks wait in their backward pass, so run one on a zero
                totals = [term.total for terms in step.terms for term in terms.values()]
                output = attached_zero(totals or self._worker.module.parameters())
        if self._cache is not None and not self._cache.was_computed:
            self._require_whole_term()
        return output

    def backward(self, loss: Tensor, backward: Callable[..., Any]) -> Any:
        """Scale what ``forward`` returned, which the caller has divided by K, and run ``backward`` on it."""
        if not self.on_filler:
            self._losses.append(loss.detach())
        factor = 0.0 if self.on_filler else self.accumulation * self._worker.ranks.size / self.global_real
        result = self._worker.engine.backward(backward, loss * factor, is_last=self.on_last)
        if self._step.is_loss_unused:
            self._refuse_other_loss()
        self._require_whole_term()
        self._step = Step(self._scales, precomputed=self._step.precomputed)  # which lets go of the graph
        return result

    def _refuse_other_loss(self) -> None:
        self._raise_on_all_ranks(
            f"`{type(self._worker.module).__name__}.training_step` must {self._USE_OF_LOSS} "
            "for every batch, empty ones included. Any other loss would be averaged per microbatch."
        )

    def _require_whole_term(self) -> None:
        if self._cache is not None and not self._cache.was_trained_on:
            self._raise_on_all_ranks(
                "No backward pass of this step has reached the window's loss. Give `with_window_loss=True` to the "
                "call of `normalized_loss` whose result you train on, and False to the others."
            )

    def _raise_on_all_ranks(self, message: str) -> None:
        error = RuntimeError(message)
        if self._worker.ranks.is_alone:
            raise error
        if self._cache is not None:
            self._cache.raise_if_awaited(error)
        self.results.errors.append(error)  # this rank keeps in step with the others, and all raise in `close`

    # 3. Close: read the results from the device once, share them, and decide alike on every rank whether to step.

    def close(self) -> WindowSums:
        """The sums over the ranks. If a step on any rank has found something wrong, this raises on all."""
        engine, ranks = self._worker.engine, self._worker.ranks
        own, report = WindowSums(), (0, list[float]())

        def read() -> Message:
            nonlocal own, report
            own, (norm, *losses) = self.results.read(self._norm_at_close(), *self._losses)
            measures = Maxima(seconds=(time.perf_counter() - self.started_at,))
            if norm is not None and ranks.rank == 0:
                measures["norm"] = (norm.item(),)
            message = own.message() | {
                "measures": measures,
                "non-finite": self._non_finite(losses),
                "parameters": engine.parameter_use() if self.is_training else None,
            }
            if ranks.replicas > 1:
                report = engine.report() if self.is_training else report
                weights, norms_weight = ranks.spread_replica_weights(), ranks.replica_weight(tensor_parallel_only=True)
                message["replicas"] = weighted_results(own, report[1], weights=weights, norms_weight=norms_weight)
            return message

        def compare(first: tuple[WindowSums, Any], other: tuple[WindowSums, Any]) -> None:
            first[0].check_replica(other[0])
            engine.check_replica(first[1], other[1])

        closed = ranks.reduce("closing a window", read, of_all_replicas=("replicas",))
        if ranks.replicas > 1 and may_differ(closed["replicas"]):
            ranks.gather("comparing replicas", lambda: (own, report), compare=compare)
        self.is_closed = True
        (self.seconds,), (self.gradient_norm,) = closed["measures"]["seconds"], closed["measures"].get("norm", (None,))
        self._sums, self._non_finite_ranks = WindowSums.of(closed), sorted(closed["non-finite"])
        if self.is_training:
            engine.reconcile(closed["parameters"])  # such as on parameters that no rank used
        return self._sums

    def _non_finite(self, losses: list[Any]) -> Maxima:
        """Names this rank, if any of its losses is NaN or infinite."""
        return Maxima({} if all(map(math.isfinite, losses)) else {self._worker.ranks.rank: ()})

    def _norm_at_close(self) -> Tensor | None:
        return self._worker.engine.gradient_norm() if self.is_training else None

    def add_up(self) -> None:
        """Compute the closed window's ``values``."""
        totals = self._worker.window_totals
        totals.reset()
        totals.update(self._sums)
        self.values = totals.values()

    def should_step(self) -> bool:
        """Whether the optimizer may take the closed window's gradient. If not, the caller has the engine drop it."""
        self.add_up()
        is_empty = not self.values and self._worker.objective is not None
        return self._accepts(self._non_finite_ranks, self.gradient_norm, is_empty)

    def _accepts(self, non_finite_ranks: list[int], norm: float | None, is_empty: bool) -> bool:
        if non_finite_ranks:
            ranks = ", ".join(map(str, non_finite_ranks))
            return self._skip_or_raise(f"The loss of update {self.index} is non-finite on rank {ranks}")
        if is_empty:
            self._worker.ranks.warn(
                f"The window of update {self.index} is empty: no rank has anything to score. "
                "The weights and the optimizer's state stay as they are."
            )
            return False
        return self.accepts_gradient(norm)

    def accepts_gradient(self, norm: float | None) -> bool:
        """A float16 loss scale overflows now and then by design, and its scaler skips those steps itself."""
        if norm is None or math.isfinite(norm) or self._worker.engine.scales_loss:
            return True
        return self._skip_or_raise(f"The gradient of update {self.index} is non-finite, although its loss is finite")

    def _skip_or_raise(self, finding: str) -> bool:
        if getattr(self._worker.module, "on_nonfinite", "raise") != "skip":
            raise FloatingPointError(
                f'{finding} (NaN or inf). The weights are unchanged. To skip such windows, set on_nonfinite="skip".'
            )
        self._worker.ranks.warn(f"{finding} (NaN or inf), so all ranks skip this update.")
        return False


def _check_same_order(orders: Maxima) -> None:
    if any(map(ranks_differ, orders.values())):
        raise ValueError(
            "The loader's sampler gives other indices on each rank, so sharding it would repeat and lose rows. "
            "Give every rank the same dataset and sampler seed. A TextDataModule takes that of `seed_everything`, "
            "unless it has a `seed` of its own. If each rank has its own data already, in a loader of your own, "
            "set Trainer(use_distributed_sampler=False)."
        )
