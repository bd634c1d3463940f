"""What a run is about to train on, in a few lines."""

import math
from typing import Any

from lit_loss.data.rows import Rows
from lit_loss.data.samplers import WindowSampler


def summary(rows: Rows, sampler: WindowSampler, trainer: Any, empty_records: int) -> str:
    """It counts the steps itself, because the Trainer's estimate would build the loaders before it is time."""
    microbatches, fill = len(sampler), getattr(sampler, "fill", None)
    ranks, accumulation = trainer.world_size, trainer.accumulate_grad_batches
    tokens_per_update = rows.tokens / max(math.ceil(microbatches / accumulation), 1)
    limit = trainer.limit_train_batches
    used = min(microbatches, limit) if isinstance(limit, int) else int(microbatches * limit)
    per_epoch = math.ceil(used / accumulation)
    limits = [n for n in (trainer.max_steps, (trainer.max_epochs or -1) * per_epoch) if n >= 0]

    scored = f"{rows.scored_tokens / max(rows.tokens, 1):.1%} scored"
    overlong = "none"
    if rows.overlong_documents:
        fate = f"truncated, losing {rows.truncated_tokens:,} tokens" if rows.truncated_tokens else "split"
        overlong = f"{rows.overlong_documents:,} {fate}"
    unused = rows.unscored_documents + empty_records
    lines = {
        "Documents": f"{rows.documents + empty_records:,}"
        + (f", of which {unused:,} have nothing to score" if unused else ""),
        "Overlong": overlong,
        "Tokens": f"{rows.tokens:,} in {len(rows):,} rows, {scored}",
        "Fill": "not packed to a number of tokens" if fill is None else f"{fill:.1%}",
        "Tokens per step": f"{tokens_per_update:,.0f} on average (ranks: {ranks}, accumulation: {accumulation})",
        "Steps": f"{per_epoch:,} an epoch, " + (f"{min(limits):,} in all" if limits else "with no set end"),
    }
    return "\n".join(["Training data", *(f"  {label:<17}{text}" for label, text in lines.items())])
