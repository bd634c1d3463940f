"""A frozen model beside the one that trains."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lit_loss.functional.documents import number_documents
from lit_loss.loops.attach import trainer_of
from lit_loss.network.inference import evaluating
from lit_loss.network.isolation import PADDING_ADVICE, PackingProbe, Packs, entries_to_probe, has_hugging_face_model
from lit_loss.network.scores import NetworkOutput
from lit_loss.network.view import Network, is_ours
from lit_loss.network.vocabularies import check_same_vocabulary
from lit_loss.parallel.placement import is_sharded, move_to
from lit_loss.window.objective import step_of
from lit_loss.window.step import Step

# By model, since an objective may wrap the same one anew in each step. None where there is nothing to probe.
_probes: WeakKeyDictionary[nn.Module, PackingProbe | None] = WeakKeyDictionary()


class FrozenReference:
    """Holds a model that requires no gradient, such as a teacher. It stays out of checkpoints and optimizers.

    Args:
        model: The model. None of its parameters may require a gradient.
    """

    def __init__(self, model: nn.Module) -> None:
        check_frozen(model)
        self._model = model

    def run(self, batch: Mapping[str, Any], *, beside: LightningModule) -> NetworkOutput:
        """Run the model as :func:`run_network` does, without gradients or dropout.

        Packed rows are refused if a Hugging Face model in it would not keep their documents apart, and rows with
        padding on the left if it would count that.

        Args:
            batch: The network's inputs by name.
            beside: The module that is being trained. The model runs on its device and in its precision.
        """
        model, step, network = self._model, step_of(beside), Network(self._model)
        place_beside(model, beside)
        with evaluating(model):
            outputs = network.run(batch, None)
            # After the pass, so that a refusal on one rank leaves none of the others waiting for its weights.
            _refuse_leaks(model, batch, beside)
            with _raised_later(step), network.options._checking_pass(batch):
                pass
        # Both models must normalize over the same ids, and a bare network does not say which columns are padding.
        return NetworkOutput(outputs, step, is_frozen=True, default_vocab_size=getattr(beside, "vocab_size", None))

    def check_vocabulary(self, beside: LightningModule) -> None:
        """Raise a ValueError if the two models are known to have other tokens, or another number of them.

        Tokenizers are known for the shipped pretrained modules, and for a model or DataModule with a ``tokenizer``.

        Args:
            beside: The module that is being trained.
        """
        check_same_vocabulary(self._model, beside)


@torch.compiler.disable
def _refuse_leaks(model: nn.Module, batch: Mapping[str, Any], beside: LightningModule) -> None:
    """Probe a Hugging Face model as the token mixins probe their own, and refuse the packs that it would get wrong."""
    if model not in _probes:
        _probes[model] = PackingProbe() if has_hugging_face_model(model) else None
    if (probe := _probes[model]) is None:
        return
    entries, step, network = entries_to_probe(batch) or {}, step_of(beside), Network(model)
    positions, mask = entries.get("position_ids"), entries.get("attention_mask")
    if (agreed := getattr(beside, "_packing_probe", None)) is not None and step is not None:
        probe.packs = agreed.packs
    elif is_sharded(model):  # all ranks must make the same passes, and none knows the others' batches
        probe.packs = Packs(True, mask is not None)
    else:  # by the shape, since the batch is on the device by now
        probe.packs = Packs() if positions is None else Packs(True, mask is not None, positions.shape[1])
    if positions is not None or probe.packs.has_positions:
        probe.try_what_is_due(model, batch, network.whole_logits, partial(network.run, step=None))
    if positions is None and mask is not None and _may_count_padding(model):
        if probe.counts_padding is None:
            probe.try_left_padding(model, mask.device, network.whole_logits)
        if probe.counts_padding:
            _refuse_if(((mask[:, :-1] == 0) & (mask[:, 1:] != 0)).any(), PADDING_ADVICE, step)
    if positions is None or not (probe.leaks or probe.column_limit):
        return
    kept = None if mask is None else mask != 0
    if (harm := probe.harm(number_documents(positions, kept), kept)) is not None:
        _refuse_if(*harm, step)


def _may_count_padding(model: nn.Module) -> bool:
    """The shipped modules move a row to the left themselves. A sharded model can't be tried on one rank alone."""
    takes_text_alone = set(Network(model).forward_call.required) <= {"input_ids", "attention_mask"}
    return takes_text_alone and not is_ours(type(model).forward) and not is_sharded(model)


def _refuse_if(is_harmful: Tensor, advice: str, step: Step | None) -> None:
    message = f"In the frozen reference or teacher: {advice}"
    if step is not None:
        step.raise_later_if(is_harmful, message)
    elif is_harmful:
        raise ValueError(message)


@contextmanager
def _raised_later(step: Step | None) -> Iterator[None]:
    """In a step, a ValueError is raised on all ranks when the window closes."""
    try:
        yield
    except ValueError as error:
        if step is None:
            raise
        step.errors.append(error)


def check_frozen(model: nn.Module) -> None:
    if trained := [name for name, parameter in model.named_parameters() if parameter.requires_grad]:
        raise ValueError(
            f"The reference must be frozen, but its {trained[0]} requires a gradient. Give it weights of its own, "
            "and call `requires_grad_(False)` on it."
        )


def place_beside(reference: nn.Module, module: LightningModule) -> None:
    """The Trainer does not know of the reference, so it has neither moved it nor cast it for a "-true" precision."""
    move_to(reference, module.device)
    dtypes = {next((parameter.dtype for parameter in model.parameters()), None) for model in (reference, module)}
    if len(dtypes) > 1 and (trainer := trainer_of(module)) is not None:
        trainer.precision_plugin.convert_module(reference)
