"""Several optimizers as one, so that Lightning, the engines and the loss scaler all see one step for each update."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

Group = dict[str, Any]

# In each group: the index of its optimizer. Groups are copied, saved and assigned back, and this travels with them.
OWNER_KEY = "optimizer_index"
_OTHERS_KEY = "of_optimizers"  # in a saved state: what each optimizer keeps beside its parameters' entries


class JointOptimizer(Optimizer):
    """Shows the groups and the state of ``optimizers``, which keep both, and steps them in turn.

    A scheduler stays attached to its own optimizer. A saved state has the form of a single optimizer's.
    """

    def __init__(self, optimizers: Sequence[Optimizer], names: Mapping[int, str]) -> None:
        """``names`` are the parameters', by their ids."""
        if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in optimizers):
            raise ValueError(
                "LBFGS evaluates the loss again as it moves its weights, so it cannot share one gradient with other "
                "optimizers. Give it all the parameters, or choose another optimizer in its place."
            )
        owners: dict[int, int] = {}
        for index, optimizer in enumerate(optimizers):
            for key in map(id, _parameters(optimizer)):
                if (first := owners.setdefault(key, index)) != index:
                    raise ValueError(
                        f"{names.get(key, 'A parameter')} is in optimizer {first} ({type(optimizers[first]).__name__}) "
                        f"and in optimizer {index} ({type(optimizer).__name__}), so each update would move it twice. "
                        "Give it to one of them."
                    )
        self.__setstate__({"optimizers": tuple(optimizers), "defaults": {}})  # `__init__` would make groups of its own

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizers": self.optimizers, "defaults": self.defaults}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.optimizers: tuple[Optimizer, ...] = state["optimizers"]
        # Lightning looks for this method, with which ZeroRedundancyOptimizer collects its state on the first rank.
        if sharded := [each for each in self.optimizers if hasattr(each, "consolidate_state_dict")]:
            self.consolidate_state_dict = partial(_consolidate, sharded)

    @property
    def param_groups(self) -> list[Group]:
        for index, optimizer in enumerate(self.optimizers):
            for group in optimizer.param_groups:
                group[OWNER_KEY] = index
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        """ZeRO steps one group at a time in this way, and the fine-tuning callbacks restore theirs."""
        last = len(self.optimizers) - 1
        for index, optimizer in enumerate(self.optimizers):
            optimizer.param_groups = [group for group in groups if group.get(OWNER_KEY, last) == index]

    @property
    def state(self) -> MutableMapping[Any, Any]:  # type: ignore[override]
        return _JointState(self.optimizers)

    def add_param_group(self, param_group: Group) -> None:
        """The last optimizer takes it."""
        given = param_group["params"]
        given = given if isinstance(given, Tensor | set) else list(given)
        added = {id(p[1] if isinstance(p, tuple) else p) for p in ([given] if isinstance(given, Tensor) else given)}
        if not added.isdisjoint(map(id, _parameters(self))):
            raise ValueError("The new group has a parameter that one of the optimizers holds already. Leave it out.")
        param_group["params"] = given
        self.optimizers[-1].add_param_group(param_group)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad(*args, **kwargs)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for optimizer in self.optimizers:
            if any(group["params"] for group in optimizer.param_groups):  # ZeRO empties all but one group
                optimizer.step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        state: dict[int, Any] = {}
        groups, others, count = [], [], 0
        for index, optimizer in enumerate(self.optimizers):
            saved = dict(optimizer.state_dict())
            own_groups, own_state = saved.pop("param_groups"), saved.pop("state")
            keys = _numbered(own_groups, count)
            count += len(keys)
            state |= {keys[key]: entries for key, entries in own_state.items() if key in keys}
            groups += [g | {"params": [keys[key] for key in g["params"]], OWNER_KEY: index} for g in own_groups]
            loose = {key: value for key, value in own_state.items() if key not in keys}
            others.append(saved | ({"state": loose} if loose else {}))
        return {"state": state, "param_groups": groups} | ({_OTHERS_KEY: others} if any(others) else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, separate_states(state_dict, self), strict=True):
            optimizer.load_state_dict(saved)


def separate(optimizer: Optimizer) -> tuple[Optimizer, ...]:
    """The optimizers that ``configure_optimizers`` returned."""
    return optimizer.optimizers if isinstance(optimizer, JointOptimizer) else (optimizer,)


def separate_states(saved: dict[str, Any], optimizer: Optimizer) -> list[dict[str, Any]]:
    """A saved state for each of :func:`separate`'s optimizers. Raises if the checkpoint has another number of them."""
    count = len(separate(optimizer))
    saved_count = 1 + max((group.get(OWNER_KEY, 0) for group in saved.get("param_groups", ())), default=0)
    if saved_count != count:
        raise ValueError(
            f"The run that saved this checkpoint stepped {saved_count} optimizer(s) in an update, but this one has "
            f"{count}. Give the optimizers of that run, or start a new run from the checkpoint's weights."
        )
    if count == 1:
        return [saved]
    states = []
    for index, others in enumerate(saved.get(_OTHERS_KEY, [{}] * count)):
        groups = [group for group in saved["param_groups"] if group[OWNER_KEY] == index]
        keys = _numbered(groups, 0)
        state = {keys[key]: entries for key, entries in saved["state"].items() if key in keys}
        groups = [group | {"params": [keys[key] for key in group["params"]]} for group in groups]
        states.append(others | {"state": state | others.get("state", {}), "param_groups": groups})
    return states


class _JointState(MutableMapping[Any, Any]):
    """Each parameter's entry is read from, and written to, the optimizer that holds it."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers

    def __getitem__(self, key: Any) -> Any:
        return self._state_with(key)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._state_with(key)[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._state_with(key)[key]

    def __contains__(self, key: Any) -> bool:
        return any(key in optimizer.state for optimizer in self._optimizers)

    def __iter__(self) -> Iterator[Any]:
        return (key for optimizer in self._optimizers for key in optimizer.state)

    def __len__(self) -> int:
        return sum(len(optimizer.state) for optimizer in self._optimizers)

    def _state_with(self, key: Any) -> dict[Any, Any]:
        for optimizer in self._optimizers:
            if key in optimizer.state:
                return optimizer.state
        for optimizer in self._optimizers:
            if any(parameter is key for parameter in _parameters(optimizer)):
                return optimizer.state
        raise KeyError(key)


def _parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _numbered(saved_groups: list[Group], start: int) -> dict[Any, int]:
    """New keys for the parameters, in their order."""
    keys = dict.fromkeys(key for group in saved_groups for key in group["params"])
    return {key: number for number, key in enumerate(keys, start)}


def _consolidate(optimizers: Sequence[Any]) -> None:
    for optimizer in optimizers:
        optimizer.consolidate_state_dict()
