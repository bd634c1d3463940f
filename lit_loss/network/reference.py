"""A frozen model beside the one that trains."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lightning.pytorch import LightningModule
from torch import nn

from lit_loss.loops.attach import trainer_of
from lit_loss.network.inference import evaluating
from lit_loss.network.scores import NetworkOutput
from lit_loss.network.view import Network
from lit_loss.parallel.placement import move_to
from lit_loss.window.objective import step_of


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

        Args:
            batch: The network's inputs by name.
            beside: The module that is being trained. The model runs on its device and in its precision.
        """
        place_beside(self._model, beside)
        with evaluating(self._model):
            outputs = Network(self._model).run(batch, None)
        # Both models must normalize over the same ids, and a bare network does not say which columns are padding.
        softmax = replace(outputs.softmax, vocab_size=outputs.softmax.vocab_size or getattr(beside, "vocab_size", None))
        return NetworkOutput(replace(outputs, softmax=softmax), step_of(beside), is_frozen=True)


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
