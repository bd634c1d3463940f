"""Loading a DeepSpeed checkpoint into an optimizer that has the same parameters in other groups.

ZeRO joins each group's master weights into one flat tensor, and likewise each of the optimizer's moments. So a
parameter that changes its group moves within those and, under ZeRO-1 and 2, to other ranks.
"""

import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities.deepspeed import ds_checkpoint_dir
from torch import Tensor

from lit_loss.loops.attach import current_run
from lit_loss.loops.optimizers import for_new_groups, with_keys
from lit_loss.patches import Patches, require, unexpected
from lit_loss.strategies.deepspeed.checkpoints import pickled_classes

Groups = list[dict[str, Any]]
State = dict[str, Any]

_WEIGHTS = "master weights"  # among a flat tensor's moments


def saved_group_sizes(strategy: Any, path: Any) -> list[int] | None:
    """The number of parameters in each group of a DeepSpeed checkpoint. None for any other, or if it does not say."""
    saved = _peek(path, "*model_states.pt") if hasattr(strategy, "zero_stage_3") else {}
    if sizes := [len(shapes) for shapes in saved.get("param_shapes") or ()]:
        state = _peek(path, "*optim_states.pt").get("optimizer_state_dict") or {}
        groups = state.get("optimizer_state_dict", {}).get("param_groups")  # ZeRO-3's, of several flat tensors each
        return sizes if groups is None else [sum(sizes[key] for key in group["params"]) for group in groups]
    state = saved.get("optimizer") or {}
    groups = (state.get("optimizer_state_dict") or state).get("param_groups")
    return None if groups is None or "fp32_groups_flat" in state else [len(group["params"]) for group in groups]


def move_state_on_load(strategy: Any, path: Any, before: Groups, after: Groups) -> bool:
    """Have the state moved from ``before`` to ``after`` when the checkpoint is loaded. False if it cannot be."""
    run, zero = current_run(strategy.lightning_module.trainer), strategy.config.get("zero_optimization", {})
    state = _peek(path, "*optim_states.pt").get("optimizer_state_dict") or {}
    is_on_disk = (zero.get("offload_optimizer") or {}).get("device") == "nvme"
    is_elastic = isinstance(state.get("base_optimizer_state"), list)
    if run is None or is_on_disk or is_elastic or (zero.get("stage") and "zero_stage" not in state):
        return False
    after = [{"params": list(group["params"])} for group in after]  # a copy, since DeepSpeed replaces the parameters

    def load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        engine = strategy.deepspeed_engine
        with Patches() as patches:
            if engine.zero_optimization_stage():
                patches.wrap(engine, "_get_all_zero_checkpoints", partial(_read_partitions, engine, before))
            else:
                patches.wrap(engine.optimizer, "load_state_dict", partial(_load_whole, engine, before, after))
            return original(*args, **kwargs)

    run.patches.wrap(strategy, "load_checkpoint", load)
    return True


