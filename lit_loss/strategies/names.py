"""The ``exact_`` names, in the strategy registry of each Lightning package."""

import logging
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from lightning_utilities.core import rank_zero

from lit_loss.loops.compat.packages import STANDALONE
from lit_loss.loops.compat.versions import check_version


def register(package: Any, ddp: Callable, deepspeed: Callable, model_parallel: Callable) -> None:
    """Give each of Lightning's DDP and DeepSpeed names an ``exact_`` twin with the same arguments, and FSDP2 a name."""
    stock = package.strategies
    twins, registry = {stock.DDPStrategy: ddp, stock.DeepSpeedStrategy: deepspeed}, stock.StrategyRegistry
    for name, entry in list(registry.items()):
        if entry["strategy"] in twins:
            description = f"{entry['description']}, exact for any split"
            registry.register(f"exact_{name}", twins[entry["strategy"]], description, True, **entry["init_params"])
    registry.register("exact_fsdp", model_parallel, "FSDP2 over all ranks, exact for any split", override=True)


def register_with_standalone() -> None:
    """Now, or when the user imports ``pytorch_lightning``.

    We never import it unasked: that takes time, may fail, and redirects Lightning's messages to another logger.
    """
    if sys.modules.get(STANDALONE) is None:
        sys.meta_path.insert(0, _StandaloneFinder())
        return
    imported = list(sys.modules)
    if imported.index("lit_loss") < imported.index("lightning"):  # so our own import has redirected them
        rank_zero.log = logging.getLogger(f"{STANDALONE}.utilities.rank_zero")
    _register_standalone(sys.modules[STANDALONE])


def _register_standalone(package: Any) -> None:
    def refuse(**options: Any) -> None:
        check_version(package)

    try:
        check_version(package)
    except RuntimeError:  # which is no error until the user selects one of our names
        if hasattr(getattr(package, "strategies", None), "StrategyRegistry"):
            register(package, refuse, refuse, refuse)
    else:
        import_module("lit_loss.strategies.standalone")


class _StandaloneFinder:
    """Finds ``pytorch_lightning`` where Python would, and registers the names once it has been imported."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != STANDALONE:
            return None
        others = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _RegisteringLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _RegisteringLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _register_standalone(module)
