"""Holding a layout's result against one batch, and finding the fault that explains a difference."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch

from lit_loss.verification import diagnoses
from lit_loss.verification.diagnoses import Diagnosis
from lit_loss.verification.layout import LayoutResult
from lit_loss.verification.references import References
from lit_loss.verification.report import Check, ParameterError, Verdict
from lit_loss.verification.rows import Pooled
from lit_loss.verification.trial import Outcome
from lit_loss.verification.weights import Weights, distance, dot, norm

_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 5e-3, torch.bfloat16: 5e-2}

_SCALE_TOLERANCE = 8e-3  # tighter, since rounding changes an update's direction far more than its norm
_LOGGED_TOLERANCE = 1e-6  # Lightning keeps logged values in float32
_FEATURE_TOLERANCE = 1e-4  # features only explain a failure, so they must differ clearly
_MAX_LOOSENING = 100  # measured rounding error may loosen the default tolerance by at most this factor
_ROUNDING_MARGIN = 3
_PARAMETER_TOLERANCE, _MIN_ELEMENTS = 0.1, 8
_WORST_PARAMETERS = 3


def _compared(name: str, found: Weights, expected: Weights, *, rows: int, tolerance: float) -> Check:
    error = _relative_error(found, expected)
    worst_first = sorted(expected, key=lambda key: -_or_infinite(distance({key: found[key]}, expected)))
    worst = []
    for key in worst_first[:_WORST_PARAMETERS]:
        own, right = {key: found[key]}, {key: expected[key]}
        worst.append(ParameterError(key, _relative_error(own, right), _norm_ratio(own, right)))
    verdict: Verdict = "ok" if error <= tolerance else "failed"
    return Check(name, verdict, rows, error, _norm_ratio(found, expected), tolerance, worst_parameters=tuple(worst))


class Judge:
    """Makes the checks of one trial."""

    def __init__(
        self, result: LayoutResult, references: References, tolerance: float | None, *, accumulates_manually: bool
    ) -> None:
        self._result, self._references, self._accumulates_manually = result, references, accumulates_manually
        dtypes = result.first.dtype, references.one_batch.dtype
        self._may_loosen = tolerance is None and min(dtype.itemsize for dtype in dtypes) >= 4
        self.tolerance = max(_TOLERANCES[dtype] for dtype in dtypes) if tolerance is None else tolerance
        self._scale_tolerance = min(self.tolerance, _SCALE_TOLERANCE) if tolerance is None else tolerance
        self.scale: float | None = None  # the factor between the update and a reference that it matches

    def update(self, name: str, *, full_scale: float | None = None) -> Check:
        """``full_scale`` is the full window's :attr:`scale`, for the short one."""
        result, expected = self._result, self._references.one_batch.update
        found = {name: result.first.update.get(name, 0 * change) for name, change in expected.items()}
        rows = sum(len(pooled.distinct) for pooled in result.window.values())
        check = _compared(name, found, expected, rows=rows, tolerance=self.tolerance)
        if (loosened := self._tolerance_for(check.relative_error)) != self.tolerance:
            self.tolerance = self._scale_tolerance = loosened
            check = _compared(name, found, expected, rows=rows, tolerance=self.tolerance)
        if abs(check.norm_ratio - 1) > self._scale_tolerance:
            check = replace(check, verdict="failed")

        faults = _duplicates(result.window.values())
        own, *others = ({"norms": torch.tensor(norms, dtype=torch.float64)} for norms in result.update_norms)
        if norm(own) < math.inf and any(_relative_error(other, own) > self.tolerance for other in others):
            faults |= diagnoses.RANKS_DIVERGE
        if result.first.has_overflowed or self._references.one_batch.has_overflowed:
            return _diagnosed(check, diagnoses.OVERFLOW | faults, void=True)
        if self._accumulates_manually:
            return _diagnosed(check, diagnoses.MANUAL_ACCUMULATION | faults, void=True)
        is_empty_too = result.trial.is_short and check.verdict == "ok"  # an epoch may end on rows without targets
        if not (0 < norm(expected) < math.inf or is_empty_too):
            return _diagnosed(check, diagnoses.NO_REFERENCE | faults, void=True)
        # A window's loss must not depend on the order, even if this layout happens to keep it.
        is_plain_window = not (result.trial.is_short or result.trial.clips)
        tries_order = result.first.features is not None and (is_plain_window or check.verdict != "ok")
        of_order = self._order_fault() if tries_order else {}
        if check.verdict == "ok" and not of_order:
            faults = self._hidden_factor(found, expected) | faults
            self.scale = 1.0
        elif void := self._reasons_to_void(_relative_error(self._references.other_seed.update, expected)):
            return _diagnosed(check, void | faults, void=True)
        elif of_window_loss := self._feature_fault("train") or of_order:
            faults = of_window_loss | faults
        elif result.first.regroups and self._references.sees_padding(self.tolerance):
            faults = diagnoses.SEES_PADDING | faults
        else:
            faults = self._explain_update(found, full_scale, is_explained=bool(faults)) | faults
            if diagnoses.MEAN_OF_MEANS.keys() & faults or (self.scale is None and full_scale != 1):
                faults = self._with_coupling(faults)
        return _diagnosed(check, faults)

    def objective(self, intended: Weights, *, rows: int) -> Check:
        found = self._references.one_batch.update
        expected = {name: intended[name] for name in found}
        check = _compared("objective", found, expected, rows=rows, tolerance=self.tolerance)
        return check if check.verdict == "ok" else _diagnosed(check, diagnoses.OTHER_OBJECTIVE)

    def validation(self, name: str) -> Check:
        result, expected = self._result, self._references.one_batch.validation.get(name)
        rows = sum(len(pooled.distinct) for pooled in result.validation.values())
        tolerance = max(self.tolerance, _LOGGED_TOLERANCE)
        if self._may_loosen and expected is not None and math.e < expected < math.inf:
            tolerance *= math.log(expected)  # a perplexity has its loss's rounding, times that loss
        values = [logged[name] for logged in result.validations if name in logged]
        if expected is None or not values:
            return Check(name, "failed", rows, math.inf, math.nan, tolerance, diagnoses.NOT_LOGGED)

        def error_of(value: float, reference: float = expected) -> float:
            return _relative_error(_number(value), _number(reference))

        def value_in(outcome: Outcome) -> float:
            return outcome.validation.get(name, math.nan)

        found = max(values, key=error_of)
        check = _compared(name, _number(found), _number(expected), rows=rows, tolerance=tolerance)
        check, faults = replace(check, worst_parameters=()), _duplicates(result.validation.values())
        if not math.isfinite(expected):
            return _diagnosed(check, diagnoses.NO_REFERENCE | faults, void=True)
        if check.verdict == "ok":
            return _diagnosed(check, faults)
        if void := self._reasons_to_void(error_of(value_in(self._references.other_seed)), tolerance):
            return _diagnosed(check, void | faults, void=True)
        if not math.isfinite(found):
            return _diagnosed(check, diagnoses.NOT_FINITE | faults)
        if of_features := self._feature_fault("val"):
            return _diagnosed(check, of_features | faults)
        as_served = value_in(self._references.with_duplicates) if faults else expected
        averaged = value_in(self._references.mean_of_means)
        is_apart = any(error_of(value, found) > tolerance for value in values)
        if is_apart:
            faults = diagnoses.RANKS_LOG_APART | faults
        if error_of(averaged, as_served) > tolerance and (is_apart or abs(averaged - found) < abs(as_served - found)):
            faults = diagnoses.LOGGED_MEAN_OF_MEANS | faults
        if not faults and expected and found / expected > 0:
            faults = diagnoses.factor(found / expected, *result.split, tolerance, only_known=True)
        return _diagnosed(check, faults)

    def _tolerance_for(self, error: float) -> float:
        """An update that narrowly fails is held against the model's own rounding."""
        if not (self._may_loosen and self.tolerance < error <= _MAX_LOOSENING * self.tolerance):
            return self.tolerance
        rounding = _relative_error(self._references.other_rounding.update, self._references.one_batch.update)
        return min(max(self.tolerance, _ROUNDING_MARGIN * rounding), _MAX_LOOSENING * self.tolerance)

    def _order_fault(self) -> Diagnosis:
        references = self._references
        error = _relative_error(references.other_order.update, references.one_batch.update)
        if error <= self._tolerance_for(error):
            return {}
        return self._feature_fault("train", references.other_order) or diagnoses.ROW_ORDER

    def _feature_fault(self, stage: str, outcome: Outcome | None = None) -> Diagnosis:
        """Whether `window_loss` got other features than from one batch, in whatever order."""
        found, expected = (
            _sorted_features(o, stage) for o in (outcome or self._result.first, self._references.one_batch)
        )
        for name in (name for name in expected if name in found and found[name].shape == expected[name].shape):
            if _relative_error({name: found[name]}, {name: expected[name]}) > max(self.tolerance, _FEATURE_TOLERANCE):
                return diagnoses.coupled_features(name)
        return {}

    def _with_coupling(self, faults: Diagnosis) -> Diagnosis:
        """A loss that couples rows looks like a mean of means too, but the cure for that would not help."""
        if (coupling := self._references.coupling(self.tolerance)) is None:
            return faults
        others = {name: text for name, text in faults.items() if name not in diagnoses.MEAN_OF_MEANS}
        return diagnoses.coupled_rows(coupling.layer) | others

    def _hidden_factor(self, found: Weights, expected: Weights) -> Diagnosis:
        """A wrong factor in one parameter that is too small to show in the whole update.

        That parameter's update must have the right direction, since rounding error would point anywhere.
        """
        for name, change in expected.items():
            own, right = {name: found[name]}, {name: change}
            ratio = _norm_ratio(own, right)
            is_off = change.numel() >= _MIN_ELEMENTS and max(_PARAMETER_TOLERANCE, self.tolerance) < abs(ratio - 1)
            if is_off and distance(own, right, ratio) < _PARAMETER_TOLERANCE * norm(own):
                return diagnoses.parameter_factor(name, ratio)
        return {}

    def _reasons_to_void(self, error_under_other_seed: float, tolerance: float | None = None) -> Diagnosis:
        layers = self._result.first.batch_norms
        is_random = error_under_other_seed > (tolerance or self.tolerance)
        return (diagnoses.batch_norm(layers) if layers else {}) | (diagnoses.RANDOMNESS if is_random else {})

    def _explain_update(self, found: Weights, full_scale: float | None, *, is_explained: bool) -> Diagnosis:
        result, is_short = self._result, self._result.trial.is_short
        if not norm(found) < math.inf:
            return diagnoses.NOT_FINITE
        if not norm(found):
            return diagnoses.SHORT_WINDOW_LOST if is_short and full_scale else diagnoses.NO_UPDATE
        faults = self._match_scale(found)
        if self.scale is None:
            return diagnoses.SHORT_WINDOW_DIFFERS if is_short and full_scale == 1 and not is_explained else {}
        shared_scale = full_scale if is_short and full_scale else self.scale
        if not math.isclose(shared_scale, 1, abs_tol=self._scale_tolerance):
            faults = faults | diagnoses.factor(shared_scale, *result.split, self._scale_tolerance)
        if not math.isclose(self.scale, shared_scale, rel_tol=self._scale_tolerance):
            microbatches = max(len(pooled.microbatches) for pooled in result.window.values())
            faults = faults | diagnoses.short_window(self.scale / shared_scale, microbatches, math.prod(result.split))
        return faults

    def _match_scale(self, found: Weights) -> Diagnosis:
        """Set :attr:`scale` if the update is a multiple of the right one, or of that of a known fault."""
        has_duplicates = any(pooled.duplicates for pooled in self._result.window.values())
        may_average = self._result.first.features is None  # a window's loss is never a mean of means
        for name in ("one_batch", *["with_duplicates"] * has_duplicates, *["mean_of_means"] * may_average):
            update = getattr(self._references, name).update
            scale = dot(found, update) / (dot(update, update) or math.inf)
            if distance(found, update, scale) <= self.tolerance * norm(found):
                self.scale = scale
                return diagnoses.MEAN_OF_MEANS if name == "mean_of_means" else {}
        return {}


