"""SIGTERM on several ranks."""

from typing import Any

from lit_loss.window.ranks import Requests


class SigtermRelay(Requests):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.is_pending = False

    def own(self) -> frozenset[str]:
        return frozenset(["sigterm"] * self.is_pending)

    def deliver(self, requests: frozenset[str]) -> None:
        if requests:
            self._trainer._signal_connector.received_sigterm = True

    def note(self, original: Any, signal_number: int, frame: Any) -> None:
        self.is_pending = True
