"""The token counter, which lives beside ``global_step`` and is saved and restored with it."""

from dataclasses import dataclass
from typing import Any

from lightning.pytorch.loops.progress import _BaseProgress

FORMAT_VERSION = 1


@dataclass
class TokenProgress(_BaseProgress):
    """Stored at ``checkpoint["loops"]["fit_loop"]["lit_loss"]``, which stock Lightning ignores."""

    tokens_seen: int = 0
    format_version: int = FORMAT_VERSION

    def reset(self) -> None:
        self.tokens_seen = 0

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"The checkpoint has lit_loss format {state_dict['format_version']}, but this version reads up to "
                f"format {FORMAT_VERSION}. Upgrade lit_loss."
            )
        self.tokens_seen = state_dict["tokens_seen"]


def token_progress(trainer: Any) -> TokenProgress:
    """The trainer's counter. It outlives a run, so that a checkpoint saved after ``fit`` has it too."""
    return vars(trainer.fit_loop).setdefault("lit_loss", TokenProgress())
