"""A batch with every target masked, which the probe shows to the network again and again with some tokens changed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor

from lit_loss.functional.cross_entropy import IGNORE_INDEX
from lit_loss.functional.diffusion.blocks import doubled_batch, logit_columns
from lit_loss.functional.diffusion.noise import CLEAN_RATE
from lit_loss.functional.diffusion.units import diffusion_targets, kept_of
from lit_loss.functional.documents import document_offsets, visible_tokens
from lit_loss.functional.targets import TOKEN_KEYS, per_token_entries
from lit_loss.mixins.diffusion.options import DiffusionOptions
from lit_loss.network.outputs import Outputs
from lit_loss.network.probing import tolerance_of
from lit_loss.network.traces import same_state
from lit_loss.network.view import Network, overrides
from lit_loss.parallel.sequence import SLICE_KEY
from lit_loss.parallel.vocabulary import all_columns
from lit_loss.window.step import Step

_RATE = 0.5  # far from 0 and 1, where a network's function of the rate may be infinite


@dataclass(frozen=True)
class Use:
    """How the network is about to be called, which is how the probe calls it."""

    is_sampling: bool = False  # then there are no answers, and no clean copy beside a block model's rows
    may_fuse: bool = True
    step: Step | None = None  # tells which slice of the rows this rank takes


class Shown(NamedTuple):
    """The tokens of one pass, each ``[rows, length]``."""

    noised: Tensor
    clean_copy: Tensor  # the second half of a block model's rows
    answers: Tensor  # the `input_ids` and `labels` of the batch that `denoise` gets
    rate: float = _RATE
    reverses_positions: bool = False


class Rows:
    """The batch's tokens are on the host. Its other entries stay as they are, and so does its layout."""

    def __init__(self, module: DiffusionOptions, batch: Mapping[str, Any], use: Use) -> None:
        self.module, self.use, self.tolerance = module, use, 0.0
        self.batch = {k: v.cpu() if k in TOKEN_KEYS and isinstance(v, Tensor) else v for k, v in batch.items()}
        self.ids = ids = self.batch["input_ids"].long()
        to_fill = {"labels": ids.masked_fill(ids != module.mask_token_id, IGNORE_INDEX)} if use.is_sampling else {}
        self._targets = targets = diffusion_targets(self.batch | to_fill, shift_logits=module.shift_logits)
        self.scored, self.kept = targets.scored, kept_of(targets)
        self.documents = torch.zeros_like(ids) if targets.documents is None else targets.documents
        self._offsets = document_offsets(self.kept, targets.documents)
        self.blocks = self._offsets // (module.block_size or ids.shape[1] + 1)
        self.is_doubled = module.block_size is not None and not use.is_sampling
        self.predicted_at = logit_columns(targets, module.block_size if self.is_doubled else None, module.shift_logits)
        # A network that is trained on a corruption of the user's need not know the mask id.
        masked = self.scored & (not overrides(module, "corrupt_tokens"))
        self.plain = Shown(ids.masked_fill(masked, module.mask_token_id), ids, ids)

    def others(self) -> Tensor:
        """``[rows, length]``: another id for each position, but for the first and last of a packed document.

        A network may find the documents by those tokens. An id that repeats in a prompt stays too, since it may hold
        the places of an image. The new ids are two of the text's, so they are in the vocabulary.
        """
        is_first = self._offsets == 0
        is_last = F.pad(is_first | ~self.kept, (0, 1), value=True)[:, 1:]
        is_edge = (is_first | is_last) & self.kept
        is_prompt = self.kept & ~self.scored
        repeated = self.ids[:, 1:][is_prompt[:, 1:] & is_prompt[:, :-1] & (self.ids.diff() == 0)]
        is_placeholder = torch.isin(self.ids, repeated)
        is_text = self.kept & (self.ids != self.module.mask_token_id) & ~is_placeholder
        is_plain = is_text & ~torch.isin(self.ids, self.ids[is_edge | ~self.kept])
        choices = [*self.ids[is_plain][:64].tolist(), *self.ids[is_text][:64].tolist(), 0, 1, 2]
        first, second, *_ = (choice for choice in dict.fromkeys(choices) if choice != self.module.mask_token_id)
        is_separator = is_edge & self.documents.any(1, keepdim=True)
        stays = is_separator | (is_placeholder & is_prompt)
        return torch.where(stays, self.ids, torch.where(self.ids == first, second, first))

    def only(self, rows: list[int]) -> "Rows":
        """Just these rows, unless the network gets an input that may or may not hold a value for each row."""
        entries, count, network = per_token_entries(self.batch), len(self.ids), Network(self.module)
        rest = {key: values for key, values in self.batch.items() if key not in entries and values is not None}
        by_row = {key: rest.pop(key) for key in ("sample_id", "group_id") if isinstance(rest.get(key), Tensor)}
        if any(network.receives(key, may_fuse=self.use.may_fuse) for key in rest):
            return self
        entries |= {key: values for key, values in by_row.items() if values.shape[:1] == (count,)}
        return Rows(self.module, self.batch | {key: values[rows] for key, values in entries.items()}, self.use)

    def without_columns(self, dropped: Tensor) -> "Rows":
        """The rows without the columns of a ``[length]`` mask."""
        whole = self.batch | per_token_entries(self.batch)
        fitting = {k: v for k, v in whole.items() if isinstance(v, Tensor) and v.shape[:2] == self.ids.shape}
        return Rows(self.module, whole | {k: v[:, ~dropped.to(v.device)] for k, v in fitting.items()}, self.use)

    def read(self, shown: Shown, places: Tensor) -> Tensor:
        """One pass. The logits or hidden states at ``[n, 2]`` rows and columns, or NaN where the network gives none."""
        with same_state(self.module):  # so that neither noise nor what the last pass left makes a difference
            outputs = self._run(shown)
        self.tolerance = tolerance_of(self.module, outputs.values)
        rows, columns = places.to(outputs.values.device).T
        start, width = 0 if outputs.part is None else outputs.part.start, outputs.values.shape[1]
        is_here = (start <= columns) & (columns < start + width)
        values = outputs.values[rows, (columns - start).clamp(0, width - 1)].float()
        values = outputs.over_slices(all_columns(values.masked_fill(~is_here[:, None], 0), outputs.softmax.shard))
        if outputs.head is not None:
            outputs.zero()  # an engine expects the head to be gathered in every pass
        return values.masked_fill((columns >= outputs.shape[1])[:, None], torch.nan).cpu()

    def _run(self, shown: Shown) -> Outputs:
        module, batch, ids = self.module, dict(self.batch), shown.noised
        rates = torch.full_like(ids, shown.rate, dtype=module._rate_dtype())
        if not self.use.is_sampling:
            batch["input_ids"] = shown.answers.to(batch["input_ids"].dtype)
            if (labels := batch.get("labels")) is not None:
                batch["labels"] = torch.where(self.scored, shown.answers.to(labels.dtype), labels)
        if module.block_size is not None and self.is_doubled:
            batch = doubled_batch(batch, self._targets, module.block_size)
            ids, rates = torch.cat([ids, shown.clean_copy], 1), F.pad(rates, (0, ids.shape[1]), value=CLEAN_RATE)
        elif module.block_size is not None:
            up_to_own = self.blocks[:, None, :] <= self.blocks[:, :, None]
            batch |= {"attention_mask": visible_tokens(self.kept, None, up_to_own), "position_ids": self._offsets}
        if shown.reverses_positions:
            batch["position_ids"] = batch["position_ids"].flip(-1)
        answers = batch["input_ids"].to(module.device)
        seen = move_data_to_device(batch | {"input_ids": ids, "mask_rate": rates}, module.device)

        def denoise(seen: Mapping[str, Any]) -> Tensor:
            clean = seen[SLICE_KEY].take(answers) if SLICE_KEY in seen else answers
            rest = {key: values for key, values in seen.items() if key != "mask_rate"} | {"input_ids": clean}
            return module.denoise(seen["input_ids"], seen["mask_rate"], rest)  # type: ignore[operator]

        logits_of = None if self.use.is_sampling else denoise
        return Network(module).run(seen, self.use.step, logits_of, may_fuse=self.use.may_fuse)


def made_up_batch(module: DiffusionOptions, use: Use, *, is_padded: bool, is_packed: bool) -> dict[str, Tensor]:
    """Two short rows, for a network that is known to take rows of any length and to need no other input."""
    length, size = min(max(12, (module.block_size or 0) + 4), 40), module.vocab_size or 3
    columns = torch.arange(length, device="cpu").repeat(2, 1)
    ids = (size // 2 + columns) % size  # special tokens tend to lie at either end
    ids = torch.where(ids == module.mask_token_id, (ids + 1) % size, ids)
    ends = columns.new_tensor([[length], [length - 3 * is_padded]])
    batch = {"input_ids": ids.masked_fill((columns > 0) & use.is_sampling, module.mask_token_id)}
    if is_padded:
        batch["attention_mask"] = (columns < ends).long()
    if is_packed:
        batch["position_ids"] = torch.stack([columns[0], columns[1] % (length // 2)])
    return batch
