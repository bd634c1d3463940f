"""A step on the meta device, where reading a value or mixing devices raises."""

import torch

from lit_loss.window.counts import RankCounts, announce, window_scales
from lit_loss.window.results import PendingResults
from lit_loss.window.step import Step

META = torch.device("meta")


def step_on_meta(module, batch, *, is_training):
    """Count on the host and step on the meta device, where reading a value or mixing devices raises."""
    scales = window_scales([RankCounts.of([announce(module, batch)])], 1, META) if is_training else None
    planner = module._precompute_for_window([batch])
    plan = next(planner.for_each_microbatch([planner.shared], rank=0, index=0, fillers=[]))
    if not is_training:
        module._steps_see_host_batch = True
        plan = module._precompute_for_evaluation(batch, "validation_step")
    batch = {key: values.to(META) for key, values in batch.items()}
    module.to(META)._loss_step = step = Step(scales, precomputed=plan, inputs=list(batch.values()))
    loss = module.training_step(batch)
    loss.backward()
    PendingResults().add(step)
    assert not step.errors
    assert loss.device == META
    assert all(parameter.grad.device == META for parameter in module.parameters())
