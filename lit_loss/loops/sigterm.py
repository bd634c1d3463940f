"""SIGTERM on several ranks: the news travels in our collectives, so that all stop after the same batch.

Lightning spends a broadcast and a device read on it before every microbatch. Its signal handler broadcasts once more,
wherever the signal finds the rank, which can pair up with any other collective.
"""

from typing import Any

from lit_loss.patches import Patches


class SigtermRelay:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.is_pending = False

    def install(self, patches: Patches) -> None:
        patches.wrap(self._trainer._signal_connector, "_sigterm_notifier_fn", self._note)
        patches.wrap(self._trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda original: None)

    def deliver(self) -> None:
        """Called on all ranks together. Lightning then raises its ``SIGTERMException`` when the batch ends."""
        self._trainer._signal_connector.received_sigterm = True

    def _note(self, original: Any, signal_number: int, frame: Any) -> None:
        self.is_pending = True
