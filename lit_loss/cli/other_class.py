"""What happens when the user names another model class than the one that saved the checkpoint."""

import inspect
import pkgutil
import shlex
from collections.abc import Mapping
from typing import Any

from lit_loss.cli.named_code import CLASS_KEY, parameters_of
from lit_loss.models.pretrained import PretrainedModule


def arguments_for(named: str, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Those that the ``named`` class takes, less the options of a mixin that it lacks, which may mean another thing."""
    new, old = _lineage(named), _lineage(saved[CLASS_KEY])
    if new == old:
        return dict(saved)
    lacking = [kind for kind in old if kind not in new and kind.__module__.startswith("lit_loss.mixins.")]
    of_other_loss = {name for kind in lacking if "__init__" in vars(kind) for name in _listed(kind)} - _listed(new[0])
    taken = {parameter.name for parameter in parameters_of(new[0])} - of_other_loss
    return {CLASS_KEY: named} | {name: value for name, value in saved.items() if name in taken}


def check_resumable(path: Any, named: str, saved: str) -> None:
    """Only the saved class may resume, or a subclass that adds none of ours, since those bring another loss."""
    new, old = _lineage(named), _lineage(saved)
    if old[0] in new and not any(kind.__module__.startswith("lit_loss.") for kind in new if kind not in old):
        return
    if PretrainedModule in new and PretrainedModule in old:
        start = (
            f"run `lit-loss export --ckpt_path {shlex.quote(str(path))} --output DIR`, "
            "and give `--model.model_name DIR` in place of --ckpt_path"
        )
    else:
        start = "load them with `load_state_dict` in Python, and fit without a checkpoint"
    raise ValueError(
        f"{path} was saved by {saved}, so {named} cannot resume its steps, optimizer and schedule. To start a new "
        f"stage from its weights, {start}. To resume, use the config.yaml that its run saved, and name no other class."
    )


def _lineage(name: str) -> tuple[Any, ...]:
    """A class and its bases, or a function that builds a module. The name must be one that may be imported."""
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"The model's class {name} cannot be imported: {error}.") from None
    return getattr(found, "__mro__", (found,))


def _listed(kind: Any) -> set[str]:
    """A constructor's own parameters, without those behind ``**kwargs``."""
    return set(inspect.signature(kind.__init__).parameters)
