"""For authors of objectives: running a module's network, its output layer and a frozen reference, on any engine."""

from lit_loss.network.reference import FrozenReference
from lit_loss.network.scores import NetworkOutput, run_network

__all__ = ["FrozenReference", "NetworkOutput", "run_network"]
