"""Telling a module whose network is a Hugging Face model from one that holds such a model for another purpose."""

import warnings
from collections.abc import Callable

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from lit_loss.network.isolation import hugging_face_models_in


def runs_as_hugging_face_model(module: nn.Module, run_once: Callable[[], object]) -> bool:
    """Whether a pass runs one Hugging Face model, and at most one more layer with weights, such as an output layer.

    So a teacher or a reward model does not count, since it does not run, nor does an encoder that feeds other layers.
    """
    called: set[int] = set()
    # A hook on the module itself would send it down the path that it takes for a user's hooks.
    with register_module_forward_pre_hook(lambda part, _: called.add(id(part))), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*global hooks on modules")  # of torch.compile
        run_once()
    for part in module.modules():
        if isinstance(part, torch.jit.ScriptModule) and id(part) in called:  # its own parts run without hooks
            called.update(map(id, part.modules()))
    layers = {id(part) for part in module.modules() if id(part) in called and any(True for _ in part.parameters(False))}
    models = ({id(part) for part in model.modules()} for model in hugging_face_models_in(module))
    return any(layers & parts and len(layers - parts) <= 1 for parts in models)
