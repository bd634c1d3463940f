"""Making what a caller gives safe to train on several times, and small enough to send."""

import copy
import random
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from lightning.pytorch import LightningModule
from torch import nn

from lit_loss.loops.attach import trainer_of
from lit_loss.verification.controls import undisturbed
from lit_loss.verification.rows import copied


def independent(make_module: Callable[[], nn.Module]) -> Callable[[], LightningModule]:
    """A maker whose modules share no weight with the caller's, since each takes a large step."""
    if isinstance(make_module, nn.Module) or not callable(make_module):
        raise TypeError(
            f"make_module must be a class or function that builds the module, not a {type(make_module).__name__}. "
            "For one that exists already, give `lambda: module`; it is copied."
        )
    with undisturbed():
        first, second = make_module(), make_module()
    if not hasattr(first, "automatic_optimization"):
        raise TypeError(f"make_module must return a LightningModule, but gave a {type(first).__name__}.")
    checked = cast(Callable[[], LightningModule], make_module)  # of either Lightning package
    return checked if _storages(first).isdisjoint(_storages(second)) else partial(_copy_of, checked)


def sampled_rows(dataset: Any, count: int, seed: int) -> list[Any]:
    """Rows drawn at random, since neighbours in a sorted dataset are alike. A small dataset's rows are repeated."""
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__") or not len(dataset):
        raise ValueError(f"The dataset must have rows that can be indexed, as a list has, but is {dataset!r:.80}.")
    rng, indices = random.Random(seed), list[int]()
    while len(indices) < count:
        indices += rng.sample(range(len(dataset)), min(count - len(indices), len(dataset)))
    with undisturbed():
        return copied([dataset[index] for index in indices])


def _storages(module: nn.Module) -> set[int]:
    tensors = (*module.parameters(), *module.buffers())
    return {id(module)} | {t.data_ptr() or id(t) for t in tensors if not (t.is_sparse or nn.parameter.is_lazy(t))}


def _copy_of(make_module: Callable[[], LightningModule]) -> LightningModule:
    module = make_module()
    return copy.deepcopy(module, {id(trainer_of(module)): None})
