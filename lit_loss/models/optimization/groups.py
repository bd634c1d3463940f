"""Which parameters are decayed, and which are Muon's."""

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


def muon_groups(module: nn.Module) -> tuple[Groups, Groups]:
    """The hidden layers' matrices, and the groups of all else. torch's Muon takes two dimensions, and no stacks."""
    groups, outer = decay_groups(module), _outer_parameters(module)
    matrices = [p for group in groups if "weight_decay" not in group for p in group["params"]]
    hidden = {id(p): p for p in matrices if p.ndim == 2 and min(p.shape) > 1 and id(p) not in outer}
    rest = [group | {"params": [p for p in group["params"] if id(p) not in hidden]} for group in groups]
    return [{"params": list(hidden.values())}] if hidden else [], [group for group in rest if group["params"]]


def released_groups(module: nn.Module) -> Groups:
    """The groups of version 0.1.0, which missed the matrices of other layers, such as GPT-2's and experts'."""
    return _split(module, {id(m.weight) for m in module.modules() if isinstance(m, nn.Linear | nn.Embedding)})


def _outer_parameters(module: nn.Module) -> set[int]:
    """Those of the embeddings and the head, with the adapters or the added rows that wrap them."""
    layers: list[Any] = [layer for layer in module.modules() if isinstance(layer, nn.Embedding)]
    pretrained = next((m for m in module.modules() if hasattr(m, "get_output_embeddings")), None)
    getters = (module, "output_head"), (pretrained, "get_input_embeddings"), (pretrained, "get_output_embeddings")
    layers += [getattr(owner, name)() for owner, name in getters if hasattr(owner, name)]
    # Learned positions and patch embeddings may be bare parameters or linear layers.
    named = {id(p) for name, p in module.named_parameters() if any("embed" in part for part in name.split(".")[-2:])}
    return named | {id(p) for layer in layers if isinstance(layer, nn.Module) for p in layer.parameters()}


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
