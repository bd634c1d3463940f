"""Putting PEFT's adapters on a model, new or from a folder."""

import re
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from lit_loss.data.extras import import_extra
from lit_loss.models.hugging_face.source import Source
from lit_loss.network.inference import evaluating
from lit_loss.strategies.weights.unread import Unread, peeking

_ADDED_BY_PEFT = re.compile(r"^base_model\.model\.|\.(base_layer|token_adapter|original_module)(?=\.)")
_COPIED_BY_PEFT = re.compile(r"\.(token_adapter\.trainable_tokens_delta|modules_to_save\.(weight|bias))$")
_LEAVES_THE_BASE_ALONE = (True, False, "gaussian", "orthogonal", "eva")  # PiSSA and its like rewrite it


def has_adapters(net: Any) -> bool:
    return hasattr(net, "get_base_model")


def base_name(name: str) -> str:
    """What a parameter or buffer of the adapted model was called before."""
    return _ADDED_BY_PEFT.sub("", name)


def adapted(net: Any, config: Any) -> Any:
    with _sparing(net, config):
        return import_extra("peft").get_peft_model(net, config)


def check_adapters_run(net: Any) -> None:
    """Refuse an adapter that fails on what its layer returns. Llama 4's router is an ``nn.Linear`` with two results."""
    names = {layer: base_name(name) for name, layer in net.named_modules()}
    try:
        with evaluating(net), peeking(net.parameters()):
            net(input_ids=torch.arange(4, 8, device=net.device)[None])
    except Exception as error:  # any other may pass on the run's device, or is refused in the first step
        owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
        layer = [owner for owner in owners if isinstance(owner, torch.nn.Module)][-1:]
        if layer and hasattr(layer[0], "base_layer") and layer[0] in names:
            name = names[layer[0]]
            raise ValueError(
                f"PEFT's adapter cannot run on {name} ({type(error).__name__}: {error}). "
                f'Add exclude_modules=["{name.rpartition(".")[2]}"] to lora.'
            ) from error


def with_saved_adapter(net: Any, source: Source, config: Any) -> Any:
    """The model with the source's adapter, ready to be trained."""
    peft = import_extra("peft")
    config.inference_mode = False
    net = adapted(net, config)
    saved = peft.load_peft_weights(source.name, device="cpu", **source.file_options)
    report = peft.set_peft_model_state_dict(net, saved)
    trained = {id(p): name for name, p in net.named_parameters(remove_duplicate=False) if p.requires_grad}
    named = dict(net.named_parameters(remove_duplicate=False))
    loaded = {id(parameter) for name, parameter in named.items() if name not in report.missing_keys}
    # With a grown embedding PEFT writes the trained weights of both ends twice, and then expects only one copy.
    unexpected = [name for name in report.unexpected_keys if not _COPIED_BY_PEFT.search(name)]
    # PEFT only warns of these, and training would then start over.
    if misfits := [*(name for key, name in trained.items() if key not in loaded), *unexpected]:
        raise ValueError(f"The adapter in {source.name} does not fit {source.model.name}: see {misfits[0]}.")
    return net


def adapted_again(net: Any, config: Any, change: Callable[[Any], None]) -> Any:
    """Take the adapters off, ``change`` the model, and put them back by this config, with the values that they had."""
    if config.init_lora_weights not in _LEAVES_THE_BASE_ALONE:
        config.init_lora_weights = True
    old, is_training, base = dict(net.named_parameters()), net.training, net.unload()
    change(base)
    of_base = set(map(id, base.parameters()))
    was_trained = {base_name(name): parameter.requires_grad for name, parameter in old.items()}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)  # an adapter on a layer that has grown starts the same in every layout
        net = adapted(base, config).train(is_training)
        for name, parameter in net.named_parameters():
            parameter.requires_grad_(was_trained.get(base_name(name), parameter.requires_grad))
            if name in old and id(parameter) not in of_base and not isinstance(old[name], Unread):
                parameter[tuple(map(slice, old[name].shape))] = old[name]
    return net


def _sparing(net: Any, config: Any) -> AbstractContextManager[None]:
    """DoRA and trained tokens start from the base's values, which need not be kept for that."""
    is_harmless = getattr(config, "init_lora_weights", None) in _LEAVES_THE_BASE_ALONE
    return peeking(net.parameters()) if is_harmless else nullcontext()
