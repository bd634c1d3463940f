"""The maths: pure functions on tensors, which know neither Lightning nor any engine."""

from lit_loss.functional.balance import balance_count, detailed_balance, subtrajectory_balance, trajectory_balance
from lit_loss.functional.contrastive import contrastive_loss
from lit_loss.functional.cross_entropy import token_cross_entropy
from lit_loss.functional.diffusion.planner import unmask_log_prob
from lit_loss.functional.divergence import linear_kl_divergence
from lit_loss.functional.linear import linear_cross_entropy, linear_log_probs
from lit_loss.functional.vocabulary import padded_vocab_size

__all__ = [
    "balance_count",
    "contrastive_loss",
    "detailed_balance",
    "linear_cross_entropy",
    "linear_kl_divergence",
    "linear_log_probs",
    "padded_vocab_size",
    "subtrajectory_balance",
    "token_cross_entropy",
    "trajectory_balance",
    "unmask_log_prob",
]
