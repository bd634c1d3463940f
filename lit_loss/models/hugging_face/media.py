"""Keeping ranks in step when only some of their microbatches have images, video or sound.

DeepSpeed and FSDP2 communicate in each layer that runs, so a rank may not skip the vision tower while another runs it.
A microbatch without media therefore borrows the rows of one that has some, and their outputs are dropped.
Some models also call a layer once for each image. No input says so, so the ranks compare their calls as they go.
"""

import zlib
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
from lit_loss.window.numbers import Maxima, Message, ranks_differ, to_compare
from lit_loss.window.prepare import Window, ranks_of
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
    ranks = ranks_of(window)
    sizes = [(one["input_ids"].numel(), index) for index, one in enumerate(microbatches) if media_in(one)]

    def describe() -> Message:
        return {
            "media": Maxima({(index, media_in(one)): () for index, one in enumerate(microbatches)}),
            "any": Maxima(cannot_join=(not all(map(_can_join, microbatches)),)),
            # One number that is largest on the first of the ranks with the smallest such microbatch.
            "lender": Maxima({"best": (-min(sizes)[0] * ranks.size - ranks.rank,)} if sizes else {}),
        }

    found = ranks.reduce("comparing the media", describe)
    if len({index for index, _ in found["media"]}) == len(found["media"]):  # side by side, the ranks have the same
        return WindowMedia(bool(found["lender"]))
    kinds = sorted({tuple(sorted(media)) for _, media in found["media"]})
    if len(kinds) > 2 or kinds[0] or found["any"]["cannot_join"][0]:
        raise ValueError(
            f"The ranks' microbatches have the inputs {' and '.join(str(list(kind)) for kind in kinds)} beside their "
            f"tokens, so they would run different layers, which this engine does not allow. {_ADVICE}"
        )
    lender = -found["lender"]["best"][0] % ranks.size
    return WindowMedia(True, ranks.lend(dict(microbatches[min(sizes)[1]]) if ranks.rank == lender else None, lender))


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
        digest = zlib.crc32(name.encode())
        found = ranks.reduce("comparing the layers that run", lambda: {"layer": Maxima(digests=to_compare(digest))})
        if ranks_differ(found["layer"]["digests"]):
            names = sorted(set(ranks.gather("naming the layers that run", lambda: name)))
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
