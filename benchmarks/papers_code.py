"""Runs the loss code of MDLM, BD3-LM and LLaDA, unchanged, from clones of their repositories, on a network of ours.

Each class takes a clone's folder, the network, and its mask id, which is the first id that it has no logit for. Called
with rows of tokens and a number of draws for each, it returns that code's estimate of the bound, in nats a token. The
settings are those that the repository evaluates with.
"""

import importlib.util
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch.nn.functional as F
from torch import nn

# What their files import for data, logging and their own networks. None of it takes part in a loss.
_UNUSED = ("dataloader", "einops", "hydra", "hydra.utils", "metrics", "models", "omegaconf", "transformers", "utils")


def imported(path, **modules):
    """The file as a module. While it is imported, these modules and stand-ins for the unused ones take their names."""
    spec = importlib.util.spec_from_file_location(f"papers_{Path(path).stem}", path)
    module = importlib.util.module_from_spec(spec)
    replaced = {name: MagicMock() for name in _UNUSED} | modules
    before = {name: sys.modules[name] for name in replaced if name in sys.modules}
    sys.modules.update(replaced | {spec.name: module})
    try:
        spec.loader.exec_module(module)
    finally:
        for name in replaced:
            del sys.modules[name]
        sys.modules.update(before)
    return module


class _Backbone(nn.Module):
    """Our network under the call that MDLM and BD3-LM make. It takes no time input, as theirs by default.

    They want a last column for the mask id, which they then take out of the softmax.
    """

    def __init__(self, logits_of):
        super().__init__()
        self.logits_of = logits_of

    def forward(self, ids, sigma, **_):
        return F.pad(self.logits_of(ids), (0, 1))


def _their_module(folder, logits_of, mask_id, **settings):
    """The ``Diffusion`` class that both repositories have, built by its own constructor."""
    models = MagicMock(**{"dit.DIT.return_value": _Backbone(logits_of)})
    schedules = imported(Path(folder, "noise_schedule.py"))
    code = imported(Path(folder, "diffusion.py"), models=models, noise_schedule=schedules)
    code.Diffusion.save_hyperparameters = lambda self: None
    shared = {"noise.type": "loglinear", "training.ema": 0, "training.antithetic_sampling": True}
    config = MagicMock(**shared, **settings)
    return code.Diffusion(config, SimpleNamespace(vocab_size=mask_id, mask_token=None)).eval()


def _bound_of_copies(module, rows, draws):
    """Their times are stratified along the batch, so this order gives each row one time in each stratum.

    A row's place within a stratum is still fixed, and only shuffling the rows removes that bias.
    """
    copies = rows[torch.randperm(len(rows))].repeat(draws, 1)
    return module._loss(copies, torch.ones_like(copies)).loss.item()


class MDLM:
    def __init__(self, folder, net, mask_id, length):
        settings = {"backbone": "dit", "parameterization": "subs", "T": 0, "model.length": length}
        settings |= {"training.sampling_eps": 1e-3, "training.importance_sampling": False}
        settings |= {"training.change_of_variables": False, "time_conditioning": False, "subs_masking": False}
        self.module = _their_module(folder, net, mask_id, **settings)

    def __call__(self, rows, draws):
        return _bound_of_copies(self.module, rows, draws)


class BD3LM:
    def __init__(self, folder, net, mask_id, length, block_size):
        columns = torch.arange(2 * length)
        their_mask = imported(Path(folder, "models", "dit.py")).block_diff_mask
        visible = their_mask(None, None, columns[:, None], columns[None], block_size=block_size, n=length)

        def logits_of(ids):
            return net(ids, visible[None, None], (columns % length).expand_as(ids))[:, :length]

        algorithm = {"name": "bd3lm", "backbone": "dit", "parameterization": "subs", "T": 0, "cross_attn": True}
        algorithm |= {"ignore_bos": True, "mdlm_loss_scale": False, "var_min": False, "time_conditioning": False}
        settings = {f"algo.{key}": value for key, value in algorithm.items()}
        settings |= {"block_size": block_size, "model.length": length, "training.resample": False}
        self.module = _their_module(folder, logits_of, mask_id, **settings)

    def __call__(self, rows, draws):
        return _bound_of_copies(self.module, rows, draws)


class LLaDA:
    """Scores each row after its prompt."""

    def __init__(self, folder, net, mask_id, prompt_length):
        self.log_likelihood = imported(Path(folder, "get_log_likelihood.py")).get_log_likelihood
        self.mask_id, self.prompt_length = mask_id, prompt_length
        self.model = lambda ids: SimpleNamespace(logits=net(ids))
        self.model.device = "cpu"

    def __call__(self, rows, draws):
        prompts, answers = rows[:, : self.prompt_length], rows[:, self.prompt_length :]
        options = {"mc_num": draws, "batch_size": draws, "mask_id": self.mask_id}
        values = [self.log_likelihood(self.model, *parts, **options) for parts in zip(prompts, answers, strict=True)]
        return -sum(values) / answers.numel()
