"""Which optimizers can step on ZeRO's partitions, where a group's parameters are joined and cut at any element."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.optim import Optimizer

from lit_loss.loops.joint import OWNER_KEY, separate

_ROWS, _COLUMNS, _CUT = 6, 4, 17  # two made-up matrices, and an element inside the first
_STEPS = 3
_RATE = 1e-2  # a warm-up may have set the real one to 0
_TOLERANCE = 1e-3

ADVICE = 'Select strategy="exact_ddp". torch.optim.Muon also runs under "exact_fsdp", which shards the model.'


def needs_shapes(name: str, stage: int) -> ValueError:
    return ValueError(
        f"{name} looks at each parameter as a whole, but ZeRO-{stage} joins the parameters into one flat vector and "
        f"gives each rank a piece of it, so the update would be wrong. {ADVICE}"
    )


def refuse_unfit(optimizer: Optimizer, stage: int, device: torch.device) -> None:
    """Raise unless ZeRO at this stage would make the optimizer's own update. Stage 0 keeps the parameters whole."""
    optimizers = separate(optimizer) if stage else ()
    for each in optimizers:
        if any(_depends_on_shapes(each, group, device) for group in each.param_groups):
            raise needs_shapes(type(each).__name__, stage)
        if len(optimizers) > 1 and each.state:  # ZeRO builds Adagrad anew, but only if it is alone
            raise ValueError(
                f"{type(each).__name__} has built its state for the whole parameters, which ZeRO-{stage} replaces by "
                'partitions. Make it the only optimizer, or select strategy="exact_fsdp" or "exact_ddp".'
            )


def _depends_on_shapes(optimizer: Optimizer, group: dict[str, Any], device: torch.device) -> bool:
    """Muon, Adafactor, LAMB and Shampoo do. Each comes in many packages, so this is tried rather than looked up."""
    if type(optimizer).__module__.startswith("deepspeed.ops.adam"):  # each instance takes a slot in compiled code
        return False
    with isolate_rng(include_cuda=device.type == "cuda"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            whole, again = (_update(optimizer, group, device, _as_matrices) for _ in range(2))
        except Exception:  # it cannot be built from its settings alone, so nothing is known against it
            return False
        try:
            flat = _update(optimizer, group, device, _as_partitions)
        except Exception:
            return True
    noise = (again - whole).norm()  # of an optimizer that draws random numbers
    return bool((flat - whole).norm() > _TOLERANCE * whole.norm() + 3 * noise)


def _update(
    optimizer: Optimizer, group: dict[str, Any], device: torch.device, lay_out: Callable[[Tensor], list[Tensor]]
) -> Tensor:
    """What a new optimizer with the same class and settings does to made-up weights."""
    size, generator = 2 * _ROWS * _COLUMNS, torch.Generator().manual_seed(0)
    values = torch.randn(1 + _STEPS, size, generator=generator, dtype=torch.float32, device="cpu")
    start, *gradients = (values * torch.linspace(0.1, 1, size, dtype=torch.float32, device="cpu")).to(device)
    parameters = [torch.nn.Parameter(piece.clone()) for piece in lay_out(start)]
    settings = {key: value for key, value in group.items() if key not in ("param_names", "initial_lr", OWNER_KEY)}
    settings |= {"params": parameters} | ({} if group.get("lr") is None else {"lr": _RATE})
    taken = inspect.signature(type(optimizer)).parameters
    trial = type(optimizer)([settings], **{name: value for name, value in optimizer.defaults.items() if name in taken})
    for gradient in gradients:
        for parameter, piece in zip(parameters, lay_out(gradient), strict=True):
            parameter.grad = piece.clone()
        trial.step()
    return torch.cat([parameter.detach().flatten() for parameter in parameters]) - start


def _as_matrices(values: Tensor) -> list[Tensor]:
    return list(values.view(2, _ROWS, _COLUMNS))


def _as_partitions(values: Tensor) -> list[Tensor]:
    return [values[:_CUT], values[_CUT:]]
