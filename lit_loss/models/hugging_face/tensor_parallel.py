"""A Hugging Face model's ``tp_plan``, as a plan for torch's ``parallelize_module``.

transformers' own styles are written for its loader, and sum some gradients in hooks that FSDP2 and gradient
accumulation would break. So only their names are read.
"""

import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel

from lit_loss.models.hugging_face.inputs import unwrapped
from lit_loss.patches import Patches

Plan = dict[str, ParallelStyle]

_COLUMNS = ("colwise", "colwise_gather_output", "colwise_rep")
_ROWS = ("rowwise", "rowwise_split_input", "rowwise_rep")
_KEEP_SPLIT = ("colwise", "rowwise")  # what passes between these two is only this rank's part
_ON_SPLIT_INPUT = "replicated_with_grad_allreduce"


def plans_for(net: Any, called: Collection[str]) -> Iterator[tuple[Plan, list[str]]]:
    """Plans to try, the fastest first, each with the blocks that it gathers although the model's own plan does not.

    A block is the parent of split layers, such as an attention. In a gathered block the layers are still split, but
    every rank holds all that passes between them, so it works for any number of heads. Only the modules that are named
    in ``called`` are split.
    """
    styles = {name: style for name, style in _styles_by_name(net).items() if _block_of(name) in called}
    vocabulary = _vocabulary_names(net)
    layers = {
        name: style
        for name, style in styles.items()
        if name in called and _can_follow(net.get_submodule(name), style) and name not in vocabulary
    }
    if not any(style in _COLUMNS + _ROWS for style in layers.values()):
        return
    blocks = {_block_of(name) for name, style in layers.items() if style in _KEEP_SPLIT}
    unfollowed = blocks & {_block_of(name) for name in styles.keys() - layers.keys()}
    attentions = {name for name in blocks if "Attention" in type(net.get_submodule(name)).__name__}
    for gathered in dict.fromkeys(map(frozenset, (unfollowed, unfollowed | attentions, blocks))):
        plan = _vocabulary_plan(net)
        for name, style in layers.items():
            plan |= _layer_plan(name, net.get_submodule(name), style, is_gathered=_block_of(name) in gathered)
        yield plan, sorted(gathered)


def split_dimension(style: ParallelStyle) -> int | None:
    """The dimension along which a style of these plans splits its layer's weight."""
    return {ColwiseParallel: 0, _SplitEmbedding: 0, RowwiseParallel: 1}.get(type(style))


def _styles_by_name(net: Any) -> dict[str, str]:
    """The style of every module and parameter that the model's plan names."""
    model = unwrapped(net)
    own = {_without_numbers(name): style for name, style in (model.tp_plan or {}).items()}
    prefix = next(f"{name}." * bool(name) for name, module in net.named_modules() if module is model)
    names = [name for name, _ in (*model.named_modules(), *model.named_parameters())]
    return {prefix + name: own[_without_numbers(name)] for name in names if _without_numbers(name) in own}


def _without_numbers(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)


def _block_of(name: str) -> str:
    return name.rpartition(".")[0]


def _can_follow(layer: Any, style: str) -> bool:
    if style == _ON_SPLIT_INPUT:
        return not any(layer.children())
    return style in _COLUMNS + _ROWS and _is_linear(layer.base_layer if _is_plain_lora(layer) else layer)


def _is_linear(layer: nn.Module) -> bool:
    return type(layer).forward is nn.Linear.forward


def _is_plain_lora(layer: Any) -> bool:
    """Variants such as DoRA read the whole base weight."""
    kind = f"{type(layer).__module__}.{type(layer).__name__}"
    return kind == "peft.tuners.lora.layer.Linear" and not layer.lora_variant


