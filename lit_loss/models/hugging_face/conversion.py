"""Finding out whether a causal model can be made to look to its right, and how far each of its layers then looks.

It can if its tokens meet only in attention that obeys a mask, and know their places only from ``position_ids``. Then
the order of a row's columns means nothing to it. So the trial writes a document backwards, between the tokens of
another, with the mask and the positions that undo that. The logits must be those that the model gives the plain
document. A recurrence, a convolution, a causal buffer, a bias by column and a limit on an expert's tokens all fail it.
"""

import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lit_loss.data.extras import import_extra
from lit_loss.models.hugging_face.by_document import implementation_of, takes_whole_masks
from lit_loss.models.hugging_face.inputs import inputs_of
from lit_loss.models.hugging_face.loading import one_layer_of_each_kind
from lit_loss.models.hugging_face.reach import CHUNKED, FULL, SLIDING, Reach
from lit_loss.models.hugging_face.routers import routers_of
from lit_loss.network.probing import differ, probing, token_errors
from lit_loss.patches import Patches
from lit_loss.strategies.weights.unread import peeking

_LENGTH = 8
_SHORT_REACH = 3  # the windows and chunks of the trial, so that they show in its short rows
_RECURRENT_KINDS = ("conv", "hybrid", "linear", "mamba", "recurrent")  # as parts of the names in `layer_types`
_ADVICE = "Choose a model whose layers all use ordinary attention, such as a Llama, Qwen3, Gemma or Mixtral."


def check_is_decoder(config: Any, name: str, encoders: tuple[str, ...]) -> None:
    """transformers would load many an encoder with a new, untrained head, and call that a causal model."""
    transformers = import_extra("transformers")
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if is_encoder or config.is_encoder_decoder:
        raise ValueError(
            f"{name} has type {config.model_type}, which is no causal model. Of the others, only {', '.join(encoders)} "
            "are known to obey masks and positions. Give it a LightningModule of your own, with one of the mixins."
        )


def check_takes_masks(implementation: str, name: str) -> None:
    if not takes_whole_masks(implementation):
        raise ValueError(
            f"{name} needs a mask to look to its right, which attn_implementation={implementation!r} does not take. "
            'Leave that out, or set it to "sdpa" or "eager".'
        )


def call_options(net: Any) -> dict[str, Any]:
    """No cache, and no routers' loss, which the model would work out from a mask that it takes to be 2-D."""
    has_routers = getattr(net.config.get_text_config(), "output_router_logits", False)
    return {"use_cache": False} | ({"output_router_logits": False} if has_routers else {})


def tried_reach(net: Any, name: str, first_position: int) -> Reach:
    """The reach of the model's layers. A model that can't be converted is refused."""
    config = net.config.get_text_config()
    check_takes_masks(implementation_of(net), name)
    declared = Reach.of_decoder(config)
    if (cause := _plain_obstacle(net, declared)) is not None:
        raise ValueError(f"{name} can't be made a diffusion model: {cause}. {_ADVICE}")
    with Patches() as patches, peeking(net.parameters()), probing(net):
        for setting in ("sliding_window", "attention_chunk_size"):
            if vars(config).get(setting):
                patches.set(config, setting, _SHORT_REACH)
        try:
            kinds = _tried_kinds(net, first_position)
        except _CannotRunError as error:  # as with a kernel for a device that the model is not on yet
            warnings.warn(f"{name} does not run here, so its conversion is untested ({error}).", stacklevel=1)
            return declared
        except ValueError as error:
            raise ValueError(f"{name} can't be made a diffusion model: {error}. {_ADVICE}") from error.__cause__
    return replace(declared, kinds=kinds)


def warn_of_router_loss(net: Any, name: str) -> None:
    routers = routers_of(net)
    if routers is not None and routers.weight:
        warnings.warn(
            f"{name} is a mixture of experts, and diffusion trains it without its load-balancing loss, so its experts' "
            "loads may drift apart. To accept that, set router_loss_weight=0.",
            stacklevel=1,
        )


def widest_row(net: Any) -> int | None:
    """Llama 4 scales its queries by their column, from a column on that no short trial reaches."""
    config = net.config.get_text_config()
    return config.floor_scale - 1 if getattr(config, "attn_temperature_tuning", False) else None


class _CannotRunError(Exception):
    pass


def _plain_obstacle(net: Any, declared: Reach) -> str | None:
    config = net.config.get_text_config()
    kinds = [*declared.kinds, *(getattr(config, "layers_block_type", None) or ())]
    if recurrent := [kind for kind in kinds if any(part in str(kind) for part in _RECURRENT_KINDS)]:
        return f"its {recurrent[0]} layers carry a state from left to right, which no mask can turn round"
    if getattr(net, "_is_stateful", False):
        return "it carries a state from left to right, which no mask can turn round"
    if "position_ids" not in inputs_of(net) or getattr(config, "alibi", False):
        return "it ignores `position_ids` and goes by the order of the columns, as ALiBi or a recurrence does"
    return None


def _tried_kinds(net: Any, first_position: int) -> tuple[str, ...]:
    """The kinds of masks under which the model best gives its own logits. A config may name a window that is unused."""
    ids = torch.arange(4, 4 + _LENGTH, device=net.device)
    declared = Reach.of_decoder(net.config.get_text_config())
    singles = [(FULL,), *[(SLIDING,)] * bool(declared.window), *[(CHUNKED,)] * bool(declared.chunk_size)]
    with Patches() as patches:
        patches.enter_context(one_layer_of_each_kind(net))
        try:
            try:
                own = net(input_ids=ids[None], **call_options(net)).logits[0]
            except Exception:  # some layers need those that are skipped, as when they share their keys
                patches.close()
                own = net(input_ids=ids[None], **call_options(net)).logits[0]
        except Exception as error:
            raise _CannotRunError(f"{type(error).__name__}: {error}") from error
        failure = None
        for is_causal in (True, False):  # its config may have made it look both ways already
            found = {}
            for kinds in dict.fromkeys([declared.kinds, *singles]):
                try:
                    found[kinds] = _backwards(net, ids, replace(declared, kinds=kinds), first_position, is_causal)
                except Exception as error:
                    failure = failure or error
            if not found:
                raise ValueError(
                    f"it does not take a mask over all pairs of tokens ({type(failure).__name__}: {failure})"
                ) from failure
            best = min(found, key=lambda kinds: float(token_errors(found[kinds], own).mean()))
            if not differ(net, found[best], own, is_same_shape=False):
                return best
    raise ValueError(
        "its logits depend on more than the attention mask and `position_ids` say, as with a convolution along the "
        "row, a built-in causal mask, a bias by column or a limit on an expert's tokens"
    )


def _backwards(net: Any, ids: Tensor, reach: Reach, first_position: int, is_causal: bool) -> Tensor:
    """The logits of ``ids``, from a row in which they lie backwards in every second column."""
    row = torch.stack([ids + _LENGTH, ids], 1).flatten().flip(0)[None]
    columns = torch.arange(2 * _LENGTH, device=ids.device).flip(0)
    positions, documents = columns[None] // 2, columns % 2
    visible = (documents[:, None] == documents) & ((columns[:, None] >= columns) | (not is_causal))
    mask = reach.masks(net, visible[None, None], positions, positions)
    output = net(input_ids=row, attention_mask=mask, position_ids=positions + first_position, **call_options(net))
    return output.logits[0, ::2].flip(0)
