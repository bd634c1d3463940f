"""The ``regroup`` option of the mixins over tokens, and what the window must know of a token batch to cut it by row."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lit_loss.functional.targets import TOKEN_KEYS, Targets
from lit_loss.mixins.normalized import NormalizedLossMixin
from lit_loss.mixins.wrapped import is_used_by, is_wrapped_argument, share_option
from lit_loss.window.objective import PaddedPart
from lit_loss.window.regroup.rows import Spans

_MAY_BE_SHARED = ("position_ids", "token_type_ids")  # by all rows, as [length] or [1, length]


class RegroupOption(NormalizedLossMixin):
    """A base of the mixins over tokens.

    Args:
        regroup: With True, sort each training window's padded rows by length, trim them, and cut them into the
            microbatches with the least padding. The update stays the same if the network obeys ``attention_mask``.
    """

    # A module that was written before the option may use its name. That attribute or argument stays the module's own.
    _is_regroup_ours = _was_given_regroup = False

    # With `Any`, a config can still give a wrapped class's own `regroup` a value of another type.
    def __init__(self, *args: Any, regroup: bool | Any = None, **kwargs: Any) -> None:
        given, is_passed_on = regroup, is_wrapped_argument("regroup", type(self))
        # Under its own name, since a wrapped class's `save_hyperparameters` reads this frame too.
        regroup, _ = share_option("regroup", type(self), given, args)
        super().__init__(*args, **kwargs, **({"regroup": given} if is_passed_on and given is not None else {}))
        if is_passed_on:
            return
        if given is not None and not isinstance(given, bool):
            raise ValueError(f"regroup must be True or False, but is {given!r}.")
        self._was_given_regroup = bool(given)
        is_taken = hasattr(type(self), "regroup") or hasattr(self, "regroup")
        if not is_taken and (given is not None or not is_used_by(type(self).__mro__, "regroup")):
            self.regroup, self._is_regroup_ours = bool(given), True

    def _regroups(self) -> bool:
        own = getattr(self, "regroup", None) if self._is_regroup_ours else None
        return own if isinstance(own, bool) else self._was_given_regroup

    def _set_up_loss(self) -> None:
        super()._set_up_loss()
        if self._regroups():
            self._check_regrouping()
        elif vars(self).get("regroup") is True and not (self._is_regroup_ours or self._was_given_regroup):
            warnings.warn(
                f"{type(self).__name__} uses the name `regroup` itself, so it is not read as the mixin's option. To "
                "regroup windows by length, pass regroup=True to the mixin's `__init__`, and rename any argument of "
                "that name in a class behind the mixin.",
                stacklevel=1,
            )

    def _check_regrouping(self) -> None:
        if self._whole_loss() is not None:
            raise ValueError(
                "regroup=True would change the order of the rows that `window_loss` gets, and the padding that "
                "`row_features` sees. With WindowLossMixin, leave regroup off."
            )


def padded_part(given: Any, batch: Mapping[str, Any], targets: Targets, lengths: Tensor | None = None) -> PaddedPart:
    """``batch`` is the mapping of the ``given`` token batch. ``lengths`` are for an objective that changes its rows."""
    mask, shape = batch.get("attention_mask"), targets.ids.shape
    if mask is None:
        advice = "Packed rows have no padding to save, so" if batch.get("position_ids") is not None else "Add one, or"
        raise ValueError(
            f"regroup=True finds the padding by `attention_mask`, and the batch has none. {advice} leave regroup off."
        )
    shared = [
        batch[key] for key in _MAY_BE_SHARED if getattr(batch.get(key), "shape", None) in (shape[1:], (1, shape[1]))
    ]
    for key in ("attention_mask", "input_ids", *_MAY_BE_SHARED):
        values = batch.get(key)
        if isinstance(values, Tensor) and values.shape != shape and not any(values is own for own in shared):
            raise ValueError(
                f"regroup=True trims a row's entries together, so `{key}` must have the labels' shape, {tuple(shape)}, "
                f"but has {tuple(values.shape)}. For an encoder and a decoder, or a mask of your own, leave "
                "regroup off."
            )
    # Labels that are aligned with the logits are scored even where the mask is 0.
    used = ((torch.as_tensor(mask, device=targets.ids.device) != 0) | targets.scored).cpu()
    known = [batch[key] for key in TOKEN_KEYS if isinstance(batch.get(key), Tensor)]
    width = shape[1] if lengths is None else max([1, *lengths.tolist()])
    lengths = torch.from_numpy(Spans.of(used).lengths) if lengths is None else lengths.cpu()
    return PaddedPart(given, used, lengths, targets.scored.sum(1).cpu(), len(used) * width, known, shared)
