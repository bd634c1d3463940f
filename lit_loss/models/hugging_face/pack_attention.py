"""One layer's attention on a pack, document by document.

The layer's own attention function runs on batches of documents, under the model's own rule for its mask. So windows,
soft caps, sinks and dropout apply as they would on the whole pack.
"""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from lit_loss.functional.attention.ragged import Documents, Group
from lit_loss.functional.attention.varlen import can_use_varlen, varlen_attention
from lit_loss.functional.attention.visibility import Visibility, sees_block
from lit_loss.functional.attention.within import group_mask
from lit_loss.models.hugging_face.attention_interface import DeferredMask

_CHANGE_THE_SCORES = ("softcap", "s_aux", "position_bias")


class Pack:
    """The documents of a microbatch. Making one reads the device.

    Args:
        visibility: Its documents and blocks. Whether attention is causal is for the model to say.
        positions: ``[rows, length]``, if the model's rule for its mask knows nothing of these rows and is to be asked
            about these positions. Otherwise it is asked about the columns.
        mirrors_rule: Make a causal model look both ways: a token also sees the later ones that would see it.
    """

    def __init__(self, visibility: Visibility, positions: Tensor | None = None, *, mirrors_rule: bool = False) -> None:
        self.documents, self.blocks, self.positions = Documents(visibility.documents), visibility.blocks, positions
        self.mirrors_rule, self.was_attended = mirrors_rule, False
        self.tensor_options: set[str] = set()  # the keywords under which layers have handed tensors to their attention

    def flash_options(self) -> dict[str, Any]:
        """The documents' lengths, by the keywords that transformers hands to flash attention."""
        lengths = {"cu_seq_lens": self.documents.boundaries, "max_length": self.documents.longest}
        return {f"{name}_{side}": value for name, value in lengths.items() for side in "qk"}


def is_flash(implementation: str) -> bool:
    return "flash" in implementation


def with_padding_as(number: int, documents: Tensor, given_mask: Tensor | None) -> Tensor:
    """The documents of rows whose padding has been moved to the end, with this number at the padding.

    By its positions, each token of padding would be a document, and the backward pass of flash attention sets aside
    memory for 128 further tokens for each document.
    """
    if given_mask is None:
        return documents
    columns = torch.arange(documents.shape[1], device=documents.device)
    return documents.masked_fill(columns >= (given_mask.expand_as(documents) != 0).sum(1, keepdim=True), number)


def attend_in_pack(
    own: str,
    attend: Callable[..., Any],
    mask: DeferredMask,
    pack: Pack,
    options: Mapping[str, Any],
    *parts: Tensor,
) -> Tensor:
    """From the query, key and value to the result, each ``[rows, heads, length, head_width]``.

    ``attend`` is the layer's function for its ``own`` implementation, and ``options`` are the keywords for it.
    """
    if any((len(part), part.shape[2]) != pack.documents.shape for part in parts):
        raise ValueError("its attention does not have one query and one key for each token")
    pack.was_attended = True
    if is_flash(own):
        flash = partial(attend, **{**options, "position_ids": None, **pack.flash_options()})
        return pack.documents.end_to_end(
            lambda *tokens: flash(*(part.transpose(0, 1)[None] for part in tokens), None)[0][0], *parts
        )
    masks: _GroupMasks = mask.once(partial(_GroupMasks, mask, pack))
    if own != "sdpa" or (is_causal := masks.is_causal) is None:
        return pack.documents.in_groups(
            lambda index, *group: attend(*group, masks.built[index], **options)[0].transpose(1, 2), *parts
        )
    is_plain = not options.get("dropout") and all(options.get(name) is None for name in _CHANGE_THE_SCORES)
    if is_plain and can_use_varlen(*parts, is_causal=is_causal):
        return varlen_attention(pack.documents, *parts, is_causal=is_causal, scale=options.get("scaling"))

    def without_rule(index: int, *group: Tensor) -> Tensor:
        real = None if is_causal else group_mask(pack.documents.groups[index], None)
        return attend(*group, real, **{**options, "is_causal": is_causal})[0].transpose(1, 2)

    return pack.documents.in_groups(without_rule, *parts)


class _GroupMasks:
    """The parts of the model's mask that lie inside the documents."""

    def __init__(self, mask: DeferredMask, pack: Pack) -> None:
        self._build, self._arguments, self._pack = mask.build, mask.arguments, pack

    @cached_property
    def is_causal(self) -> bool | None:
        """True if a token sees its document up to itself, False if it sees all of it, and None under any other rule.

        transformers' windows and chunks show a token one unbroken span, so it is enough to ask about the span's ends.
        Rules of a model's own, which transformers marks with ``use_vmap``, may do anything.
        """
        if self._pack.blocks is not None or self._arguments.get("use_vmap"):
            return None
        findings = []
        for rows, columns, _ in self._pack.documents.groups:
            following = torch.cat([columns[:, 1:], columns[:, -1:]], 1)
            keys = (columns[:, :1], columns, following, columns[:, -1:])
            first, own, after, last = (self._sees(rows, rows.new_zeros(()), columns, key) for key in keys)
            is_causal = first & own & (~after | (following == columns))
            findings.append(torch.stack([is_causal.all(), (first & own & last).all()]))
        is_causal, sees_all = torch.stack(findings).all(0).tolist()
        return True if is_causal else False if sees_all else None

    @cached_property
    def built(self) -> list[Any]:
        """One for each group, in the form that the model's implementation takes."""
        return [self._built_for(group) for group in self._pack.documents.groups]

    def _built_for(self, group: Group) -> Any:
        blocks, (count, width) = self._pack.blocks, group.columns.shape

        def is_visible(document: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            row, query, key = group.rows[:, 0][document], group.columns[document, query], group.columns[document, key]
            visible = self._sees(row, head, query, key)
            return visible if blocks is None else visible & sees_block(blocks[row, query], blocks[row, key])

        changes = {"batch_size": count, "q_length": width, "kv_length": width, "attention_mask": group.is_real}
        if "cache_position" in self._arguments:  # early releases of transformers 5 give the queries' columns instead
            changes["cache_position"] = torch.arange(width, device=group.columns.device)
        skips = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return self._build(**self._arguments | changes | skips | {"mask_function": is_visible})

    def _sees(self, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        rule, positions, kept = (
            self._arguments["mask_function"],
            self._pack.positions,
            self._arguments["attention_mask"],
        )
        if positions is not None:
            query, key = positions[row, query], positions[row, key]
            if self._pack.mirrors_rule:
                query, key = torch.maximum(query, key), torch.minimum(query, key)
            return rule(row, head, query, key)
        return rule(row, head, query, key) if kept is None else rule(row, head, query, key) & kept[row, key]
