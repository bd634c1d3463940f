"""Scoring hidden states by an output layer, wherever an engine keeps its weight.

ZeRO-3 and FSDP gather a weight in hooks around its module's ``forward``. So the layer is called as usual, with the
fused cross-entropy in the place of that method.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from lit_loss.functional.divergence import Teacher
from lit_loss.functional.linear import Kernel, products_of, score_rows
from lit_loss.functional.softmax import Softmax
from lit_loss.parallel.hooks import comes_from, drop_hooks, has_only_hooks_from
from lit_loss.parallel.placement import is_sharded
from lit_loss.parallel.vocabulary import all_columns, local_columns
from lit_loss.patches import Patches

_GATHERING_HOOKS = ("deepspeed.runtime.zero", "deepspeed.utils.nvtx", "torch.distributed.fsdp")
_TENSOR_PARALLEL_HOOKS = ("torch.distributed.tensor",)


@torch.compiler.disable
def score_by_head(
    head: nn.Module, hidden: Tensor, targets: Tensor, softmax: Softmax, weights: Tensor | None, kernel: Kernel | None
) -> tuple[Tensor, Tensor, int]:
    """What ``score_rows`` gives for ``[n, H]`` hidden states, and the size of the vocabulary.

    A head that is not known to be linear is called on these rows, so it is right too, but its logits exist whole.
    """
    layer, adapters = _without_lora(head)
    if not _is_plain_linear(layer):
        if kernel is not None:
            raise ValueError(f"head_kernel needs a Linear layer without hooks, but the head is {type(head).__name__}.")
        logits, shard = local_columns(marked_if_split(head(hidden[None])[0], head), -1)
        softmax = replace(softmax, shard=shard)
        losses, nll = softmax.score(logits, targets)
        return losses if weights is None else (losses * weights.to(losses)).sum(), nll, softmax.size(logits.shape[1])

    products = [adapter(hidden) for adapter in adapters]
    sizes = []

    def score(hidden: Tensor) -> tuple[Tensor, Tensor]:
        weight, shard = local_columns(layer.weight, 0)
        bias = None if layer.bias is None else local_columns(layer.bias, 0)[0]
        own = replace(softmax, shard=shard)
        sizes.append(own.size(len(weight)))
        return score_rows(hidden, weight, bias, targets, own, weights=weights, adapters=products, kernel=kernel)

    losses, nll = _call_gathered(layer, score, hidden)
    return losses, nll, sizes[0]


@torch.compiler.disable
@torch.no_grad()
def teacher_by_head(head: nn.Module, hidden: Tensor, vocab_size: int | None, softcap: float | None) -> Teacher:
    """All columns of a frozen head's logits for ``[n, H]`` hidden states: as products, if it is known to be linear."""
    layer, adapters = _without_lora(head)
    if not _is_plain_linear(layer):
        return Teacher((), all_columns(marked_if_split(head(hidden[None])[0], head)), vocab_size, softcap)
    products, is_lent = [adapter(hidden) for adapter in adapters], is_sharded(layer) or bool(layer._forward_hooks)

    def whole(values: Tensor) -> Tensor:
        """FSDP frees the very memory of a weight that it has gathered, so we need a copy."""
        return values.full_tensor() if isinstance(values, DTensor) else values.clone() if is_lent else values

    def read(_: Tensor) -> list[Tensor]:
        return [whole(values) for values in (layer.weight, layer.bias) if values is not None]

    weight, *biases = _call_gathered(layer, read, hidden)
    bias = biases[0] if biases else None
    return Teacher.of_products([*products_of(hidden, weight, bias), *products], vocab_size, softcap)


def _call_gathered(layer: Any, function: Callable[[Tensor], Any], hidden: Tensor) -> Any:
    """Call a linear layer, with this function in the place of its ``forward``."""
    is_split = _is_column_parallel(layer)

    def forward(hidden: Tensor) -> Any:
        if isinstance(layer.weight, DTensor) and (layer.weight.device_mesh.ndim > 1 or not is_split):
            raise RuntimeError("The output head's weight is still sharded. Call `fully_shard` on the head itself.")
        return function(hidden)

    with Patches() as patches:
        patches.set(layer, "forward", forward)
        drop_hooks(layer, patches, lambda hook: comes_from(hook, _TENSOR_PARALLEL_HOOKS))  # they expect logits
        return layer(hidden)


def marked_if_split(logits: Tensor, head: Any) -> Tensor:
    """As a DTensor, if these are only this rank's columns, which is what ``ColwiseParallel`` returns by default."""
    if isinstance(logits, DTensor) or not isinstance(head, nn.Module) or not _is_column_parallel(head):
        return logits
    weight: Any = head.weight
    if logits.shape[-1] >= weight.shape[0]:
        return logits
    mesh, whole = weight.device_mesh, torch.empty(*logits.shape[:-1], weight.shape[0], device="meta")
    mesh = mesh if mesh.ndim == 1 else mesh[mesh.mesh_dim_names[-1]]
    return DTensor.from_local(logits, mesh, [Shard(logits.ndim - 1)], shape=whole.shape, stride=whole.stride())


def _is_plain_linear(layer: nn.Module) -> bool:
    known = _GATHERING_HOOKS + _TENSOR_PARALLEL_HOOKS * _is_column_parallel(layer)
    return (
        type(layer).forward is nn.Linear.forward and "forward" not in vars(layer) and has_only_hooks_from(layer, known)
    )


def _is_column_parallel(layer: Any) -> bool:
    has_style = any(comes_from(hook, _TENSOR_PARALLEL_HOOKS) for hook in layer._forward_hooks.values())
    weight = getattr(layer, "weight", None) if has_style else None  # PEFT's trained tokens would compute a matrix
    return isinstance(weight, DTensor) and weight.placements[-1].is_shard(0)


def _without_lora(head: Any) -> tuple[Any, list[Callable[[Tensor], tuple[Tensor, Tensor]]]]:
    """The layer inside one of PEFT's, and for each plain adapter a function that gives the factors of its logits."""
    kind = f"{type(head).__module__}.{type(head).__name__}"
    if not kind.startswith("peft.") or "forward" in vars(head):
        return head, []
    if not has_only_hooks_from(head, _GATHERING_HOOKS) or head.disable_adapters:
        return head, []
    if kind == "peft.utils.other.ModulesToSaveWrapper" and len(head.active_adapters) == 1:
        return head.modules_to_save[head.active_adapters[0]], []
    if kind != "peft.tuners.lora.layer.Linear" or head.merged or head.lora_variant or any(head.lora_bias.values()):
        return head, []
    if not _is_plain_linear(head.base_layer) or _is_column_parallel(head.base_layer):
        return head, []

    def factors(name: str) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        def of(hidden: Tensor) -> tuple[Tensor, Tensor]:
            low = head.lora_A[name](head.lora_dropout[name](hidden.to(head.lora_A[name].weight.dtype)))
            identity = torch.eye(low.shape[1], dtype=head.lora_B[name].weight.dtype, device=low.device)
            return low * head.scaling[name], head.lora_B[name](identity).T  # called, so that an engine gathers it

        return of

    return head.base_layer, [factors(name) for name in head.active_adapters if name in head.lora_A]
