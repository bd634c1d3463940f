"""The sources that a DataModule was given: one, or a mix of several with weights."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import PurePath
from typing import Any

from lit_loss.data.files.locations import File
from lit_loss.data.splits import SPLITS

MAX_PASSES = 10_000

_PREFIXES = {"train": "", "val": "val_", "test": "test_"}
DATA_KEYS = [f"{prefix}{kind}" for prefix in _PREFIXES.values() for kind in ("path", "dataset")]
_ENTRY_KEYS = (*DATA_KEYS, "weight", "name", "columns")


@dataclass
class Location:
    """Where one split's records are."""

    paths: str | list[str] | None
    dataset: Any
    argument: str  # the name under which a dataset was given

    def __str__(self) -> str:
        paths = [self.paths] if isinstance(self.paths, str) else self.paths or []
        return ", ".join(File(path).name for path in paths) or self.argument


@dataclass(eq=False)
class Ingredient:
    """A source of training data, with any held-out data of its own. Beside a mix, one may have held-out data alone."""

    name: str | None  # None outside a mix
    locations: dict[str, Location]
    columns: Mapping[str, str] | None
    weight: float | None = None


def ingredients_of(given: Mapping[str, Any], mix: Any, columns: Mapping[str, str] | None) -> list[Ingredient]:
    """``given`` holds the DataModule's own ``path``, ``val_dataset`` and so on."""
    own = _locations(given)
    if mix is None:
        return [Ingredient(None, own, columns)]
    if "train" in own:
        raise ValueError("Give mix, or path or dataset, not both. To drop a config's own, add --data.path=null.")
    if isinstance(mix, str) or not isinstance(mix, Sequence) or not mix:
        raise ValueError(f"mix must be a list such as [{{path: a.csv, weight: 3}}, ...], but is {mix!r:.60}.")
    ingredients = [_entry(entry, number, columns) for number, entry in enumerate(mix, start=1)]
    if len({ingredient.weight is None for ingredient in ingredients}) > 1:
        raise ValueError("Give every source of the mix a weight, or none.")
    for split, location in own.items():
        ingredients.append(Ingredient(location.argument.replace("dataset", "data"), {split: location}, columns))
    names = [ingredient.name for ingredient in ingredients]
    for number, ingredient in enumerate(ingredients, start=1):
        ingredient.name = ingredient.name if names.count(ingredient.name) == 1 else f"{ingredient.name}_{number}"
    return ingredients


def passes_of(ingredients: Sequence[Ingredient], documents: Sequence[int]) -> list[float]:
    """How often an epoch goes through each source, for its weight to hold and every document to come at least once."""
    weights = [ingredient.weight or size for ingredient, size in zip(ingredients, documents, strict=True)]
    longest = max(size / weight for size, weight in zip(documents, weights, strict=True))
    passes = [max(longest * weight / size, 1.0) for size, weight in zip(documents, weights, strict=True)]
    if (most := max(passes)) > MAX_PASSES:
        raise ValueError(
            f"By its weight, an epoch would go through {ingredients[passes.index(most)].name} {most:,.0f} "
            f"times, and the limit is {MAX_PASSES:,}. Lower its weight, or set streaming=True."
        )
    return passes


def as_strings(paths: Any) -> Any:
    """A checkpoint that holds a Path cannot be loaded with ``weights_only``."""
    if paths is None:
        return None
    return [str(path) for path in paths] if isinstance(paths, list | tuple) else str(paths)


def as_plain_values(given: Any) -> Any:
    """Names, paths and settings as a checkpoint can hold them, or None if they include records or other objects."""
    try:
        return _plain(given, is_dataset=False)
    except TypeError:
        return None


def _plain(value: Any, *, is_dataset: bool) -> Any:
    if isinstance(value, PurePath):
        return str(value)
    if type(value) is dict:
        return {key: _plain(part, is_dataset=str(key).endswith("dataset")) for key, part in value.items()}
    if isinstance(value, list | tuple) and not is_dataset:
        return [_plain(part, is_dataset=False) for part in value]
    if value is None or type(value) in (str, int, float, bool):
        return value
    raise TypeError


def _locations(given: Mapping[str, Any]) -> dict[str, Location]:
    locations = {}
    for split in SPLITS:
        path, dataset = (f"{_PREFIXES[split]}{kind}" for kind in ("path", "dataset"))
        if given.get(path) is not None and given.get(dataset) is not None:
            raise ValueError(f"Give {path} or {dataset}, not both. To drop a config's own, add --data.{path}=null.")
        if given.get(path) is not None or given.get(dataset) is not None:
            locations[split] = Location(as_strings(given.get(path)), given.get(dataset), dataset)
    return locations


def _entry(entry: Any, number: int, columns: Mapping[str, str] | None) -> Ingredient:
    entry = entry if isinstance(entry, Mapping) else {"path": entry}
    if unknown := [key for key in entry if key not in _ENTRY_KEYS]:
        raise ValueError(
            f"Source {number} of the mix has the key {unknown[0]!r}. It may have {', '.join(_ENTRY_KEYS)}."
        )
    locations, weight = _locations(entry), entry.get("weight")
    for location in locations.values():
        location.argument += f" of source {number}"
    if "train" not in locations:
        raise ValueError(f"Source {number} of the mix needs a path or a dataset.")
    if weight is not None and not (isinstance(weight, Real) and 0 < float(weight) < math.inf):
        raise ValueError(f"The weight of source {number} of the mix must be a number above 0, but is {weight!r}.")
    name = str(entry.get("name") or _default_name(locations["train"]) or f"source_{number}")
    return Ingredient(name, locations, entry.get("columns", columns), None if weight is None else float(weight))


def _default_name(location: Location) -> str:
    """The first file's name without its endings, or a dataset's without its owner."""
    named = location.paths or location.dataset
    named = named[0] if location.paths and isinstance(named, list) else named
    named = named.get("path") if isinstance(named, Mapping) else named
    if not isinstance(named, str):
        return ""
    parts = reversed(PurePath(File(named).name).parts)
    stems = (re.sub(r"[^\w-]+", "_", part.split(".")[0]).strip("_") for part in parts)
    return next(filter(None, stems), "")
