"""What the window needs from whatever holds the gradients: DDP, DeepSpeed, FSDP or plain PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from lit_loss.window.numbers import Maxima, Sums


class Engine:
    """An engine averages the ranks' gradients, and does nothing else to them. These defaults fit one process."""

    @property
    def scales_loss(self) -> bool:
        """Whether a float16 loss scale is in use, which makes a non-finite gradient routine."""
        return False

    @property
    def sequence_mesh(self) -> DeviceMesh | None:
        """The ranks that each take a slice of this rank's rows."""
        return None

    def transfer(self, batch: Any) -> Any:
        """Turn a training microbatch on the host into what its step will get."""
        return batch

    def call_inside(self, call: Callable[[], Any]) -> Any:
        """Make a call as a step is made, in the run's precision and with weights gathered, but without gradients."""
        with torch.no_grad():
            return call()

    def expect_other_weights(self) -> None:
        """The current forward pass is about to read weights that the earlier ones have not."""

    def open_window(self, *, terms_differ: bool) -> None:
        """Get ready for a window. If its microbatches hold different terms, ranks may use different parameters."""

    def start_microbatch(self, *, is_first: bool, is_last: bool) -> None:
        """Called before each forward pass, with its place in the window."""

    def backward(self, backward: Callable[..., Any], loss: Tensor, *, is_last: bool) -> Any:
        """Run ``backward`` so that the engine divides by the number of ranks and nothing else."""
        return backward(loss)

    def average_gradients(self, parameters: Sequence[tuple[Tensor, bool]]) -> None:
        """Under manual optimization, average these parameters' gradients now. With each, whether that is sparse."""

    def gradient_norm(self) -> Tensor | None:
        """The window's unscaled gradient norm before the step, on the device; None if only the step can tell."""
        return None

    def report(self) -> tuple[int, list[float]]:
        """For comparing replicas: which shard this process has, and the gradient norms that its like must have too."""
        return 0, []

    def check_replica(self, first: Any, other: Any) -> None:
        """Raise if the :meth:`report` of a replica does not fit that of the first."""

    def parameter_use(self) -> Sums | Maxima | None:
        """What this rank tells the others, before the step, of the parameters that its backward passes reached."""
        return None

    def reconcile(self, use: Any) -> None:
        """Act on :meth:`parameter_use`, reduced over the ranks."""
