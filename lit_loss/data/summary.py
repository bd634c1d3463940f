"""What a run is about to train on, in a few lines, and warnings of what it loses."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

from lightning.pytorch.utilities.rank_zero import rank_zero_warn

from lit_loss.data.corpus import Portion, RowSet
from lit_loss.data.pairs import OVERLONG_ADVICE
from lit_loss.data.samplers import WindowSampler
from lit_loss.data.streamed_corpus import StreamedCorpus
from lit_loss.loops.plan import accumulation_in, plan_updates


def summary(training: RowSet, sampler: WindowSampler, trainer: Any, ranks: int, columns: Sequence[str] | None) -> str:
    """Without a Trainer, it says nothing of steps. ``columns`` are given if the rows are prompts."""
    portions, fill = training.portions, getattr(sampler, "fill", None)
    epoch = [rows for portion in portions for rows in portion.epoch]
    tokens, scored = sum(rows.tokens for rows in epoch), sum(rows.scored_tokens for rows in epoch)
    if columns is not None:
        lines = [("Prompts", _documents(portions)), *_shares(portions), ("Overlong", _overlong(portions))]
        lines += [("Tokens", f"{tokens:,} in {len(training.dataset):,} prompts"), ("Columns", _listed(columns))]
        return _table(lines + ([] if trainer is None else _steps(tokens, len(sampler), trainer, ranks)), set())
    has_pairs = portions[0].rows.cache.has_pairs
    items = f"{len(training.dataset):,} {'pairs' if has_pairs else 'rows'}"
    lines = [
        ("Pairs" if has_pairs else "Documents", _documents(portions)),
        *_shares(portions),
        ("Overlong", _overlong(portions)),
        ("Tokens", f"{tokens:,} in {items}, {scored / max(tokens, 1):.1%} scored"),
        ("Fill", "not packed to a number of tokens" if fill is None else f"{fill:.1%}"),
        *([] if trainer is None else _steps(tokens, len(sampler), trainer, ranks)),
    ]
    return _table(lines, {key for portion in portions for key in portion.rows.cache.notes.unread_keys})


def stream_summary(corpus: StreamedCorpus, update: str, trainer: Any, columns: Sequence[str] | None) -> str:
    streams, held_out = corpus.streams, len(corpus.held_out_identities)
    items = "Prompts" if columns is not None else "Pairs" if streams[0].encoder.reader.gives_pairs else "Documents"
    lines = [(items, f"streamed (besides {held_out:,} held out)")]
    lines += [] if columns is None else [("Columns", _listed(columns))]
    total = sum(stream.weight or 0 for stream in streams)
    for stream in streams if len(streams) > 1 else ():
        share = f"{stream.weight / total:.1%} of the documents" if stream.weight else "each document once"
        lines.append(("Source", f"{stream.name}: {share}"))
    lines.append(("Each step", update))
    if trainer is not None:
        lines.append(("Steps", f"{trainer.max_steps:,} at most" if trainer.max_steps >= 0 else "not known in advance"))
    return _table(lines, corpus.unread_keys())


def _listed(columns: Sequence[str]) -> str:
    return textwrap.shorten(", ".join(columns), 1000, placeholder=" ...") or "none"


def _table(lines: list[tuple[str, str]], unread_keys: set[str]) -> str:
    lines = lines + [("Unread keys", ", ".join(sorted(unread_keys)))] * bool(unread_keys)
    return "\n".join(["Training data", *(f"  {label:<17}{text}" for label, text in lines)])


def _documents(portions: Sequence[Portion]) -> str:
    has_pairs = portions[0].rows.cache.has_pairs
    empty = "with nothing to compare" if has_pairs else "empty"
    unscored = "too long or with nothing to score" if has_pairs else "with nothing to score"
    if portions[0].rows.cache.has_prompts:
        are_all_long = all(p.rows.documents == p.rows.scored_documents + p.rows.overlong_documents for p in portions)
        unscored = "too long" if are_all_long else "too long or with nothing to score"
    left_out = {
        "held out": sum(portion.held_out for portion in portions),
        "copies of held-out ones": sum(portion.copies for portion in portions),
        empty: sum(portion.rows.cache.info["empty_records"] for portion in portions),
        unscored: sum(portion.rows.documents - portion.rows.scored_documents for portion in portions),
    }
    besides = ", ".join(f"{number:,} {kind}" for kind, number in left_out.items() if number)
    return f"{sum(portion.rows.scored_documents for portion in portions):,}" + (f" (besides {besides})" * bool(besides))


def _shares(portions: Sequence[Portion]) -> list[tuple[str, str]]:
    documents = [sum(rows.scored_documents for rows in portion.epoch) for portion in portions]
    scored = [sum(rows.scored_tokens for rows in portion.epoch) for portion in portions]
    return [
        (
            "Source",
            f"{portion.name}: {own_documents / sum(documents):.1%} of the documents, {own_scored / sum(scored):.1%} of "
            f"the {'prompt' if portion.rows.cache.has_prompts else 'scored'} tokens, "
            f"{own_documents / portion.rows.scored_documents:.2f} passes an epoch",
        )
        for portion, own_documents, own_scored in zip(portions, documents, scored, strict=True)
        if portion.name is not None
    ]


def _overlong(portions: Sequence[Portion]) -> str:
    documents = sum(portion.rows.overlong_documents for portion in portions)
    lost = sum(portion.rows.truncated_tokens for portion in portions)
    otherwise = "left out" if portions[0].rows.cache.has_pairs or portions[0].rows.cache.has_prompts else "split"
    return f"{documents:,} {f'truncated, losing {lost:,} tokens' if lost else otherwise}" if documents else "none"


def _steps(tokens: int, microbatches: int, trainer: Any, ranks: int) -> list[tuple[str, str]]:
    """Not by the Trainer's estimate, which would build the loaders before it is time."""
    plan, accumulation = plan_updates(trainer, microbatches), accumulation_in(trainer, 0)
    tokens_per_update = tokens / max(math.ceil(microbatches / accumulation), 1)
    first = "in the first epoch" if plan.is_scheduled else "an epoch"
    in_all = f"{plan.total():,.0f} in all" if plan.total() < math.inf else "with no set end"
    return [
        ("Tokens per step", f"{tokens_per_update:,.0f} on average (ranks: {ranks}, accumulation: {accumulation})"),
        ("Steps", f"{plan.in_epochs(1):,.0f} {first}, {in_all}"),
    ]


