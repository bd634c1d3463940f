"""Which documents are held out, such that neither they nor a copy of one is trained on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lit_loss.data.orders import shuffled_range

SPLITS = ("train", "val", "test")
_TRAIN, _GIVEN, _UNDECIDED = 0, len(SPLITS), -1  # beside each split's index: held out in data of the user's own
_DOCUMENTS_AT_ONCE = 1 << 12


@dataclass
class Draw:
    """How one source's documents are split."""

    splits: np.ndarray  # each one's index in SPLITS
    is_copy: np.ndarray  # of a document that belongs to another split, so it is left out

    @classmethod
    def of(cls, name: str, documents: int, shares: Mapping[str, float]) -> "Draw":
        """The same in every run, whatever its seed."""
        sizes = [max(round(share * documents), 1) if share else 0 for share in shares.values()]
        if sum(sizes) >= documents:
            raise ValueError(
                f"{name} has {documents} documents, too few to hold some out. "
                "Give val_path and test_path, or set val_fraction and test_fraction to 0."
            )
        drawn = shuffled_range(documents, np.random.RandomState(0))[: sum(sizes)].copy()
        splits = np.zeros(documents, np.int8)
        splits[drawn] = np.repeat(np.array([*map(SPLITS.index, shares)], np.int8), sizes)
        return cls(splits, np.zeros(documents, bool))

    def kept(self, split: str) -> np.ndarray:
        return (self.splits == SPLITS.index(split)) & ~self.is_copy

    def copies(self, split: str) -> np.ndarray:
        return (self.splits == SPLITS.index(split)) & self.is_copy


def separate_copies(draws: Sequence[Draw], digests: Sequence[np.ndarray], given: Sequence[np.ndarray]) -> bool:
    """Mark the copies that stand in another split than their first does. ``given`` data is held out whole.

    Going by the first copy holds out the usual share of distinct documents, however often they repeat. Returns whether
    given data is still trained on, which it is only if nothing else would be left.
    """
    drawn = [digest[draw.splits != _TRAIN] for draw, digest in zip(draws, digests, strict=True)]
    watched = np.unique(np.concatenate([*drawn, *given]))
    del drawn
    if not len(watched):
        return False
    owners = np.full(len(watched), _UNDECIDED, np.int8)
    for digest in given:
        owners[np.searchsorted(watched, digest)] = _GIVEN

    def occurrences() -> Iterator[tuple[Draw, np.ndarray, np.ndarray]]:
        """The documents that are watched, a few at a time and in order, with their places in ``watched``."""
        for draw, digest in zip(draws, digests, strict=True):
            for first in range(0, len(digest), _DOCUMENTS_AT_ONCE):
                chunk = digest[first : first + _DOCUMENTS_AT_ONCE]
                places = np.searchsorted(watched, chunk).clip(max=len(watched) - 1)
                found = np.flatnonzero(watched[places] == chunk)
                yield draw, first + found, places[found]

    def mark() -> None:
        for draw, documents, places in occurrences():
            draw.is_copy[documents] = draw.splits[documents] != owners[places]

    for draw, documents, places in occurrences():
        places, firsts = np.unique(places, return_index=True)
        is_new = owners[places] == _UNDECIDED
        owners[places[is_new]] = draw.splits[documents[firsts[is_new]]]
    mark()
    # A small split may have drawn nothing but later copies. It takes one of them over, rather than end up empty.
    for draw, digest in zip(draws, digests, strict=True):
        for split in SPLITS[1:]:
            places = np.searchsorted(watched, digest[draw.copies(split)] if not draw.kept(split).any() else digest[:0])
            if (trained := places[owners[places] == _TRAIN]).size:
                owners[trained[0]] = SPLITS.index(split)
                mark()
    if any(draw.kept("train").any() for draw in draws):
        return False
    is_given_trained = False
    for draw, documents, places in occurrences():
        trained = places[draw.splits[documents] == _TRAIN]
        is_given_trained |= bool((owners[trained] == _GIVEN).any())
        owners[trained] = _TRAIN
    mark()
    return is_given_trained
