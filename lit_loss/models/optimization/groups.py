"""Which parameters are decayed."""

from typing import Any

from torch import nn

Groups = list[dict[str, Any]]


def decay_groups(module: nn.Module) -> Groups:
    """The trained matrices, whatever module holds them, and then all other trained parameters, without decay."""
    matrices = {
        id(parameter)
        for holder in module.modules()
        for name, parameter in holder.named_parameters(recurse=False)
        if _is_matrix(holder, name, parameter)
    }
    return _split(module, matrices)


def released_groups(module: nn.Module) -> Groups:
    """The groups of version 0.1.0, which missed the matrices of other layers, such as GPT-2's and experts'."""
    return _split(module, {id(m.weight) for m in module.modules() if isinstance(m, nn.Linear | nn.Embedding)})


def _is_matrix(holder: nn.Module, name: str, parameter: nn.Parameter) -> bool:
    """Biases and norms' gains are none, even where those of all experts or heads are stacked in one tensor."""
    if isinstance(holder, nn.Linear | nn.Embedding) and name == "weight":
        return True
    shape = getattr(parameter, "ds_shape", parameter.shape)  # ZeRO-3 empties a parameter, and notes its shape there
    is_vector = sum(size > 1 for size in shape) < 2 and not (len(shape) > 1 and name == "weight")
    return not (is_vector or "bias" in name or type(holder).__name__.endswith("Norm"))


def _split(module: nn.Module, matrices: set[int]) -> Groups:
    trained = [p for p in module.parameters() if p.requires_grad]
    groups: Groups = [
        {"params": [p for p in trained if id(p) in matrices]},
        {"params": [p for p in trained if id(p) not in matrices], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]  # DeepSpeed drops empty ones behind the scheduler's back
