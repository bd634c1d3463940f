"""For authors of objectives: running a module's network, its output layer and a frozen reference, on any engine."""

from lit_loss.network.cache import KeyValueCache
from lit_loss.network.reference import FrozenReference
from lit_loss.network.scores import Distillation, NetworkOutput, run_network
from lit_loss.network.starting_weights import StartingWeights
from lit_loss.network.token_pass import TokenPass

__all__ = [
    "Distillation",
    "FrozenReference",
    "KeyValueCache",
    "NetworkOutput",
    "StartingWeights",
    "TokenPass",
    "run_network",
]