def _peek(path: Any, pattern: str) -> State:
    """The first such file, as plain data and with its tensors left on the disk. Loading will report any damage."""
    if path is None or not Path(path, "latest").is_file():
        return {}
    try:
        with torch.serialization.safe_globals(pickled_classes()):
            return torch.load(min(Path(ds_checkpoint_dir(path)).glob(pattern)), "cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, OSError, RuntimeError, ValueError):
        return {}


def _load_whole(
    engine: Any, before: Groups, after: Groups, original: Callable[..., None], saved: State, **options: Any
) -> None:
    """ZeRO-0 keeps parameters apart. In half precision it also has a float32 copy of each."""
    after = [own | group for own, group in zip(engine.basic_optimizer.param_groups, after, strict=True)]
    if "fp32_groups" not in saved:
        original(for_new_groups(saved, before, after), **options)
        return
    copies = {
        id(parameter): copy
        for group, of_group in zip(before, saved["fp32_groups"], strict=True)
        for parameter, copy in zip(group["params"], of_group, strict=True)
    }
    moved = {
        "optimizer_state_dict": for_new_groups(saved["optimizer_state_dict"], before, after),
        "fp32_groups": [[copies[id(parameter)] for parameter in group["params"]] for group in after],
    }
    original(saved | moved, **options)


def _read_partitions(engine: Any, before: Groups, original: Callable[..., Any], folder: Any, tag: str) -> Any:
    """Each rank's state, of which DeepSpeed reads this rank's alone."""
    states = original(folder, tag)
    if states is None or len(states) != torch.distributed.get_world_size():  # which DeepSpeed refuses
        return states
    rank = torch.distributed.get_rank()
    if engine.zero_optimization_stage() == 3:
        states[rank] = _move_stage_3(engine, before, states[rank])
        return states
    files = sorted(Path(folder, tag).glob("*optim_states.pt"), key=lambda file: (len(file.name), file.name))
    of_ranks = [torch.load(file, "cpu", weights_only=False, mmap=True)["optimizer_state_dict"] for file in files]
    states[rank] = _move_stage_1_and_2(engine, of_ranks, states[rank])
    return states


def _move_stage_3(engine: Any, before: Groups, saved: State) -> State:
    """A rank has its own slice of every parameter. A large group takes several flat tensors, with no slice in two."""
    zero, inner = engine.optimizer, saved["optimizer_state_dict"]
    waiting, slices = [p for group in reversed(before) for p in reversed(group["params"])], {}
    for flat in _flat_tensors(inner, saved["fp32_flat_groups"]):
        start = 0
        while start < flat[_WEIGHTS].numel():
            parameter = waiting.pop()
            slices[id(parameter)] = _slice(flat, start, parameter.partition_numel())
            start += parameter.partition_numel()
        if start != flat[_WEIGHTS].numel():
            raise unexpected("The checkpoint's ZeRO-3 partitions do not add up to this module's parameters")
    flats = [
        {name: torch.cat([slices[id(p)][name] for p in parameters]) for name in slices[id(parameters[0])]}
        for parameters in zero.fp16_groups
    ]
    groups = range(len(engine.basic_optimizer.param_groups))
    keys = [[key for key in range(len(flats)) if zero.sub_group_to_group_id[key] == group] for group in groups]
    weights = [flat[_WEIGHTS] for flat in flats]
    return saved | {"fp32_flat_groups": weights, "optimizer_state_dict": _inner_state(engine, inner, flats, keys)}


def _move_stage_1_and_2(engine: Any, of_ranks: list[State], saved: State) -> State:
    """A group's flat tensor is cut into one run for each rank, so a parameter may lie on several, in their order."""
    zero, pieces = engine.optimizer, defaultdict(list)
    for state in of_ranks:
        saved_flats = _flat_tensors(state["base_optimizer_state"], state["single_partition_of_fp32_groups"])
        for flat, places in zip(saved_flats, state["param_slice_mappings"], strict=True):
            for name, place in places.items():
                pieces[name].append(_slice(flat, place.start, place.numel))
    kinds, flats = next(iter(pieces.values()))[0], []
    for parameters, own in zip(zero.bit16_groups, zero.single_partition_of_fp32_groups, strict=True):
        flats.append({kind: like.new_zeros(own.numel()) for kind, like in kinds.items()})
        for parameter in parameters:
            if (part := require(parameter, "_hp_mapping")) is None:  # this rank has no part of it
                continue
            source, target = part.lp_fragment_address, part.hp_fragment_address
            for kind, values in _slice(flats[-1], target.start, target.numel).items():
                whole = torch.cat([piece[kind] for piece in pieces[zero.param_names[parameter]]])
                values.copy_(whole.narrow(0, source.start, source.numel))
    keys = [[key] for key in range(len(flats))]
    layout = {key: value for key, value in zero.state_dict().items() if "padding" in key or "mappings" in key}
    return (saved | layout) | {
        "single_partition_of_fp32_groups": [flat[_WEIGHTS] for flat in flats],
        "base_optimizer_state": _inner_state(engine, saved["base_optimizer_state"], flats, keys),
    }


def _flat_tensors(inner: State, weights: Iterable[Tensor]) -> list[dict[str, Tensor]]:
    """For each flat tensor of weights, that and its moments by name."""
    return [
        {_WEIGHTS: flat.detach()}
        | {name: value for name, value in inner["state"].get(key, {}).items() if name != "step"}
        for key, flat in enumerate(weights)
    ]


def _slice(flat: dict[str, Tensor], start: int, length: int) -> dict[str, Tensor]:
    return {name: values.narrow(0, start, length) for name, values in flat.items()}


def _inner_state(engine: Any, saved: State, flats: list[dict[str, Tensor]], keys: list[list[int]]) -> State:
    """The state of the torch optimizer that steps on the flat tensors. All have taken the same number of steps."""
    state = {
        key: {name: values for name, values in flat.items() if name != _WEIGHTS}
        | {"step": torch.tensor(float(saved["state"][0]["step"]))}
        for key, flat in enumerate(flats)
        if saved["state"]
    }
    return {"state": state, "param_groups": with_keys(saved, engine.basic_optimizer.param_groups, keys)}
