"""Rows of tokens in batches, such that no row's result depends on its batch mates."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm

from lit_loss.mixins import MaskedDiffusionMixin
from lit_loss.models.hugging_face.batch_checks import lengths_that_change_a_row
from lit_loss.network.view import Network

Item = TypeVar("Item", bound=tuple[Any, ...])

_QUIET_SECONDS = 2  # short work shows no progress bar


class Batcher:
    """Puts rows of similar length together. Where the network would notice padding, they have the same length."""

    def __init__(self, module: nn.Module, size: int) -> None:
        self.size = size
        config = text_config_of(module)
        limits = [] if config is None else [limit for limit, _ in lengths_that_change_a_row(config)]
        sees_padding = isinstance(module, MaskedDiffusionMixin) and not Network(module).receives("attention_mask")
        self._longest_padded = 0 if sees_padding else min(limits, default=math.inf)

    def __call__(
        self,
        items: Iterable[Item],
        label: str,
        length_of: Callable[[Item], int],
        kind_of: Callable[[Item], int] = lambda _: 0,
    ) -> Iterator[list[Item]]:
        """Each distinct item once, in batches of one kind, and in an order that does not depend on the given one.

        Within a kind the longest come first, so that too large a batch fails at the start.
        """

        def group_of(item: Item) -> tuple[int, int]:
            return -kind_of(item), -length_of(item) * (length_of(item) > self._longest_padded)

        ordered = sorted(set(items), key=lambda item: (group_of(item), -length_of(item), item))
        with tqdm(desc=label, total=len(ordered), delay=_QUIET_SECONDS, leave=False) as bar:
            for _, members in groupby(ordered, group_of):
                group = list(members)
                for start in range(0, len(group), self.size):
                    yield (batch := group[start : start + self.size])
                    bar.update(len(batch))


def padded(rows: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
    """The ids and their attention mask, on the host. Padding repeats a row's first id, so it is never the mask id."""
    ids = pad_sequence([torch.tensor(row, device="cpu") for row in rows], batch_first=True, padding_value=-1)
    return torch.where(ids < 0, ids[:, :1], ids), (ids >= 0).long()


def text_config_of(module: nn.Module) -> Any:
    """The config of the Hugging Face model inside a module, or None."""
    configs: Iterator[Any] = (getattr(child, "config", None) for child in module.modules())
    return next((config.get_text_config() for config in configs if hasattr(config, "get_text_config")), None)
