"""What lets a module around a Hugging Face model run under tensor and sequence parallelism."""

from collections.abc import Mapping
from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ParallelStyle

from lit_loss.models.hugging_face.rehearsal import Rehearsal
from lit_loss.models.hugging_face.sequence_parallel import attend_across_slices, attends_across_slices
from lit_loss.network.view import is_ours
from lit_loss.parallel.placement import is_sharded
from lit_loss.parallel.sequence import SequenceSlice, Sliceable, sliced_batch


class Splittable(Sliceable):
    """A base of the LightningModule that holds the model as ``net``."""

    net: Any
    _slices: DeviceMesh | None = None

    def tensor_parallel_plan(self, ranks: int) -> dict[str, ParallelStyle]:
        """The model's own ``tp_plan`` in torch's styles. The strategy calls it on every rank, which try it together.

        Args:
            ranks: The number of ranks that share each layer.
        """
        plan = self._rehearsal().tensor_parallel_plan(self.device_mesh["tensor_parallel"])  # type: ignore[attr-defined]
        return {f"net.{name}": style for name, style in plan.items()}

    def _prepare_for_slices(self, slices: DeviceMesh | None) -> None:
        self._slices = slices
        if slices is None or (is_sharded(self.net) and attends_across_slices(self.net)):
            return
        if is_sharded(self.net):
            raise ValueError(
                f"{type(self).__name__} was sharded by an earlier run, without sequence parallelism. Save a "
                "checkpoint, and load it into a new module."
            )
        self._rehearsal().check_slices()
        attend_across_slices(self.net)

    def _own_slice(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        """What this rank's network gets of a batch, for a pass outside the steps."""
        return batch if self._slices is None else sliced_batch(SequenceSlice(batch, self._slices))

    def _rehearsal(self) -> Rehearsal:
        if getattr(self, "_own_code", None) is not None:
            raise ValueError(
                "A denoiser with its own code can't be split within a layer or a row. Leave tensor_parallel_size and "
                "sequence_parallel_size at 1."
            )
        forward = next(vars(kind)["forward"] for kind in type(self).__mro__ if is_ours(vars(kind).get("forward")))
        return Rehearsal(self, forward, self.trainer.strategy.root_device, self._slices)  # type: ignore[attr-defined]
