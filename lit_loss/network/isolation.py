"""Testing whether a Hugging Face model, called as the module calls it, treats a packed document as it would alone."""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_loss.functional.documents import number_documents
from lit_loss.functional.targets import TOKEN_KEYS, per_token_entries
from lit_loss.network.outputs import Outputs
from lit_loss.network.probing import differ, is_coarse, probing, token_errors, tolerance_of
from lit_loss.network.view import LogitsOf, Network
from lit_loss.parallel.vocabulary import all_columns

PACKING_ADVICE = (
    "The rows are packed, but the model lets one document change another's logits. A causal Hugging Face model needs "
    "`position_ids`, use_cache=False and no 2-D `attention_mask`; an encoder needs a 4-D mask. Some architectures "
    "cannot keep documents apart at all. Pass those arguments, use one of `lit_loss.models`, or don't pack."
)
COLUMN_ADVICE = (
    "The rows are packed, but the model gives a document other logits far into a pack than at its start. Keep packs to "
    "at most {limit} tokens, or don't pack."
)

PADDING_ADVICE = (
    "The rows are padded on the left, and the model gives a row other logits after padding than without. Pad on the "
    "right, or wrap the model as `lit_loss.models.PretrainedCausalLM(name)`."
)

_LENGTH = 4
_PERIOD = 7  # the length of the long pack's documents; odd, so that chunks of a power of two cut through one
_COMPARED_FEATURES = 256


class Packs(NamedTuple):
    """What the probes must know of a window's batches with ``position_ids``. All ranks agree on it."""

    has_positions: bool = False
    has_mask: bool = False
    longest: int = 0  # of the rows that hold several documents

    @classmethod
    def of(cls, batch: Mapping[str, Any]) -> "Packs":
        if batch.get("position_ids") is None or (entries := entries_to_probe(batch)) is None:
            return cls()
        positions, mask = entries["position_ids"], entries.get("attention_mask")
        is_packed = number_documents(positions, None if mask is None else mask != 0).any()
        return cls(True, mask is not None, positions.shape[1] if is_packed else 0)

    @classmethod
    def joined(cls, parts: Iterable["Packs"]) -> "Packs":
        return cls(*map(max, zip(cls(), *parts, strict=True)))


