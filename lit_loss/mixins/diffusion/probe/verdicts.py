"""What the probe's differences say of a network, what the user is told, and when an open question is asked again."""

from collections.abc import Collection

from lit_loss.mixins.diffusion.probe.trials import UNTRIED, Check, Differences
from lit_loss.network.probing import is_coarse

BLIND_AFTER = 256  # updates. By then a gate that started at zero has opened a little, even under a long warm-up.

_CAUSAL = (
    "The denoiser does not see to its right: a token's output changes with the tokens before it, but not with those "
    "after it. Let attention go both ways, with is_causal=False. A causal Hugging Face model needs a 4-D "
    "`attention_mask` for that, which `lit_loss.models.PretrainedDiffusionLM(name)` gives it."
)
_BLIND = (
    "The denoiser sees no other token, even after {updates} updates. If it has gates or layers that start at zero, "
    "check that they are not frozen and that the optimizer holds them."
)
_LEAKS = {
    Check.ANSWERS: (
        'The denoiser sees its answers: its outputs change with the masked tokens in `batch["input_ids"]` or '
        "`labels`, which are clean. In `denoise`, give the network `noised_ids`, and keep `labels` from it."
    ),
    Check.BLOCK_MASK: (
        "The denoiser does not obey the `attention_mask` of block diffusion, so it sees its answers or other blocks' "
        "noise. The mask is boolean, and True where a query may attend. Pass it to `scaled_dot_product_attention` as "
        '`attn_mask`, or to a Hugging Face model with attn_implementation="sdpa". Eager attention needs '
        "`torch.where(mask, 0.0, -torch.inf)`, and `nn.MultiheadAttention` needs `~mask`."
    ),
    Check.POSITIONS: (
        "The denoiser ignores `position_ids`, so in block diffusion it finds the clean blocks at other positions than "
        "when it generates. Take its position embeddings or rotary angles from `position_ids`, not from the columns."
    ),
    Check.PADDING: (
        "The denoiser sees padding, so a row's loss depends on what it is batched with. Take `attention_mask` in "
        "`forward`, and hide the positions where it is 0: as keys in attention, and by zeroing them before each "
        "convolution."
    ),
    Check.DOCUMENTS: (
        "The denoiser sees other documents of a packed row. A document starts wherever `position_ids` fail to rise: "
        "keep attention within it by a 4-D mask, or don't pack."
    ),
}


def verdicts(
    found: Differences, checks: Collection[Check], *, needs_right: bool, updates: int
) -> dict[Check, str | None]:
    """For each check that these differences decide: what is wrong, or None. The others stay open."""
    floor, context = _floor(found), max(found.left, found.right)
    decided: dict[Check, str | None] = {}
    if (found.right if needs_right else found.left) > floor:
        decided[Check.CONTEXT] = None
    elif needs_right and found.left > floor and UNTRIED < found.right <= min(found.left / 1000, 1e-5):
        decided[Check.CONTEXT] = _CAUSAL
    elif context == 0 and updates >= BLIND_AFTER:
        decided[Check.CONTEXT] = _BLIND.format(updates=updates)
    for check, fault in _LEAKS.items():
        if is_leak(found, check):
            decided[check] = fault
        elif context > floor and UNTRIED < found[check] <= context / 1000:
            decided[check] = None
    return {check: fault for check, fault in decided.items() if check in checks}


def is_grave(check: Check, fault: str, *, is_training: bool) -> bool:
    """Whether a Hugging Face model is refused for it. A causal model's bound and samples are right, if poor."""
    return check != Check.CONTEXT or (fault == _CAUSAL and is_training)


def is_leak(found: Differences, check: Check) -> bool:
    """Coarse rounding adds up through the layers, so there a leak must also be felt nearly as much as context is."""
    beside_context = max(found.left, found.right) / 8 if is_coarse(found.tolerance) else 0
    return found[check] > max(_floor(found), beside_context)


def _floor(found: Differences) -> float:
    return max(found.tolerance, 10 * found.nothing)


class Agenda:
    """The checks that are still open. One that a probe leaves open waits twice as long each time."""

    def __init__(self) -> None:
        self.open = set(Check)
        self.has_warned_of_error = False
        self._now = 0  # counts windows or calls
        self._waits, self._due_at = dict.fromkeys(Check, 1), dict.fromkeys(Check, 0)

    def due(self, wanted: Collection[Check]) -> set[Check]:
        """Call it once for each window or call."""
        self._now += 1
        return {check for check in self.open.intersection(wanted) if self._due_at[check] <= self._now}

    def note(self, tried: Collection[Check], decided: Collection[Check]) -> None:
        self.open.difference_update(decided)
        for check in tried:
            self._due_at[check] = self._now + self._waits[check]
            self._waits[check] *= 2
