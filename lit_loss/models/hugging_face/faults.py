"""Trying a causal model on a few made-up tokens, for whatever would make its loss differ from that of single rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lit_loss.functional.routing import expert_loads, router_loss_total
from lit_loss.models.hugging_face.inputs import inputs_of
from lit_loss.models.hugging_face.routers import Routers, routers_of
from lit_loss.network.isolation import Packs
from lit_loss.network.probing import differ, probing, tolerance_of
from lit_loss.parallel.vocabulary import local_columns

_LENGTH, _KEPT = 8, 5
_NOT_CAUSAL = "is not causal: a token's logits depend on later tokens, so it would see its answers"
_OWN_MODULE = "Give it a LightningModule of your own."
_SINGLE_ROWS = "Give it one row in each microbatch, without padding or packing, and accumulate."


@dataclass(frozen=True)
class Faults:
    """The rest of a sentence that starts with the model's name, for each kind of batch that must be refused."""

    unless_alone: str | None = None  # for anything but one row without padding
    if_packed: str | None = None
    without_token_types: str | None = None

    def of_batch(self, batch: Mapping[str, Any]) -> str | None:
        """The first that applies to this batch."""
        if self == Faults() or "input_ids" not in batch:
            return None
        if self.without_token_types and batch.get("token_type_ids") is None:
            return self.without_token_types
        mask, is_packed = batch.get("attention_mask"), Packs.of(batch).longest > 0
        is_alone = len(batch["input_ids"]) == 1 and not is_packed and (mask is None or mask.ndim > 2 or mask.all())
        if self.unless_alone and not is_alone:
            return self.unless_alone
        return self.if_packed if is_packed else None


@torch.compiler.disable
def faults_of(module: LightningModule, name: str, logits_of: Callable[..., Tensor], routers: Routers | None) -> Faults:
    """Every rank makes the same few passes, so all raise together if no batch could be trained on exactly.

    ``logits_of`` runs the module's ``net`` on inputs that are given by name.
    """
    net, own = module.get_submodule("net"), torch.arange(5, 5 + _LENGTH, device=module.device)
    other, is_kept = own.flip(0) + _LENGTH, own < own[_KEPT]
    changed, positions = torch.where(is_kept, own, other), torch.where(is_kept, own - own[0], own - own[_KEPT])
    is_prefix_lm = False

    def start_of_last(*rows: Tensor, **inputs: Tensor) -> Tensor:
        ids = torch.stack(rows)
        inputs |= {"token_type_ids": torch.ones_like(ids)} if is_prefix_lm else {}
        logits = local_columns(logits_of(input_ids=ids, **inputs), -1)[0]
        if logits.shape[:-1] != ids.shape:
            raise ValueError(f"its logits have shape {tuple(logits.shape)}, and not one row for each token")
        return logits[-1, :_KEPT]

    def sees_later_tokens() -> bool:
        return differ(module, start_of_last(other, changed), start_of_last(other, own))

    with probing(module):
        try:
            plain, again = start_of_last(other, own), start_of_last(other, own)
        except Exception as error:
            cause = f"cannot be run on tokens alone ({type(error).__name__}: {error})"
            raise ValueError(f"{name} {cause}. {_OWN_MODULE}") from error
        if differ(module, again, plain):
            return Faults()  # noise that stays on in evaluation hides all else, and is warned of
        if differ(module, start_of_last(other, changed), plain):
            # A prefix language model, such as PaliGemma, is causal over the tokens of type 1.
            is_prefix_lm = {"token_type_ids", "pixel_values"} <= inputs_of(net)
            if not is_prefix_lm or sees_later_tokens():
                raise ValueError(f"{name} {_NOT_CAUSAL}. If its config has is_decoder, set that to true.")
            plain = start_of_last(other, own)
        if fault := _fault_of_loss(module, net, own[None], routers):
            raise ValueError(f"{name} {fault}")
        # A twin competes with its row for the same experts, which shows a limit on their capacity.
        beside_twin, alone = start_of_last(own, own), start_of_last(own[:_KEPT])
        padded = start_of_last(other, own, attention_mask=torch.stack([own > 0, is_kept]).long())
        try:
            in_pack = start_of_last(changed, position_ids=positions[None])
            packs = not is_prefix_lm and not differ(module, in_pack, alone, is_same_shape=False)
        except Exception:  # such as a model that takes positions in another shape
            packs = False
    unless_alone = None
    if differ(module, beside_twin, plain):
        unless_alone = f"lets one row change another's logits. {_SINGLE_ROWS}"
    elif differ(module, padded, alone, is_same_shape=False):
        unless_alone = f"gives a row other logits when it is padded. {_SINGLE_ROWS}"
    return Faults(
        unless_alone,
        None if packs else "gives a document other logits in a pack than alone. Pad the rows, and don't pack.",
        f"{_NOT_CAUSAL}. Add `token_type_ids`, with 0 in the prompt and 1 in the answer." if is_prefix_lm else None,
    )


def _fault_of_loss(module: LightningModule, net: nn.Module, ids: Tensor, routers: Routers | None) -> str | None:
    """Does the model's own loss hold anything that ours does not?"""
    asked = {"output_router_logits": routers is not None} if routers_of(net) else {}
    try:
        output = net(input_ids=ids, labels=ids.clone(), use_cache=False, **asked)
        loss, logits = output.loss.float(), output.logits[0].float()
    except Exception:  # it has no loss of its own for such labels, so there is none to differ from
        return None
    tolerance = tolerance_of(module, output.logits)
    if routers is not None and (balance := getattr(output, "aux_loss", None)) is not None:
        loss, scores, kept = loss - routers.weight * balance, routers.logits_in(output, ids), ids >= 0
        ours = router_loss_total(scores, kept, expert_loads(scores, kept, routers.top_k), routers.top_k) / ids.numel()
        if not torch.isclose(ours.float(), balance.float(), rtol=10 * tolerance):
            return "balances its experts by another loss than the usual one. Set router_loss_weight to 0."
    # Decoders from encoder-decoder families, such as BART's, expect labels that are shifted already.
    plain = torch.stack([F.cross_entropy(logits[:-1], ids[0, 1:]), F.cross_entropy(logits, ids[0])])
    if not torch.isclose(plain, loss, rtol=tolerance, atol=1e-6).any():
        return (
            "has a loss of its own that is more than the cross-entropy of its logits, and the rest would be left out. "
            "Set the weight of its other terms to 0 in its config, or give it a LightningModule of your own."
        )
    return None
