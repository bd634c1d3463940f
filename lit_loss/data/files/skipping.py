"""Passing over the first records of several files."""

from dataclasses import dataclass


@dataclass
class Skip:
    """How many records are still to be passed over. Each file takes its own off."""

    left: int = 0

    def take(self, available: int = 1) -> int:
        """Pass over as many of the next records as are wanted, and say how many that is."""
        taken = min(self.left, available)
        self.left -= taken
        return taken
