"""An experiment that shows whether a network obeys ``attention_mask``: a row's gradient with padding, and without."""

from functools import partial
from typing import Any

import torch

from lit_loss.patches import Patches
from lit_loss.verification.weights import Weights, distance, norm
from lit_loss.window.regroup.regrouper import padded_and_trimmed

_ROWS = 4  # the shortest, which have the most padding
_LEAST_ROUNDING = 1e-4


class PaddingExperiment:
    """Watches a fit on one device, at a learning rate of 0."""

    def __init__(self, tolerance: float) -> None:
        self._tolerance = max(tolerance, _LEAST_ROUNDING)
        self.sees_padding = False

    def install(self, module: Any, patches: Patches) -> None:
        patches.enter_context(torch.compiler.set_stance("force_eager"))
        patches.wrap(module, "on_train_batch_start", partial(self._compare, module))

    def _compare(self, module: Any, original: Any, batch: Any, *args: Any) -> Any:
        module.eval()  # so that diffusion draws the same noise for both
        for versions in padded_and_trimmed(module, batch, _ROWS):
            padded, trimmed = (_gradient(module, row) for row in versions)
            self.sees_padding |= distance(padded, trimmed) > self._tolerance * norm(trimmed)
        module.train()
        return original(batch, *args)


def _gradient(module: Any, batch: Any) -> Weights:
    trained = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
    with module.trainer.precision_plugin.train_step_context():
        terms = module.loss_terms(module.trainer.strategy.batch_to_device(batch))
    totals = [term.coefficient * term.total.sum() for term in terms.values() if term.total.requires_grad]
    gradients = torch.autograd.grad(totals, list(trained.values()), materialize_grads=True)
    return {name: gradient.cpu() for name, gradient in zip(trained, gradients, strict=True)}