def _layer_plan(name: str, layer: Any, style: str, *, is_gathered: bool) -> Plan:
    if style == _ON_SPLIT_INPUT:
        return {} if is_gathered else {name: _SummedGradients()}
    between = Shard(-1) if style in _KEEP_SPLIT and not is_gathered else Replicate()
    names = [name]
    if _is_plain_lora(layer):  # the factor that shares the split dimension is split too, and the other is not
        factor = "lora_B" if style in _COLUMNS else "lora_A"
        names = [f"{name}.base_layer", *(f"{name}.{factor}.{adapter}" for adapter in layer.lora_A)]
    if style in _COLUMNS:
        return {each: ColwiseParallel(output_layouts=between) for each in names}
    return {each: RowwiseParallel(input_layouts=between) for each in names}


def _vocabulary_names(net: Any) -> list[str | None]:
    names = {module: name for name, module in net.named_modules()}
    return [names.get(net.get_input_embeddings()), names.get(net.get_output_embeddings())]


def _vocabulary_plan(net: Any) -> Plan:
    """The embedding and the head, which may be tied, are both split by token or both left whole."""
    embedding, head = net.get_input_embeddings(), net.get_output_embeddings()
    is_plain = isinstance(embedding, nn.Embedding) and len(list(embedding.parameters())) == 1 and _is_linear(head)
    embedding_name, head_name = _vocabulary_names(net)
    if not is_plain or embedding_name is None or head_name is None:
        return {}
    # The model may do anything with its logits, so they are gathered. The fused head never makes them.
    return {embedding_name: _SplitEmbedding(), head_name: ColwiseParallel(output_layouts=Replicate())}


class _SummedGradients(ParallelStyle):
    """For a layer that is not split but sees only this rank's part, as a norm over each head does."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        module.forward = partial(self._forward, module, module.forward, device_mesh)
        return module

    @staticmethod
    @torch.compiler.disable
    def _forward(module: nn.Module, forward: Callable[..., Any], mesh: DeviceMesh, *args: Any, **kwargs: Any) -> Any:
        summed = {
            name: DTensor.from_local(attrgetter(name)(module), mesh, [Replicate()]).to_local(
                grad_placements=[Partial()]
            )
            for name, _ in module.named_parameters()  # read as attributes, which is where starting weights stand in
        }
        with Patches() as patches:
            patches.set(module, "_parameters", module._parameters | summed)
            return forward(*args, **kwargs)


class _SplitEmbedding(ParallelStyle):
    """Each rank holds and looks up some of the tokens.

    ``RowwiseParallel`` would hand a DTensor to whatever a subclass does after the look-up, such as Gemma's scaling, and
    would build the whole table's gradient on every rank.
    """

    def _apply(self, module: Any, device_mesh: DeviceMesh) -> nn.Module:
        weight = distribute_tensor(module.weight, device_mesh, [Shard(0)], src_data_rank=self.src_data_rank)
        module.weight = nn.Parameter(weight, module.weight.requires_grad)
        module.forward = partial(self._forward, module, module.forward, device_mesh)
        return module

    @staticmethod
    @torch.compiler.disable
    def _forward(module: Any, forward: Callable[[Tensor], Tensor], mesh: DeviceMesh, ids: Tensor) -> Tensor:
        table, tokens = module.weight.to_local(), len(module.weight)
        start = -(-tokens // mesh.size()) * mesh.get_local_rank()
        is_own = (ids >= start) & (ids < start + len(table))
        # An id outside the vocabulary is no rank's, and must fail as it does without a split.
        own_ids = torch.where(is_own, ids - start, torch.where((ids >= 0) & (ids < tokens), 0, len(table)))
        has_padding = module.padding_idx is not None and 0 <= module.padding_idx - start < len(table)
        with Patches() as patches:
            patches.set(module, "_parameters", {"weight": table})
            patches.set(module, "padding_idx", module.padding_idx - start if has_padding else None)
            vectors = torch.where(is_own[..., None], forward(own_ids), 0)
        return DTensor.from_local(vectors, mesh, [Partial()]).full_tensor()
