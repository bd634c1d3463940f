"""Finding a microbatch's scored positions without making the host wait for the device."""

import torch
from torch import Tensor

from lit_loss.functional.targets import Targets
from lit_loss.network.outputs import Outputs
from lit_loss.window.step import Step

_CHANGED_IN_PLACE = (
    "The batch was changed in place after its targets were counted. Change what is scored in the collator, in "
    "`token_batch` or in `prepare_window`."
)


@torch.compiler.disable
def scored_places(targets: Targets, outputs: Outputs, step: Step | None) -> tuple[Tensor, Tensor]:
    """``[n]`` each: the flat indices, in the targets and in the outputs, of the scored positions that this rank has.

    Only n has to be known on the host, and a step's plan gives it. For any other batch the device is asked.
    """
    start, length = 0 if outputs.part is None else outputs.part.start, targets.scored.shape[1]
    own = slice(start, start + outputs.values.shape[1])
    scored = targets.scored[:, own]
    if step is None or step.precomputed is None or len(step.precomputed) != length:
        rows, columns = scored.nonzero(as_tuple=True)
    else:
        count = int(step.precomputed[own].sum())
        step.raise_later_if(scored.sum() != count, _CHANGED_IN_PLACE)
        found = scored.flatten().to(torch.uint8).argsort(descending=True, stable=True)[:count]
        rows, columns = found // max(scored.shape[1], 1), found % max(scored.shape[1], 1)
    return rows * length + columns + start, outputs.at(rows, columns + start)