def warn_of_losses(split: str, portion: Portion, max_length: int) -> None:
    rows = portion.rows
    noun = "prompts" if rows.cache.has_prompts else "pairs" if rows.cache.has_pairs else "documents"
    of_all = f"of the {rows.documents:,} {split} {noun}" + (f" of {portion.name}" if portion.name else "")
    if rows.truncated_tokens:
        rank_zero_warn(
            f"{rows.overlong_documents:,} {of_all} are truncated to max_length={max_length}, which loses "
            f"{rows.truncated_tokens:,} tokens."
        )
    unsplit = 0 if rows.truncated_tokens or not rows.cache.has_pairs else rows.overlong_documents
    if unsplit:
        rank_zero_warn(
            f"{unsplit:,} {of_all} are longer than max_length={max_length}, and are left out, since a pair can't be "
            f"split. {OVERLONG_ADVICE}"
        )
    if rows.cache.has_prompts and (unsplit := rows.overlong_documents):
        rank_zero_warn(
            f"{unsplit:,} {of_all} are longer than max_length={max_length}, and are left out, since a prompt is never "
            "cut. Raise max_length to keep them."
        )
    if (unscored := rows.documents - rows.scored_documents - unsplit) > 0:
        advice = " Raise max_length if their answers were cut off." if rows.truncated_tokens else ""
        rank_zero_warn(f"{unscored:,} {of_all} have nothing to score, and are left out.{advice}")
    if rows.overlong_documents > unsplit and not rows.truncated_tokens and rows.cache.info["has_unscored"]:
        rank_zero_warn(
            f"{rows.overlong_documents:,} {of_all} are split at max_length={max_length}, so the later part of an "
            "answer does not see its prompt. Raise max_length to avoid that."
        )
    if portion.copies:
        others = "held out" if split == "train" else "trained on or in another held-out set"
        rank_zero_warn(
            f"{portion.copies:,} {split} {noun}{f' of {portion.name}' if portion.name else ''} are left out, since "
            f"a copy of each is {others}."
        )
