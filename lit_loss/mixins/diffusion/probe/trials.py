"""Which tokens the probe changes, and whose outputs it watches.

The number of passes depends on the checks alone, never on the rows, since a sharded network needs every rank for each.
"""

from collections.abc import Collection
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from lit_loss.functional.diffusion.noise import CLEAN_RATE
from lit_loss.mixins.diffusion.probe.rows import Rows, Shown
from lit_loss.network.probing import OTHER_KERNELS, is_coarse, token_errors

UNTRIED = -1.0  # in place of a difference that these rows cannot show

_WATCHED = 3  # outputs for each leak. They are those nearest to the change, which a convolution reaches too.
_NO_DIFFERENCE = 1e-6


class Check(IntEnum):
    CONTEXT = 0  # it sees other tokens, and those to its right
    ANSWERS = 1  # it doesn't read them from the batch
    BLOCK_MASK = 2
    POSITIONS = 3  # of a block model's clean copy
    PADDING = 4
    DOCUMENTS = 5


class Differences(NamedTuple):
    """How far the watched outputs moved, relative to their size, when each kind of token was changed."""

    left: float = UNTRIED
    answers: float = UNTRIED  # from here to `documents`, each is at the index of its `Check`
    block_mask: float = UNTRIED
    positions: float = UNTRIED
    padding: float = UNTRIED
    documents: float = UNTRIED
    right: float = UNTRIED
    nothing: float = UNTRIED  # between two passes on the same tokens
    tolerance: float = 0.0  # for rounding
    has_failed: float = 0.0  # 1 if a pass raised an error


class _Trial(NamedTuple):
    shown: Shown
    watched: Tensor  # [n, 2]: rows and columns of the outputs


def telling_rows(rows: Rows) -> list[int]:
    """Those with the most targets, with the most padding and with the most documents."""
    has_targets = rows.scored.any(1)
    merits = (rows.scored.sum(1), (~rows.kept).sum(1), rows.documents.amax(1))
    return [int(((merit + 1) * has_targets).argmax()) for merit in merits]


