"""What is refused or warned of in a batch for a pretrained model. These run on the host, before any step."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from lit_loss.functional.diffusion.units import kept_of, last_scored, number_runs
from lit_loss.functional.documents import document_offsets
from lit_loss.functional.targets import Targets, label_key
from lit_loss.models.hugging_face.inputs import ROW_KEYS, is_given, laid_out
from lit_loss.models.hugging_face.media import media_in

_BOUNDARY_KEYS = ("cu_seq_lens_q", "seq_idx")  # transformers' other ways to say where packed documents start


def check_dropped_inputs(
    batch: Mapping[str, Any],
    name: str,
    *,
    read: Collection[str],
    unloaded: Collection[str],
    is_passed: Callable[[str], bool],
) -> None:
    """No input that the model would have read is dropped unseen. Keys that mean nothing to it are left alone.

    Args:
        batch: One microbatch.
        name: The model's.
        read: The inputs of the model as it is loaded.
        unloaded: The inputs of its parts that are not loaded.
        is_passed: Whether the module's ``forward`` takes a key.
    """
    for key in (key for key in batch if key not in ROW_KEYS and is_given(batch[key])):
        # A tokenizer adds token types to plain text too, where they are all 0.
        if key in unloaded and not key.endswith("token_type_ids"):
            raise ValueError(f"The batch has `{key}`, but only the text part of {name} is loaded. Set multimodal=True.")
        if key in _BOUNDARY_KEYS and not is_given(batch.get("position_ids")):
            raise ValueError(
                f"The batch has `{key}`, but packed documents are told apart by `position_ids`. Add those."
            )
        if key in read and not is_passed(key):
            warnings.warn(f"{name} would read the batch's `{key}`, but your `forward` does not take it.", stacklevel=1)


def check_no_media(batch: Mapping[str, Any], name: str, inputs_of_model: Collection[str]) -> None:
    """For a module that gives the model only its rows. A tokenizer adds token types to plain text too."""
    for key in batch:
        if (
            key in inputs_of_model
            and key not in ROW_KEYS
            and not key.endswith("token_type_ids")
            and is_given(batch[key])
        ):
            raise ValueError(f"The batch has `{key}`, but as a diffusion model {name} reads only text. Leave it out.")


def check_only_text_is_packed(inputs: Mapping[str, Any], name: str) -> None:
    """No made-up pack can vouch for other inputs.

    Qwen2-VL numbers an image's tokens in three dimensions, and Gemma 3 in transformers takes a token's position for its
    column when it looks up which image the token is in.
    """
    if "input_ids" not in inputs or "position_ids" not in inputs:
        return
    media = media_in(inputs)
    further = [key for key in inputs if key in media or (key not in ROW_KEYS and inputs[key].any())]
    if further and (positions := laid_out(inputs)[0].get("position_ids")) is not None and positions.ndim < 3:
        raise ValueError(
            f"The batch is packed and has `{further[0]}`, which {name} may not place rightly in a pack. Pad the "
            "rows that have it, and leave their `position_ids` out."
        )


def warn_of_later_turns(targets: Targets, end_ids: Sequence[int]) -> None:
    """For a model that looks to its right: a scored end token, then context, then more to score, is a chat's turns."""
    offsets = document_offsets(kept_of(targets), targets.documents)
    document_of = number_runs(torch.zeros_like(offsets) if targets.documents is None else targets.documents)
    is_end = targets.scored & torch.isin(targets.ids, targets.ids.new_tensor(end_ids))
    goes_on = offsets < last_scored(offsets, document_of, targets.scored)
    if ((is_end & goes_on)[:, :-1] & ~targets.scored[:, 1:]).any():
        warnings.warn(
            "A row has several scored answers. A diffusion model lets the earlier ones see the turns after them, which "
            "inference never has. Let each answer end a row of its own, as TextDataModule(row_per_answer=True) does.",
            stacklevel=1,
        )


def warn_of_rows_too_long(batch: Mapping[str, Any], name: str, text_config: Any) -> None:
    """Some models are independent of the split only up to a length, which a trial on short rows cannot show."""
    for limit, change in lengths_that_change_a_row(text_config):
        positions = batch.get("position_ids")
        if (batch[label_key(batch)].shape[-1] if positions is None else positions.max() + 1) > limit:
            warnings.warn(
                f"Beyond {limit} tokens {name} {change}, "
                "so a row's loss depends on its batch mates. Shorten the rows, or take one at a time.",
                stacklevel=1,
            )


def lengths_that_change_a_row(text_config: Any) -> Iterator[tuple[int, str]]:
    settings = getattr(text_config, "rope_parameters", None) or {}
    for rope in (settings, *(inner for inner in settings.values() if isinstance(inner, dict))):  # by layer type
        if rope.get("rope_type") in ("longrope", "dynamic"):
            limit = rope.get("original_max_position_embeddings") or text_config.max_position_embeddings
            yield limit, "changes its rotary positions for the whole microbatch"
    # Doge keeps its best keys by `topk`. A repeated token ties, and how that is settled depends on the row's width.
    if limit := getattr(text_config, "keep_window_size", None):
        yield limit, "drops keys in an order that depends on the microbatch's width"