class PackingProbe:
    """What made-up packs have shown of a module so far.

    A sharding engine needs the same forward passes on every rank. So a probe is due when ``packs``, which tells of all
    ranks' batches, says so. It then runs on each rank, whatever that rank's own batch holds.
    """

    def __init__(self) -> None:
        self.packs = Packs()
        self.leaks: bool | None = None
        self.counts_padding: bool | None = None
        self.column_limit: int | None = None  # the longest pack that is exact, if a longer one is known not to be
        self._declared_limit: int | None = None
        self._longest_tried = 0

    @torch.compiler.disable
    def try_neighbours(self, module: nn.Module, batch: Mapping[str, Any], logits_of: LogitsOf) -> None:
        """Does a document get other logits after one neighbour than before another? This takes two tiny passes."""
        self.leaks = False
        if not has_hugging_face_model(module) or entries_to_probe(batch) is None:
            return
        columns = torch.arange(2 * _LENGTH, device=batch["input_ids"].device)
        own, neighbour = columns[:_LENGTH] + 2, columns[_LENGTH:] - 1
        with probing(module):
            after, before = (
                all_columns(logits_of(self._made_up(module, batch, torch.cat(parts), columns % _LENGTH)))[0]
                for parts in ((neighbour.flip(0), own), (own, neighbour))
            )
        self.leaks = differ(module, after[_LENGTH : 2 * _LENGTH], before[:_LENGTH])
        self.column_limit = self._declared_limit = _declared_column_limit(module)

    @torch.compiler.disable
    def try_left_padding(self, module: nn.Module, device: torch.device, logits_of: LogitsOf) -> None:
        """Does a row get other logits after padding than before it? This takes one tiny pass."""
        ids = torch.arange(2 * _LENGTH, device=device) + 2
        ids, mask = (torch.stack([row, row.roll(_LENGTH)]) for row in (ids, (ids < _LENGTH + 2).long()))
        with probing(module):
            before, after = all_columns(logits_of({"input_ids": ids, "attention_mask": mask}))
        self.counts_padding = differ(module, after[_LENGTH:], before[:_LENGTH])

    @property
    def has_longer_pack(self) -> bool:
        """Whether there is a pack that is neither known to be exact nor known not to be."""
        longest = self.packs.longest
        return max(self._longest_tried, 2 * _LENGTH) < longest <= (self._declared_limit or longest)

    @torch.compiler.disable
    def try_columns(
        self, module: nn.Module, batch: Mapping[str, Any], run: Callable[[Mapping[str, Any]], Outputs]
    ) -> None:
        """Do the copies of one document that fill the longest pack so far get the same outputs? This takes one pass."""
        known_to_be_exact, self._longest_tried = max(self._longest_tried, 2 * _LENGTH), self.packs.longest
        if entries_to_probe(batch) is None:
            return
        length = self.packs.longest
        positions = torch.arange(length, device=batch["input_ids"].device) % _PERIOD
        with probing(module):
            outputs = run(self._made_up(module, batch, positions + 2, positions))
        if outputs.values.ndim != 3 or outputs.shape[1] not in (length, 2 * length):  # block diffusion doubles a row
            return  # the step refuses such outputs
        values, start = outputs.values[0, :, :_COMPARED_FEATURES], 0 if outputs.part is None else outputs.part.start
        whole = outputs.over_slices(F.pad(values.float(), (0, 0, start, length))[:length])
        errors, tolerance = token_errors(whole, whole[positions]), tolerance_of(module, values)
        if not getattr(module, "shift", False):  # an encoder notices that the last copy is cut short
            errors = errors[: length - length % _PERIOD]
        if is_coarse(tolerance):
            limits = [known_to_be_exact] if errors[-4 * _PERIOD :].median() > tolerance else []
        else:
            by_copy = F.pad(errors, (0, -len(errors) % _PERIOD)).view(-1, _PERIOD).mean(1)
            limits = (_PERIOD * (by_copy > tolerance).nonzero()[:1, 0]).tolist()
        self.column_limit = min(filter(None, [self.column_limit, *limits]), default=None)

    def try_what_is_due(
        self,
        module: nn.Module,
        batch: Mapping[str, Any],
        logits_of: LogitsOf,
        run: Callable[[Mapping[str, Any]], Outputs],
    ) -> None:
        if self.leaks is None:
            self.try_neighbours(module, batch, logits_of)
        if self.has_longer_pack:
            self.try_columns(module, batch, run)

    def harm(self, documents: Tensor | None, kept: Tensor | None) -> tuple[Tensor, str] | None:
        """If the model has a fault: whether rows with these documents would suffer from it, and the advice."""
        if documents is not None and self.leaks:
            return documents.any(), PACKING_ADVICE
        if documents is None or self.column_limit is None:
            return None
        is_beyond = documents[:, self.column_limit :] > 0  # a row's first document is where it would be
        is_beyond = is_beyond if kept is None else is_beyond & kept[:, self.column_limit :]
        return is_beyond.any(), COLUMN_ADVICE.format(limit=self.column_limit)

    def _made_up(self, module: nn.Module, batch: Mapping[str, Any], ids: Tensor, positions: Tensor) -> dict[str, Any]:
        """A pack with the keys of ``batch``. Images and the like are left out, since it has no tokens for them."""
        network, tokens = Network(module), batch["input_ids"]
        media = _inputs_of_models(module) - {*TOKEN_KEYS, *network.forward_call.required}
        entries = per_token_entries(batch)
        others = {key: batch[key] for key in batch if key not in entries and key not in media}
        rows = len(tokens) if any(map(network.receives, others)) else 1  # those may hold a value for each row
        made_up = {key: values.new_zeros(rows, len(ids)) for key, values in entries.items()}
        for key, values in others.items():
            if isinstance(values, Tensor) and values.shape[:2] == tokens.shape:
                made_up[key] = values[:rows, :1].repeat_interleave(len(ids), dim=1)
        is_like_packs = "position_ids" in entries or not self.packs.has_positions
        made_up.pop("attention_mask", None)
        if "attention_mask" in entries if is_like_packs else self.packs.has_mask:
            made_up["attention_mask"] = entries.get("attention_mask", tokens).new_ones(rows, len(ids))
        return others | made_up | {"input_ids": ids.repeat(rows, 1), "position_ids": positions.repeat(rows, 1)}


def has_hugging_face_model(module: nn.Module) -> bool:
    return bool(hugging_face_models_in(module))


def hugging_face_models_in(module: nn.Module) -> list[Any]:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return [child for child in module.modules() if isinstance(child, base)]


def _inputs_of_models(module: nn.Module) -> set[str]:
    return {
        name for model in hugging_face_models_in(module) for name in inspect.signature(type(model).forward).parameters
    }


def _declared_column_limit(module: nn.Module) -> int | None:
    """Llama 4 scales and chunks its attention by column. Half precision would hide that from the probe."""
    limits = []
    for config in (model.config for model in hugging_face_models_in(module)):
        limits += [config.floor_scale - 1] if getattr(config, "attn_temperature_tuning", False) else []
        is_chunked = "chunked_attention" in (getattr(config, "layer_types", None) or ())
        limits += [config.attention_chunk_size] if is_chunked else []
    return min(filter(None, limits), default=None)


def entries_to_probe(batch: Mapping[str, Any]) -> dict[str, Tensor] | None:
    """The batch's values for each token, or None if the user has taken charge of what attends to what."""
    if not isinstance(batch.get("input_ids"), Tensor) or batch["input_ids"].ndim != 2:
        return None
    entries = per_token_entries(batch)
    is_users = any(batch.get(key) is not None and key not in entries for key in ("attention_mask", "position_ids"))
    return None if is_users else entries
