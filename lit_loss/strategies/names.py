"""The ``exact_`` names, in the strategy registry of each Lightning package."""

import logging
import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from lightning_utilities.core import rank_zero
from wrapt import register_post_import_hook

from lit_loss.loops.compat.packages import STANDALONE
from lit_loss.loops.compat.versions import check_version


def register(package: ModuleType, ddp: Callable, deepspeed: Callable, model_parallel: Callable) -> None:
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
    imported = list(sys.modules)
    if sys.modules.get(STANDALONE) is not None and imported.index("lit_loss") < imported.index("lightning"):
        rank_zero.log = logging.getLogger(f"{STANDALONE}.utilities.rank_zero")  # our own import has redirected them
    register_post_import_hook(_register_standalone, STANDALONE)


def _register_standalone(package: ModuleType) -> None:
    def refuse(**options: Any) -> None:
        check_version(package)

    try:
        check_version(package)
    except RuntimeError:  # which is no error until the user selects one of our names
        if hasattr(getattr(package, "strategies", None), "StrategyRegistry"):
            register(package, refuse, refuse, refuse)
    else:
        import_module("lit_loss.strategies.standalone")