def _diagnosed(check: Check, faults: Diagnosis, *, void: bool = False) -> Check:
    return replace(check, verdict="void" if void else "failed" if faults else check.verdict, diagnoses=dict(faults))


def _duplicates(parts: Iterable[Pooled]) -> Diagnosis:
    counts = [(pooled.duplicates, len(pooled.served)) for pooled in parts if pooled.duplicates]
    return diagnoses.duplicated_rows(*counts[0]) if counts else {}


def _sorted_features(outcome: Outcome, stage: str) -> Weights:
    """Each feature's values, sorted so that the rows' order does not matter. Those that are not finite become 0."""
    calls = (outcome.features or {}).get(stage, [])
    parts: dict[str, list[torch.Tensor]] = {}
    for name, values in (item for call in calls for item in call.items() if not item[1].is_complex()):
        parts.setdefault(name, []).append(values.double().nan_to_num(0, 0, 0).flatten())
    return {name: torch.cat(values).sort().values for name, values in parts.items()}


def _number(value: float) -> Weights:
    return {"value": torch.tensor(value, dtype=torch.float64)}


def _relative_error(found: Weights, expected: Weights) -> float:
    """Infinite where it is undefined, so that it never passes."""
    error, size = distance(found, expected), norm(expected)
    return _or_infinite(error / size) if size else 0.0 if error == 0 else math.inf


def _norm_ratio(found: Weights, expected: Weights) -> float:
    return norm(found) / size if (size := norm(expected)) else 1.0 if norm(found) == 0 else math.inf


def _or_infinite(value: float) -> float:
    return value if math.isfinite(value) else math.inf
