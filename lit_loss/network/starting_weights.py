"""A module as it was before its first update, kept through checkpoints and on any engine."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from torch import Tensor

from lit_loss.loops.attach import current_run, trainer_of
from lit_loss.loops.saving import is_spawning
from lit_loss.network.idle_adapters import adapter_parameters, idle_adapters, switch_off
from lit_loss.network.inference import evaluating
from lit_loss.parallel.copies import Spread, whole_copy, whole_shape
from lit_loss.parallel.placement import is_sharded
from lit_loss.parallel.stand_ins import Bypasses, misfit, standing_in
from lit_loss.patches import Patches

_KEY = "lit_loss_starting_weights"
_SPREAD_FROM = 1 << 26  # numbers in all. Fewer, such as a copy of adapters, are not worth a collective for each tensor.


class StartingWeights:
    """Lets a module run as it was before its first update. Create it in the module's ``__init__``.

    It copies what trains just before the first training batch, and keeps that in the module's checkpoints. Frozen
    weights are never copied, and LoRA adapters that start at zero are switched off instead.

    Args:
        module: The module that will be trained.
        is_needed: Asked before each training batch. Nothing is copied while it returns False.
    """

    def __init__(self, module: LightningModule, *, is_needed: Callable[[], bool] | None = None) -> None:
        if isinstance(vars(module).get("on_save_checkpoint"), _Followed):
            raise ValueError(f"{type(module).__name__} has its StartingWeights already. Use those.")
        self._module, self._is_needed = module, is_needed
        self.reset()
        # On the instance, so that they also follow a hook of the user's that does not call `super()`.
        hooks = {"on_train_batch_start": self._keep, "on_save_checkpoint": self._save, "on_load_checkpoint": self._load}
        for name, then in (hooks | {"teardown": self._send_to_parent}).items():
            followed = vars(module)[name] = _Followed(getattr(type(module), name), module)
            followed.then = then
        module.register_load_state_dict_pre_hook(self._take_from_rank)

    def reset(self) -> None:
        """Start again from the weights that the module has at its next training batch. Call it on every rank."""
        self._copies: dict[str, Tensor | Spread] = {}
        self._switched_off: list[str] | None = None  # None until training starts
        self._is_checked = False  # whether a pass has shown that the layers compute with the copies

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Inside, the module computes as it did at the start, without gradients or dropout.

        Run it and score its outputs inside, equally often on every rank, and outside any compiled code.
        """
        module = self._module
        if (name := misfit(module, self._copies)) is not None:
            raise ValueError(
                f"The starting weights hold {name} of shape {tuple(self._copies[name].shape)}, which the module does "
                "not have. Build it as it was then, or call `reset()` on them to start from its present weights. "
                "If training renames weights, as pruning does, use a frozen copy of the model as the reference."
            )
        self._copies = self._placed(self._copies)
        has_gradients = torch.is_grad_enabled()
        # An engine handles its sharded weights in every pass, which would look like a layer's use of them.
        bypasses = (
            None if self._is_checked or not self._copies or is_sharded(module) else Bypasses(module, self._copies)
        )
        with Patches() as patches, evaluating(module), torch.compiler.set_stance("force_eager"):
            if has_gradients:  # torch's attention layers would otherwise round differently from the pass that trains
                patches.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
                torch.backends.mha.set_fastpath_enabled(False)
            for layer in self._switched_off or ():
                switch_off(module.get_submodule(layer), patches)
            with standing_in(module, self._copies, module.device), bypasses or nullcontext():
                yield
        if bypasses is not None and bypasses.found:
            raise ValueError(
                f"{bypasses.found[0]} is not read as an attribute of its layer, but by TorchScript, `parameters()` or "
                "a stored reference, so its starting values cannot take its place. Read it as an attribute, or use "
                "a frozen copy of the model as the reference."
            )
        self._is_checked |= bypasses is not None

    def _keep(self, *_: Any, **__: Any) -> None:
        """By now the engine has made the ranks' weights equal, and any checkpoint or hook has loaded its own."""
        if self._is_needed is not None and not self._is_needed():
            return
        module, new = self._module, dict[str, Tensor]()
        if self._switched_off is None:
            self._switched_off = idle_adapters(module)
            # Running statistics and codebooks change too. But a frozen base's large buffers are quantized weights.
            saved, trains_all = module.state_dict(keep_vars=True), all(p.requires_grad for p in module.parameters())
            buffers = {name: b for name, b in module.named_buffers() if name in saved}
            new |= {name: b for name, b in buffers.items() if b.ndim < 2 or (trains_all and b.is_floating_point())}
        unused = {id(p) for layer in self._switched_off for p in adapter_parameters(module.get_submodule(layer))}
        # A weight that is unfrozen later still has its starting values then.
        trained = {name: p for name, p in module.named_parameters() if p.requires_grad and id(p) not in unused}
        new |= {name: p for name, p in trained.items() if name not in self._copies}
        if new:
            place = self._placer(self._copies | new)
            self._copies |= {name: place(whole_copy(weight)) for name, weight in new.items()}

    def _placed(self, copies: Mapping[str, Tensor | Spread]) -> dict[str, Tensor | Spread]:
        place = self._placer(copies)
        return {name: values if isinstance(values, Spread) else place(values) for name, values in copies.items()}

    def _placer(self, weights: Mapping[str, Any]) -> Callable[[Tensor], Tensor | Spread]:
        """Large copies are spread over the ranks where the weights are."""
        device, size = self._module.device, sum(whole_shape(weight).numel() for weight in weights.values())
        is_spread = size >= _SPREAD_FROM and is_sharded(self._module)
        return lambda values: Spread(values, device) if is_spread and values.ndim > 1 else values.to(device)

    def _save(self, checkpoint: dict[str, Any]) -> None:
        """ZeRO-3 writes each rank's checkpoint, so only the first one's gets the copies that were spread."""
        if self._switched_off is None:
            return
        whole, of_first_rank = {}, []
        for name, values in self._copies.items():
            if isinstance(values, Spread):
                values = values.whole(self._module.device)
                of_first_rank.append((name, tuple(values.shape)))
                values = values.new_empty(0) if dist.get_rank() else values
            whole[name] = values.cpu()
        checkpoint[_KEY] = {"copies": whole, "switched_off": self._switched_off, "of_first_rank": of_first_rank}

    def _load(self, checkpoint: Mapping[str, Any]) -> None:
        """A checkpoint without them, such as that of an earlier stage of training, is itself the start."""
        self.reset()
        if (saved := checkpoint.get(_KEY)) is None:
            return
        self._copies, self._switched_off = dict(saved["copies"]), list(saved["switched_off"])
        run = current_run(trainer_of(self._module))
        if run is None or run.trainer.world_size == 1 or not is_sharded(self._module):
            return
        device = run.trainer.strategy.root_device
        for name, shape in saved["of_first_rank"]:
            own = saved["copies"][name]
            values = own.new_empty(shape, device=device) if dist.get_rank() else own.to(device)
            dist.broadcast(values, 0)
            self._copies[name] = Spread(values, device)

    def _send_to_parent(self, *_: Any, **__: Any) -> None:
        """Spawned ranks end by sending the process that started them a state dict, and nothing else of the module."""
        if (trainer := trainer_of(self._module)) is not None and is_spawning(trainer):
            self._module.register_state_dict_post_hook(lambda _, state, *__: self._save(state))

    def _take_from_rank(self, _: Any, state: dict[str, Any], *__: Any) -> None:
        if _KEY in state:
            self._load({_KEY: state.pop(_KEY)})


class _Followed(partial):
    """A module's hook, and then a call with the same arguments."""

    then: Callable[..., None]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = super().__call__(*args, **kwargs)
        self.then(*args, **kwargs)
        return result
