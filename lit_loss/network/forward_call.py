"""Which keys of a batch go to a module's ``forward``."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from lit_loss.functional.targets import LOSS_KEYS


class ForwardCall:
    """A signature, read once: doing so inside the step would break ``torch.compile``.

    ``further`` are the only keys that the ``**kwargs`` of ``forward`` take, where those are known.
    """

    _further: Collection[str] | None = None

    def __init__(self, forward: Callable[..., Any], further: Collection[str] | None = None) -> None:
        parameters = list(inspect.signature(forward).parameters.values())
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        positional = [p for p in parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
        self.names = tuple(p.name for p in named if p.kind != p.POSITIONAL_ONLY)
        self.required = tuple(p.name for p in named if p.default is p.empty)
        self._takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self._further = further
        self._first = positional[0].name if positional else None

    def takes(self, key: str) -> bool:
        """Whether this key of a batch would reach ``forward``."""
        is_further = key not in LOSS_KEYS if self._further is None else key in self._further
        return key in self.names or (self._takes_any and is_further)

    def arguments(self, batch: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Every key that ``forward`` names; with ``**kwargs``, also all that are not the loss's own.

        If ``forward`` has another name for ``input_ids``, they go first.
        """
        kwargs = {key: batch[key] for key in batch if self.takes(key)}
        args: tuple[Any, ...] = ()
        if "input_ids" in batch and "input_ids" not in self.names and self._first not in (None, *kwargs):
            kwargs.pop("input_ids", None)
            args = (batch["input_ids"],)
        missing = [name for name in self.required if name not in kwargs and not (args and name == self._first)]
        if missing or not (args or kwargs):
            wanted = missing[0] if missing else "input_ids"
            alias = " (or `input_ids`)" if wanted == self._first != "input_ids" else ""
            raise ValueError(
                f"The batch has no `{wanted}`{alias} for `forward`; its keys are {list(batch)}. "
                "Add it, rename it in `token_batch`, or call the model yourself in `token_logits`."
            )
        return args, kwargs
