"""What a run is about to train on, in a few lines, and warnings of what it loses."""

import math
from typing import Any

from lightning.pytorch.utilities.rank_zero import rank_zero_warn

from lit_loss.data.rows import Rows
from lit_loss.data.samplers import WindowSampler


def summary(rows: Rows, sampler: WindowSampler, trainer: Any, ranks: int) -> str:
    """It counts the steps itself, because the Trainer's estimate would build the loaders before it is time."""
    microbatches, fill = len(sampler), getattr(sampler, "fill", None)
    accumulation = trainer.accumulate_grad_batches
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
    left_out = {"held out": rows.cache.info["documents"] - rows.documents, "empty": rows.cache.info["empty_records"]}
    left_out["with nothing to score"] = rows.unscored_documents
    besides = ", ".join(f"{number:,} {kind}" for kind, number in left_out.items() if number)
    lines = {
        "Documents": f"{rows.documents - rows.unscored_documents:,}" + (f" (besides {besides})" if besides else ""),
        "Overlong": overlong,
        "Tokens": f"{rows.tokens:,} in {len(rows):,} rows, {scored}",
        "Fill": "not packed to a number of tokens" if fill is None else f"{fill:.1%}",
        "Tokens per step": f"{tokens_per_update:,.0f} on average (ranks: {ranks}, accumulation: {accumulation})",
        "Steps": f"{per_epoch:,} an epoch, " + (f"{min(limits):,} in all" if limits else "with no set end"),
    }
    return "\n".join(["Training data", *(f"  {label:<17}{text}" for label, text in lines.items())])


def warn_of_losses(split: str, rows: Rows, max_length: int) -> None:
    if rows.truncated_tokens:
        rank_zero_warn(
            f"{rows.overlong_documents:,} of the {rows.documents:,} {split} documents are truncated to "
            f"max_length={max_length}, which loses {rows.truncated_tokens:,} tokens."
        )
    if rows.unscored_documents:
        rank_zero_warn(
            f"{rows.unscored_documents:,} of the {rows.documents:,} {split} documents have nothing to score, and are "
            f"left out.{' Raise max_length if their answers were cut off.' if rows.truncated_tokens else ''}"
        )
    if rows.overlong_documents and not rows.truncated_tokens and rows.cache.info["has_unscored"]:
        rank_zero_warn(
            f"{rows.overlong_documents:,} of the {rows.documents:,} {split} documents are split at max_length="
            f"{max_length}, so the later part of an answer does not see its prompt. Raise max_length to avoid that."
        )
