"""Evaluating a causal or diffusion module on text: perplexities, and the tasks of lm-evaluation-harness."""

from typing import TYPE_CHECKING, Any

from lit_loss.data.extras import import_extra
from lit_loss.evaluation.evaluator import Evaluator
from lit_loss.evaluation.figures import GenerativePerplexity, Perplexity

if TYPE_CHECKING:
    from lit_loss.evaluation.harness import HarnessLM

__all__ = ["Evaluator", "GenerativePerplexity", "HarnessLM", "Perplexity"]


def __getattr__(name: str) -> Any:
    """``HarnessLM`` derives from a class of the harness, which everything else here does without."""
    if name != "HarnessLM":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_extra("lm_eval", "evaluation")
    from lit_loss.evaluation.harness import HarnessLM

    return HarnessLM
