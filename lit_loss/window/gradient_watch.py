"""Telling what a user's step does to the gradients under manual optimization, without waiting for the device."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from lit_loss.patches import require
from lit_loss.window.sums import to_host


class GradientWatch:
    """Follows a module's gradients through one window. Parameters go by their names."""

    def __init__(self, module: nn.Module) -> None:
        self.parameters = dict(module.named_parameters())
        self.unaveraged: set[str] = set()  # those that a backward pass has reached since the last average
        self._foreign: list[str] = []
        self._is_in_pass, self._passes = False, 0
        self._last_pass: dict[str, int] = {}  # that has reached each
        self._known = set(self._present())
        self._norms: dict[str, Tensor] = {}  # after the last pass
        self._edits: list[tuple[int, list[str], Tensor]] = []  # before which pass, and whether each had changed

    @contextmanager
    def during_step(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, parameter in self.parameters.items():
                if parameter.is_floating_point() or parameter.is_complex():
                    trains = parameter.requires_grad  # the step may unfreeze it, and only then would torch allow a hook
                    hook = partial(self._note_reached, name)
                    hooks.enter_context(parameter.requires_grad_().register_post_accumulate_grad_hook(hook))
                    parameter.requires_grad_(trains)
            yield

    @contextmanager
    def backward_pass(self) -> Iterator[None]:
        self._is_in_pass = True
        try:
            yield
        finally:
            self._is_in_pass = False
        self._passes += 1
        self._known = set(self._present())

    def note_average(self) -> None:
        """The average also gives this rank the gradients of parameters that only others have used."""
        self.unaveraged, self._known = set(), set(self._present())

    def foreign(self) -> list[str]:
        """Those that got a gradient outside :meth:`backward_pass`, by another backward pass or by assignment."""
        return self._foreign + [name for name in self._present() if name not in self._known]

    def sparse(self) -> set[str]:
        return {name for name, gradient in self._present().items() if gradient.is_sparse}

    def note_values(self) -> None:
        """By their norms, since a change through ``.data`` leaves no other trace."""
        self._norms = _norms(self._present())

    def compare_values(self) -> None:
        """Note which gradients are no longer as :meth:`note_values` found them."""
        if self._norms:
            now = _norms(self._present())
            before = torch.stack(list(self._norms.values()))
            after = torch.stack([now[name] if name in now else norm * 0 for name, norm in self._norms.items()])
            self._edits.append((self._passes, list(self._norms), (before != after) & ~before.isnan()))

    def edited_too_early(self) -> list[str]:
        """Those that were changed and then added to. This reads from the device."""
        flags = to_host([has_changed for _, _, has_changed in self._edits])
        return [
            name
            for (number, names, _), have_changed in zip(self._edits, flags, strict=True)
            for name, has_changed in zip(names, have_changed.tolist(), strict=True)
            if has_changed and self._last_pass.get(name, -1) >= number
        ]

    def _note_reached(self, name: str, _: Tensor) -> None:
        if self._is_in_pass:
            self.unaveraged.add(name)
            self._last_pass[name] = self._passes
        else:
            self._foreign.append(name)

    def _present(self) -> dict[str, Tensor]:
        return {name: parameter.grad for name, parameter in self.parameters.items() if parameter.grad is not None}


def _norms(gradients: dict[str, Tensor]) -> dict[str, Tensor]:
    values = [g.coalesce().values() if g.is_sparse else g.detach() for g in gradients.values()]
    return dict(zip(gradients, require(torch, "_foreach_norm")(values) if values else (), strict=True))
