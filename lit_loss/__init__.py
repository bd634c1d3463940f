"""How a batch is split never changes what the model learns or what is reported."""

from lit_loss import functional, moved  # noqa: F401
from lit_loss.functional.diffusion.own_sampler import SamplingStep
from lit_loss.functional.keyed_random import KeyedRandom
from lit_loss.functional.terms import KeyedCount, LossTerm
from lit_loss.loops.validation import ValidateEvery
from lit_loss.mixins import BalanceLossMixin, MaskedDiffusionMixin, NormalizedLossMixin, TokenLossMixin, WindowLossMixin
from lit_loss.mixins.diffusion.row_bounds import RowBounds
from lit_loss.mixins.distillation import DistillationMixin
from lit_loss.mixins.grpo import DiffusionGRPOMixin, Rollouts, step_penalty
from lit_loss.mixins.preference import PreferenceMixin
from lit_loss.parallel.sequence import SequenceSlice
from lit_loss.parallel.vocabulary import VocabShard
from lit_loss.strategies import ExactDDPStrategy, ExactDeepSpeedStrategy, ExactModelParallelStrategy
from lit_loss.verification import verify
from lit_loss.window.prepare import Window

__all__ = [
    "BalanceLossMixin",
    "DiffusionGRPOMixin",
    "DistillationMixin",
    "ExactDDPStrategy",
    "ExactDeepSpeedStrategy",
    "ExactModelParallelStrategy",
    "KeyedCount",
    "KeyedRandom",
    "LossTerm",
    "MaskedDiffusionMixin",
    "NormalizedLossMixin",
    "PreferenceMixin",
    "Rollouts",
    "RowBounds",
    "SamplingStep",
    "SequenceSlice",
    "TokenLossMixin",
    "ValidateEvery",
    "VocabShard",
    "Window",
    "WindowLossMixin",
    "functional",
    "step_penalty",
    "verify",
]
