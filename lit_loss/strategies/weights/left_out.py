"""What a checkpoint says of the weights that it leaves out. The module restores those, and an engine lets it."""

from collections.abc import Mapping
from typing import Any

LEFT_OUT_KEY = "lit_loss_left_out"


def left_out_of(checkpoint: Mapping[str, Any]) -> list[str]:
    """Their keys in the module's state dict."""
    return checkpoint.get(LEFT_OUT_KEY, {}).get("keys", [])
