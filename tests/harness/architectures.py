"""Training any architecture on padded and packed rows, beside its own loss and gradient on single rows."""

import warnings
from dataclasses import dataclass

import lightning as L
import torch
import torch.nn.functional as F
from transformers import AutoConfig

from lit_loss.models import PretrainedCausalLM
from tests.harness.runs import QUIET, loader_of
from tests.harness.tiny import FIRST_SPECIAL_ID, auto_class_of

TOLERANCE = 1e-4
EXACT, REFUSED, WRONG = "exact", "refused", "wrong"
LAYOUTS = ("right", "left", "packed")
_FILLS = {"input_ids": 1, "labels": -100}


@dataclass
class Finding:
    outcome: str
    detail: str  # the cause of a refusal, or the relative error


def text_rows(lengths=(13, 5, 9, 7, 11)):
    """Each is a batch of one row, whose first two tokens are a prompt."""
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(5, FIRST_SPECIAL_ID, (1, length), generator=generator) for length in lengths]
    return [{"input_ids": ids, "labels": ids.index_fill(1, torch.arange(2), -100)} for ids in rows]


def collated(rows, layout):
    """One batch of single rows. What is not a value for each token, such as images, is joined in order."""
    lengths = [row["input_ids"].shape[1] for row in rows]
    if layout == "packed":
        rows = [row | {"position_ids": torch.arange(n)[None]} for row, n in zip(rows, lengths, strict=True)]
    else:
        rows = [row | {"attention_mask": torch.ones_like(row["input_ids"])} for row in rows]

    def joined(key):
        parts = [row[key] for row in rows if key in row]
        if not key.endswith(("_ids", "attention_mask", "labels")):
            return torch.cat(parts)
        if layout == "packed":
            return torch.cat(parts, dim=1)
        gaps = [(0, max(lengths) - n) if layout == "right" else (max(lengths) - n, 0) for n in lengths]
        padded = zip(parts, gaps, strict=True)
        return torch.cat(
            [F.pad(part, (0, 0) * (part.ndim - 2) + gap, value=_FILLS.get(key, 0)) for part, gap in padded]
        )

    return {key: joined(key) for key in dict.fromkeys(key for row in rows for key in row)}


def own_loss_and_gradient(folder, rows, auto_class=None):
    """transformers' loss on each row alone, as a mean over all tokens, plus what its routers add on one batch."""
    auto_class = auto_class or auto_class_of(AutoConfig.from_pretrained(folder))
    net, report = auto_class.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"], f"transformers does not load what it saved: {sorted(report['missing_keys'])}"
    text = net.config.get_text_config()
    has_routers = hasattr(text, "output_router_logits")
    counts = [(row["labels"][:, 1:] != -100).sum() for row in rows]
    loss = sum(_row_loss(net, row) * count for row, count in zip(rows, counts, strict=True)) / sum(counts)
    if has_routers:
        with_routers, without = (
            net(**collated(rows, "right"), output_router_logits=is_on, use_cache=False).loss for is_on in (True, False)
        )
        loss = loss + (with_routers - without)
    loss.backward()
    return loss.item(), _gradient(net)


def _row_loss(net, row):
    inputs = row | {"attention_mask": torch.ones_like(row["input_ids"]), "use_cache": False}
    output = net(**inputs | {"labels": row["labels"].clone()})
    logits, labels = output.logits[0], row["labels"][0]
    shifted, unshifted = F.cross_entropy(logits[:-1], labels[1:]), F.cross_entropy(logits, labels)
    if output.loss.isclose(unshifted) and not output.loss.isclose(shifted):
        # Decoders of encoder-decoder families, such as BART's, expect labels that are shifted already.
        output = net(**inputs | {"labels": F.pad(row["labels"][:, 1:], (0, 1), value=-100)})
    return output.loss


def _gradient(net):
    gradients = (torch.zeros_like(p) if p.grad is None else p.grad for p in net.parameters())
    return torch.cat([gradient.flatten().double() for gradient in gradients])


def finding_of(folder, microbatches, expected, **options):
    """Fit one update on these microbatches, and compare it with the ``expected`` loss and gradient."""
    found = []
    watch = L.pytorch.callbacks.LambdaCallback(on_before_optimizer_step=lambda *_: found.append(_gradient(module.net)))
    trainer = L.Trainer(
        **QUIET,
        accelerator="cpu",
        logger=False,
        max_steps=1,
        accumulate_grad_batches=len(microbatches),
        callbacks=watch,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*draws random numbers")
        try:
            module = PretrainedCausalLM(folder, **options)
            trainer.fit(module, loader_of(microbatches))
        except (ValueError, UserWarning) as error:
            if not _is_raised_by_lit_loss(error):
                raise
            return Finding(REFUSED, str(error).replace(folder, "The model"))
    loss, gradient = expected
    loss_error = abs(trainer.callback_metrics["train_loss"].item() / loss - 1)
    error = max(((found[0] - gradient).norm() / gradient.norm()).item(), loss_error)
    return Finding(EXACT if error <= TOLERANCE else WRONG, f"{error:.0e}")


def findings_of(folder, rows, expected, layouts=LAYOUTS, **options):
    """By layout, with the rows in two microbatches."""
    halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    return {
        layout: finding_of(folder, [collated(half, layout) for half in halves], expected, **options)
        for layout in layouts
    }


def _is_raised_by_lit_loss(error):
    trace = error.__traceback__
    while trace.tb_next is not None:
        trace = trace.tb_next
    return trace.tb_frame.f_globals["__name__"].startswith("lit_loss.")
