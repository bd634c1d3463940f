"""Working out the layout of our own samplers from a checkpoint of format 1, whose position counts only batches."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from lit_loss.data.orders import Order
from lit_loss.loops.resume.batching import Batching


def released_batchings(
    position: dict[str, Any], now: Batching, order_of: Callable[[int | None], Order | None], *, has_global_batch: bool
) -> list[Batching]:
    """The layouts that explain the position. ``order_of`` gives the epoch's order for any ``max_tokens``."""
    digest, accumulation = position["order_digest"], position["accumulation"]

    def with_order(batching: Batching) -> Iterator[Batching]:
        order = order_of(batching.max_tokens)
        if order is not None and digest in (None, order.digest):
            yield replace(batching, items=len(order.items))

    def explains(batching: Batching) -> bool:
        has_accumulation = not batching.per_update or batching.rounds_for(batching.per_update) == accumulation
        return has_accumulation and batching.length == position["loader_length"]

    own = replace(now, ranks=position["world_size"], withheld=0)
    for stated in _stated(position["data_options"], own):
        if found := list(filter(explains, with_order(stated))):
            return found
    alike = list(with_order(own))
    found = list(filter(explains, alike))
    if has_global_batch:
        unpacked = with_order(replace(own, max_tokens=None)) if own.max_tokens and digest is not None else ()
        found += [sized for batching in (*alike, *unpacked) for sized in _with_each_global_batch(batching, position)]
    return found


def _stated(options: dict[str, Any], own: Batching) -> Iterator[Batching]:
    """The layout that a TextDataModule with these arguments had."""
    if not {"batch_size", "max_length", "packing"} <= set(options):
        return
    if options["packing"] and not options.get("global_batch_size"):
        room = options.get("max_tokens") or options["max_length"]
        per_update = (options.get("global_batch_tokens") or 0) // room
        yield replace(own, max_tokens=room, per_microbatch=1, per_update=per_update or None)
    else:
        rows = max(round(options["batch_size"]), 1)
        yield replace(own, max_tokens=None, per_microbatch=rows, per_update=options.get("global_batch_size"))


def _with_each_global_batch(batching: Batching, position: dict[str, Any]) -> Iterator[Batching]:
    """One layout for each size of an update that gives the epoch as many updates as it had."""
    microbatches = position["accumulation"] * batching.ranks
    updates = math.ceil(position["loader_length"] / position["accumulation"])
    for size in range(math.ceil(batching.items / updates), math.ceil(batching.items / max(updates - 1, 1))):
        per_microbatch = 1 if batching.max_tokens else math.ceil(size / microbatches)
        sized = replace(batching, per_microbatch=per_microbatch, per_update=size)
        if sized.rounds_for(size) == position["accumulation"]:
            yield sized
