"""Finding out, before any weight is loaded, whether a model computes the same when it is split over ranks.

A stand-in for the model runs a few tokens forward and backward, whole and then split over the real ranks. It has the
model's own layers and sizes, but its matrices are all views of one random tensor, so it fits on any rank.
"""

import copy
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import parallelize_module

from lit_loss.models.hugging_face.attention_interface import DeferredMask, configs_of, set_attention
from lit_loss.models.hugging_face.inputs import unwrapped
from lit_loss.models.hugging_face.sequence_parallel import attend_across_slices, over_whole_rows
from lit_loss.models.hugging_face.tensor_parallel import Plan, plans_for, split_dimension
from lit_loss.parallel.sequence import SequenceSlice, check_attended_across, sliced_batch
from lit_loss.patches import Patches

_TOLERANCE = 2e-3
_ATTEMPTS = 2  # with other tokens, since rounding can send a token to another expert
_IDS = (4, 11)  # few models have a special use for these tokens
_OFFSETS = 64  # different places where a matrix may start in the random tensor
_ALIGNMENT = 64  # elements between those places, as matrix kernels want


@dataclass(frozen=True)
class Rehearsal:
    """Tries ways to split a pretrained module's ``net``. Every rank must make the same calls, and gets the same answer.

    Attributes:
        module: The module, whose ``net`` may be on the meta device.
        forward: Its ``forward``, without any override of the user's, which may need inputs of its own.
        slices: The sequence-parallel ranks, if there are any.
    """

    module: Any
    forward: Callable[..., Tensor]
    device: torch.device
    slices: DeviceMesh | None

    def check_slices(self) -> None:
        """Refuse a model whose result changes under sequence parallelism."""
        assert self.slices is not None
        name, ranks = self.module.model_name, self.slices.size()
        config = self.module.net.config.get_text_config()
        heads = None  # left to the trial, if the config has no one number for all layers
        with suppress(Exception):
            heads = config.num_attention_heads
        if isinstance(heads, int) and heads % ranks:
            sizes = ", ".join(str(size) for size in range(1, heads + 1) if heads % size == 0)
            raise ValueError(
                f"{name} has {heads} attention heads, which sequence_parallel_size={ranks} does not divide. "
                f"Choose one of {sizes}."
            )
        # No short row shows this: the scale first changes thousands of columns in.
        if getattr(config, "attn_temperature_tuning", False):
            fault: str | None = "it scales its queries by their column, which starts again in each slice"
        else:
            fault = self._fault({}, None)
        if fault is not None:
            raise ValueError(
                f"{name} can't run on slices of a row: {fault}. Sequence parallelism needs a model that takes "
                "`position_ids`, and mixes positions only through transformers' attention interface, so not in "
                "convolutions, recurrences or linear attention. Leave sequence_parallel_size at 1."
            )

    def tensor_parallel_plan(self, ranks: DeviceMesh) -> Plan:
        """The fastest plan under which the model's result stays the same."""
        name, net = self.module.model_name, self.module.net
        has_plan = bool(unwrapped(net).base_model.tp_plan)
        fault: str | None = "transformers has no `tp_plan` for it"
        if has_plan:
            fault = "no layer of a block in its `tp_plan` is an nn.Linear, alone or under LoRA without DoRA or the like"
        for plan, gathered in plans_for(net, self._called_modules()) if has_plan else ():
            is_even = all(self._divides(layer, style, ranks.size()) for layer, style in plan.items())
            fault = self._fault(plan, ranks) if is_even else "the ranks do not divide its layers' widths"
            if fault is not None:
                continue
            if gathered:
                warnings.warn(
                    f"With tensor_parallel_size={ranks.size()}, every rank holds all the activations of {gathered[0]} "
                    f"and {len(gathered) - 1} more blocks of {name}. That is exact, but slower. The usual cause is a "
                    "number of query or key heads that the ranks do not divide.",
                    stacklevel=1,
                )
            return plan
        raise ValueError(
            f"{name} can't be split over {ranks.size()} ranks: {fault}. Leave tensor_parallel_size at 1, where FSDP2 "
            "still shards its weights, or override `tensor_parallel_plan`."
        )

    def _divides(self, layer: str, style: Any, ranks: int) -> bool:
        """``RowwiseParallel`` takes the ranks' parts of its input to be equally wide."""
        return split_dimension(style) != 1 or self.module.net.get_submodule(layer).in_features % ranks == 0

    def _called_modules(self) -> set[str]:
        """Those that text runs through. A split of any other, such as a vision tower's, would go untested."""
        net, called = _stand_in(self.module.net, self.device), set()
        for name, child in net.named_modules():
            child.register_forward_pre_hook(lambda *_, name=name: called.add(name))
        self._run(net, seed=0, slices=None)
        return called

    def _fault(self, plan: Plan, ranks: DeviceMesh | None) -> str | None:
        """What goes wrong under this plan and the sequence-parallel ranks, if anything does."""
        whole = _stand_in(self.module.net, self.device)
        split = copy.deepcopy(whole, {id(parameter): _view_of(parameter) for parameter in whole.parameters()})
        if ranks is not None:
            _split_without_copies(split, plan, ranks)
        if self.slices is not None:
            attend_across_slices(split)
        for seed in range(_ATTEMPTS):
            try:
                expected, found = self._run(whole, seed, None), self._run(split, seed, self.slices)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # it comes from shapes and types, which are the same on every rank
                if DeferredMask.__name__ in str(error):
                    return "it reads the attention mask itself"
                return f"a trial failed with {type(error).__name__} ({str(error).partition('. ')[0].strip()})"
            if (differing := _first_difference(found, expected)) is None:
                return None
        return f"in a trial, {differing} changed"

    def _run(self, net: Any, seed: int, slices: DeviceMesh | None) -> dict[str, Tensor]:
        """The logits of two rows, and the gradients of the embedded tokens and of the parameters that are vectors."""
        generator = torch.Generator().manual_seed(seed)
        length = 3 * (2 if self.slices is None else self.slices.size()) - 1
        ids = torch.randint(*_IDS, (2, length), generator=generator).to(self.device)
        kept = torch.ones_like(ids)
        kept[1, 0] = 0
        batch = {"input_ids": ids, "attention_mask": kept}
        part = None if slices is None else SequenceSlice(batch, slices)
        embedded: list[tuple[Tensor, Tensor]] = []
        hook = net.get_input_embeddings().register_forward_hook(partial(_keep_gradient, embedded))
        with hook, Patches() as patches, torch.enable_grad():
            patches.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
            patches.set(self.module, "_modules", self.module._modules | {"net": net})
            logits = self.forward(self.module, **batch if part is None else sliced_batch(part))
            if part is not None:
                check_attended_across(part)
            factors = torch.randn(2, length, logits.shape[-1], generator=generator).to(self.device)
            own_kept, factors = (values if part is None else part.take(values) for values in (kept, factors))
            logits = torch.where((own_kept != 0)[..., None] & (logits.abs() < 1e9), logits, 0)  # some mask columns
            vectors = {name: parameter for name, parameter in net.named_parameters() if parameter.requires_grad}
            loss = (logits * factors).sum()
            gradients = torch.autograd.grad(loss, [embedded[0][1], *vectors.values()], materialize_grads=True)
        results = {"the logits": logits.detach() if part is None else over_whole_rows(logits.detach(), part)}
        by_column = gradients[0].flatten(0, -2)  # whose order depends on the split
        by_token = by_column.new_zeros(_IDS[1], by_column.shape[1]).index_add(0, embedded[0][0].flatten(), by_column)
        for name, gradient in zip(["the embeddings", *vectors], [by_token, *gradients[1:]], strict=True):
            gradient = gradient.full_tensor() if isinstance(gradient, DTensor) else gradient
            results[f"the gradient of {name}"] = gradient if part is None else part.sum(gradient)
        return results


