"""Keeping ranks in step when only some of their microbatches have images, video or sound.

DeepSpeed and FSDP2 communicate in each layer that runs, so a rank may not skip the vision tower while another runs it.
A microbatch without media therefore borrows the rows of one that has some, and their outputs are dropped.
Some models also call a layer once for each image. No input says so, so the ranks compare their calls as they go.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from lit_loss.models.hugging_face.inputs import ROW_KEYS, is_per_token
from lit_loss.parallel.placement import is_sharded
from lit_loss.window.prepare import Window
from lit_loss.window.ranks import Ranks

_ADVICE = "Give the ranks' microbatches the same kinds of input, or use exact_ddp, whose ranks may differ."


def media_in(inputs: Mapping[str, Any]) -> frozenset[str]:
    """The names of the inputs that are not the tokens' own, such as ``pixel_values``."""
    ids = inputs["input_ids"]
    return frozenset(name for name in inputs if name not in ROW_KEYS and not is_per_token(name, inputs[name], ids))


@dataclass(frozen=True)
class WindowMedia:
    """What all ranks know of a window's media."""

    has_any: bool = False
    borrowed_rows: Mapping[str, Any] | None = None  # for the microbatches without media, if a rank will need them


def agree_on_media(microbatches: Sequence[Mapping[str, Any]], window: Window) -> WindowMedia:
    """The rows to borrow are those of the window's smallest microbatch with media. All ranks must call it."""
    by_rank = window.gather([(media_in(one), one["input_ids"].numel(), _can_join(one)) for one in microbatches])
    if all(len({media for media, _, _ in together}) == 1 for together in zip(*by_rank, strict=False)):
        return WindowMedia(any(media for entries in by_rank for media, _, _ in entries))
    everyone = [(*entry, rank, index) for rank, entries in enumerate(by_rank) for index, entry in enumerate(entries)]
    kinds = sorted({tuple(sorted(media)) for media, *_ in everyone})
    if len(kinds) > 2 or kinds[0] or not all(can_join for _, _, can_join, *_ in everyone):
        raise ValueError(
            f"The ranks' microbatches have the inputs {' and '.join(str(list(kind)) for kind in kinds)} beside their "
            f"tokens, so they would run different layers, which this engine does not allow. {_ADVICE}"
        )
    _, lender, index = min((size, rank, index) for media, size, _, rank, index in everyone if media)
    return WindowMedia(True, window.gather(dict(microbatches[index]) if window.rank == lender else None)[lender])


def with_borrowed_rows(own: Mapping[str, Any], borrowed: Mapping[str, Any]) -> dict[str, Any]:
    """One batch of our rows and then the borrowed ones, padded on the right. All its media are the borrowed rows'."""
    parts = (own, borrowed)
    width = max(part["input_ids"].shape[1] for part in parts)

    def entry(part: Mapping[str, Any], name: str) -> Tensor:
        ids = part["input_ids"]
        defaults = {"attention_mask": torch.ones_like(ids), "position_ids": torch.ones_like(ids).cumsum(1) - 1}
        values = part.get(name, defaults.get(name, torch.zeros_like(ids, dtype=torch.bool)))
        return F.pad(values.expand_as(ids), (0, width - ids.shape[1]))

    names = {*own, *borrowed, "attention_mask"} - media_in(borrowed)
    return {**borrowed, **{name: torch.cat([entry(part, name) for part in parts]) for name in names}}


@contextmanager
def comparing_calls(net: nn.Module, ranks: Ranks) -> Iterator[None]:
    """Inside, all ranks raise before they would gather the weights of different layers, and wait for ever."""

    @torch.compiler.disable
    def compare(name: str, *_: Any) -> None:
        if len(names := sorted(set(ranks.gather("comparing the layers that run", lambda: name)))) > 1:
            raise ValueError(
                f"One rank is about to run {names[0]} and another {names[1]}, which this engine does not allow. The "
                "usual cause is a model that calls a layer once for each image. Give the ranks' microbatches equally "
                "many images, or use exact_ddp, whose ranks may differ."
            )

    # ZeRO-3 may prefetch weights when any layer starts, even one that has none.
    is_zero_3 = is_sharded(net) and not any(isinstance(p, DTensor) for p in net.parameters())
    with ExitStack() as hooks:
        for name, layer in _outer_layers(net):
            if is_zero_3 or isinstance(layer, FSDPModule):
                hooks.enter_context(layer.register_forward_pre_hook(partial(compare, name), prepend=True))
        yield


def _outer_layers(parent: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Those outside any stack of layers, and the first of each stack, since the rest of it follows alike."""
    for name, child in parent.named_children():
        if isinstance(child, nn.ModuleList):
            yield from ((f"{prefix}{name}.0", first) for first in child[:1])
        else:
            yield prefix + name, child
            yield from _outer_layers(child, f"{prefix}{name}.")


def _can_join(inputs: Mapping[str, Any]) -> bool:
    """False for a whole attention mask, and for cross-attention, where each row must bring its own images."""
    media = media_in(inputs)
    return all(value.ndim <= 2 for name, value in inputs.items() if name not in media)