class Trials:
    """Passes over these rows. One that raises is noted in ``error``, and the rest are still made."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows = rows.only(sorted(set(telling_rows(rows))))
        self.error: Exception | None = None
        self._others, self._columns = rows.others(), torch.arange(rows.ids.shape[1], device="cpu")
        # Each trial changes one row alone, so a network whose rows affect each other is not taken for a leaking one.
        self._padded, self._packed = map(self._row, telling_rows(rows)[1:])
        is_same_unit = (rows.documents.diff() == 0) & (rows.blocks.diff() == 0)
        is_followed = torch.zeros_like(rows.scored)
        is_followed[:, :-1] = rows.scored[:, :-1] & rows.scored[:, 1:] & is_same_unit
        self._has_right = bool(is_followed.any())
        candidates = is_followed if self._has_right else rows.scored
        self._longest = self._row(int(candidates.sum(1).argmax()))
        # Two neighbours from the middle, since one may be the last of a window that local attention keeps to.
        places = (candidates & self._longest).nonzero()
        self._pivots = places[len(places) // 2 :][:1], places[max(len(places) // 2 - 1, 0) :][:1]

    def measure(self, checks: Collection[Check]) -> Differences:
        """Context is always measured, since a network that sees nothing yet shows no leak either."""
        trials = {"left": self._left(), "right": self._right(0), "next_right": self._right(1)}
        trials["nothing"] = _Trial(self._rows.plain, self._pivots[0])
        leaks = {
            Check.ANSWERS: self._answers,
            Check.BLOCK_MASK: self._block_mask,
            Check.PADDING: self._padding,
            Check.DOCUMENTS: self._documents,
        }
        trials |= {check.name.lower(): make() for check, make in leaks.items() if check in checks}
        watched = [trial.watched for trial in trials.values()]
        plain = self._read(self._rows, self._rows.plain, torch.cat(watched)).split(list(map(len, watched)))
        errors = {
            name: _errors(self._read(self._rows, *trial), before)
            for (name, trial), before in zip(trials.items(), plain, strict=True)
        }
        errors["right"] = torch.cat([errors["right"], errors.pop("next_right")])
        found = {name: _largest(errors.pop(name)) for name in ("left", "right", "nothing")}
        found |= {name: self._typical(values) for name, values in errors.items()}
        if Check.POSITIONS in checks:
            found["positions"] = self._between_halves()
        return Differences(**found, tolerance=self._rows.tolerance, has_failed=float(self.error is not None))

    def without_padding(self) -> float:
        """The difference between a row with its padding and without, or infinity if the rows cannot be cut.

        A network that finds the padding by its id is right, although it sees other ids in the padding's place.
        """
        rows = self._rows
        padding = (~rows.kept & self._padded).any(0)
        watched = self._nearest(padding & self._padded, rows.scored)
        # A rank without padding drops a column too, so a network of a fixed length fails on all ranks alike.
        dropped = padding if padding.any() and not padding.all() else self._columns == max(len(self._columns) - 1, 1)
        cut, error_before = rows.without_columns(dropped), self.error
        before = self._read(rows, rows.plain, self._predicting(rows, watched))
        after = self._read(cut, cut.plain, self._predicting(cut, watched[:, ~dropped]))
        has_failed, self.error = self.error is not error_before, error_before
        errors = _errors(after, before)
        if is_coarse(rows.tolerance):  # a row of another length rounds differently, which must not count as a leak
            errors = torch.where(errors > OTHER_KERNELS * rows.tolerance, errors, errors.clamp(max=rows.tolerance / 2))
        return torch.inf if has_failed else self._typical(errors)

    def run_once(self) -> None:
        self._read(self._rows, self._rows.plain, self._pivots[0])

    # What must make a difference.

    def _left(self) -> _Trial:
        changed = self._document() & (self._columns < self._pivots[0][:, 1].sum())
        return self._in_context(changed, self._pivots[0])

    def _right(self, which: int) -> _Trial:
        pivot = self._pivots[which]
        changed = self._block(pivot) & (self._columns > pivot[:, 1].sum())
        return self._in_context(changed & self._has_right, pivot)

    def _in_context(self, changed: Tensor, pivot: Tensor) -> _Trial:
        """Watches the pivot's own output. With shifted logits, the one that predicts it lies among the changed."""
        shown = self._changed(noised=changed, clean_copy=changed, answers=changed)
        return _Trial(shown, pivot[:0] if torch.equal(shown.noised, self._rows.plain.noised) else pivot)

    # What must make none.

    def _answers(self) -> _Trial:
        hidden = self._from_block_on()
        return self._leak(self._changed(answers=hidden), hidden & (self._others != self._rows.ids), self._block())

    def _block_mask(self) -> _Trial:
        rows, hidden, block = self._rows, self._from_block_on(), self._block()
        if not rows.is_doubled:
            return self._leak(self._changed(noised=hidden & ~block), hidden & ~block, block)
        other_blocks = self._document() & rows.scored & ~block
        return self._leak(self._changed(noised=other_blocks, clean_copy=hidden), hidden, block)

    def _padding(self) -> _Trial:
        padding = ~self._rows.kept & self._padded
        return self._leak(self._changed(noised=padding, clean_copy=padding, answers=padding), padding, self._padded)

    def _documents(self) -> _Trial:
        rows = self._rows
        counts = rows.documents[rows.scored & self._packed].bincount(minlength=1)
        own = self._packed & (rows.documents == counts.argmax())
        rest = self._packed & rows.kept & ~own
        return self._leak(self._changed(noised=rest, clean_copy=rest, answers=rest), rest, own)

    def _between_halves(self) -> float:
        """With nothing masked, a row's two halves must get the same outputs, or training is not what sampling sees.

        It counts only if ``position_ids`` are ignored, since a network may well treat the clean copy in its own way.
        """
        rows = self._rows
        first = (self._document() & rows.scored & (rows.blocks > 0)).nonzero()[-_WATCHED:]
        both = torch.cat([first, first + first.new_tensor([0, len(self._columns)])])
        unmasked = rows.plain._replace(noised=rows.ids, rate=CLEAN_RATE)
        values, moved = (self._read(rows, unmasked._replace(reverses_positions=flag), both) for flag in (False, True))
        if not len(first):
            return UNTRIED
        is_ignoring = _largest(_errors(moved, values)) <= _NO_DIFFERENCE
        return max(self._typical(_errors(*values.chunk(2))), 0.0) if is_ignoring else 0.0

    # Sets of positions, each as a [rows, length] mask.

    def _row(self, row: int) -> Tensor:
        return (torch.arange(len(self._rows.ids), device="cpu") == row)[:, None].expand_as(self._rows.ids)

    def _like(self, pivot: Tensor, labels: Tensor) -> Tensor:
        return self._longest & self._rows.kept & torch.isin(labels, labels[tuple(pivot.T)])

    def _document(self) -> Tensor:
        return self._like(self._pivots[0], self._rows.documents)

    def _block(self, pivot: Tensor | None = None) -> Tensor:
        pivot = self._pivots[0] if pivot is None else pivot
        return self._like(pivot, self._rows.documents) & self._like(pivot, self._rows.blocks)

    def _from_block_on(self) -> Tensor:
        """The targets in the pivot's block and after it. Without blocks, all those of its document."""
        return self._document() & self._rows.scored & (self._block().cumsum(1) > 0)

    def _nearest(self, changed: Tensor, among: Tensor) -> Tensor:
        far = 2 * len(self._columns)
        to_left = self._columns - torch.where(changed, self._columns, -far).cummax(1).values
        to_right = torch.where(changed, self._columns, 2 * far).flip(1).cummin(1).values.flip(1) - self._columns
        distances = to_left.minimum(to_right).masked_fill(~among, far).flatten()
        chosen = distances.argsort(descending=True, stable=True)[-_WATCHED:]  # of equals, the later ones see more
        chosen = chosen[distances[chosen] < far]
        return torch.zeros_like(distances, dtype=torch.bool).index_fill(0, chosen, True).view_as(among)

    # Passes.

    def _changed(self, **where: Tensor) -> Shown:
        plain = self._rows.plain
        changed = {name: torch.where(mask, self._others, getattr(plain, name)) for name, mask in where.items()}
        return plain._replace(**changed)  # type: ignore[arg-type]

    def _leak(self, shown: Shown, changed: Tensor, among: Tensor) -> _Trial:
        return _Trial(shown, self._predicting(self._rows, self._nearest(changed, among & self._rows.scored)))

    @staticmethod
    def _predicting(rows: Rows, targets: Tensor) -> Tensor:
        return torch.stack([targets.nonzero()[:, 0], rows.predicted_at[targets]], 1)

    def _read(self, rows: Rows, shown: Shown, places: Tensor) -> Tensor:
        try:
            return rows.read(shown, places)
        except Exception as error:
            self.error = error.with_traceback(None)
            return torch.full((len(places), 1), torch.nan, device="cpu")

    def _typical(self, errors: Tensor) -> float:
        """Coarse rounding may send a token to another expert. One that differs alone then neither fails nor passes."""
        tolerance = self._rows.tolerance
        if not len(errors) or not is_coarse(tolerance):
            return _largest(errors)
        return max(float(errors.median()), min(_largest(errors), tolerance / 2))


def _errors(found: Tensor, expected: Tensor) -> Tensor:
    errors = token_errors(found, expected)
    return errors[errors.isfinite()]


def _largest(errors: Tensor) -> float:
    return max(errors.tolist(), default=UNTRIED)
