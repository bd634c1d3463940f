"""One forward pass on a few tokens, which shows how a model uses its adapted layers and what a merge must give."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from lit_loss.network.inference import evaluating
from lit_loss.strategies.weights.unread import peeking

_IDS = range(4, 8)


class TrialPass(TorchFunctionMode):
    """A model that can't run where it is, as when its kernels need a GPU, gives no findings.

    Attributes:
        inputs: The arguments of each of the ``watched`` layers that was called; empty if they had keywords.
        logits: The model's.
    """

    def __init__(self, model: Any, watched: Sequence[nn.Module] = ()) -> None:
        super().__init__()
        self.inputs: dict[nn.Module, tuple[Any, ...]] = {}
        self.logits: Tensor | None = None
        self._weights_read: set[int] = set()
        with ExitStack() as stack, evaluating(model), peeking(model.parameters()):
            for layer in watched:
                stack.enter_context(layer.register_forward_pre_hook(self._note_call, with_kwargs=True))
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # a compiled layer would hide its calls
            with suppress(Exception), self, torch.autocast(model.device.type, enabled=False):
                self.logits = model(input_ids=torch.tensor([_IDS], device=model.device)).logits

    def bypasses(self, layer: nn.Module, base: nn.Module) -> bool:
        """Whether the model reads the base's weights and none of the adapter's, as Jamba does with ``dt_proj``."""
        read = {id(weight) for weight in layer.parameters()} & self._weights_read
        return self.logits is not None and bool(read) and read <= {id(weight) for weight in base.parameters()}

    def _note_call(self, layer: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self.inputs[layer] = () if kwargs else args

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, Tensor):  # so not its dtype or its shape
            self._weights_read |= {id(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, nn.Parameter)}
        return result
