"""LoRA on an embedding with ``ensure_weight_tying``.

PEFT ties the head's adapter to the embedding's by making its parameters transposed views of the same memory. Whatever
gives parameters new memory cuts that tie: a move to a GPU, a cast, or an engine. The two are then trained apart.
"""

from collections.abc import Mapping

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from torch import Tensor, nn

from lit_loss.strategies.deepspeed.strategy import ExactDeepSpeed
from lit_loss.strategies.fsdp.strategy import ExactModelParallel


def load_untied_adapters_apart(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Before a state is loaded. If its run had cut the tie, the head's values would overwrite the embedding's."""
    for view, owner in _views(module).items():
        if {view, owner} <= state.keys() and not torch.equal(state[view].T, state[owner]):
            _untie(module.get_parameter(view))


def untie_if_tie_cannot_hold(net: nn.Module, trainer: Trainer) -> None:
    """Cut the tie now and say so, where the run would cut it silently. FSDP2 would refuse the views."""
    has_engine = isinstance(trainer.strategy, ExactDeepSpeed | ExactModelParallel)
    is_cast = trainer.precision.endswith("true") and trainer.precision != "32-true"
    if (has_engine or is_cast or trainer.strategy.root_device.type != "cpu") and (views := _views(net)):
        for view in views:
            _untie(net.get_parameter(view))
        rank_zero_warn(
            "PEFT's ensure_weight_tying does not hold for LoRA on a GPU, in another precision, or under DeepSpeed or "
            "FSDP. The embedding's adapter and the head's are trained apart, and the export will have two matrices. "
            "To train one matrix, list the embedding in modules_to_save instead of target_modules."
        )


def _views(net: nn.Module) -> dict[str, str]:
    """The name of each trained parameter that lies in another one's memory, and that one's name."""
    trained = [(name, weight) for name, weight in net.named_parameters() if weight.requires_grad and "lora_" in name]
    trained = trained if any("lora_embedding_" in name for name, _ in trained) else []
    addresses = {name: weight.data_ptr() for name, weight in trained if type(weight) is nn.Parameter}
    owners = {address: name for name, address in reversed(addresses.items()) if address}
    return {name: owners[address] for name, address in addresses.items() if owners.get(address, name) != name}


def _untie(view: nn.Parameter) -> None:
    view.data = view.detach().clone(memory_format=torch.contiguous_format)