def _keep_gradient(kept: list[tuple[Tensor, Tensor]], _: nn.Module, inputs: Any, vectors: Tensor) -> Tensor:
    kept.append((inputs[0], vectors.detach().requires_grad_()))
    return kept[-1][1].clone()  # a model may change it in place


def _first_difference(found: dict[str, Tensor], expected: dict[str, Tensor]) -> str | None:
    """The first result that differs on any rank."""
    norms = torch.stack([values.norm() for values in expected.values()])
    errors = torch.stack([(found[name] - values).norm() for name, values in expected.items()])
    floor = _TOLERANCE * norms[1]  # below it, a gradient may be all rounding
    differs = (~(errors <= _TOLERANCE * norms.clamp(min=floor))).int()
    dist.all_reduce(differs, dist.ReduceOp.MAX)
    return next((name for name, flag in zip(expected, differs.tolist(), strict=True) if flag), None)


def _stand_in(net: Any, device: torch.device) -> Any:
    """A copy in float32 with made-up weights, which are the same on every rank. Only its vectors have gradients."""
    generator = torch.Generator(device).manual_seed(0)
    width = net.get_input_embeddings().weight.shape[-1]
    size = max(parameter.numel() for parameter in net.parameters()) + _OFFSETS * _ALIGNMENT
    random = torch.empty(size, dtype=torch.float32, device=device).normal_(0, width**-0.5, generator=generator)
    replaced: dict[int, Tensor] = {}
    for index, (name, parameter) in enumerate(net.named_parameters()):
        values = random[index % _OFFSETS * _ALIGNMENT :][: parameter.numel()].view(parameter.shape)
        if parameter.ndim < 2:
            values = values + 0.5 * (not name.endswith("bias"))  # a norm's weight of about 0 would hide its layer
        replaced[id(parameter)] = nn.Parameter(values, requires_grad=parameter.ndim < 2)
    for buffer in net.buffers():
        values = torch.ones_like(buffer, device=device) if buffer.is_meta else buffer.to(device, copy=True)
        replaced[id(buffer)] = values.float() if values.is_floating_point() else values
    stand_in = copy.deepcopy(net, replaced).eval()
    for config in configs_of(stand_in):  # other kernels may take only half precision
        is_plain = str(config._attn_implementation).startswith("sdpa")
        set_attention(config, "sdpa" if is_plain else "eager")
        config._experts_implementation = "eager"
    return stand_in


def _view_of(parameter: nn.Parameter) -> nn.Parameter:
    return nn.Parameter(parameter.detach(), parameter.requires_grad)


def _split_without_copies(net: nn.Module, plan: Plan, ranks: DeviceMesh) -> None:
    """A style copies its rank's part of a weight, unless the weight is a DTensor already."""
    for name, style in plan.items():
        if (dim := split_dimension(style)) is not None:
            layer: Any = net.get_submodule(name)
            whole = layer.weight.detach()
            own = whole.chunk(ranks.size(), dim)[ranks.get_local_rank()]
            shared = DTensor.from_local(own, ranks, [Shard(dim)], shape=whole.shape, stride=whole.stride())
            layer.weight = nn.Parameter(shared, requires_grad=False)
    parallelize_module(net, ranks, plan, src_data_rank=None)
