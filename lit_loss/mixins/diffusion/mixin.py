"""The mixin for masked diffusion. Each of its bases has a file of its own; start at ``steps.py``."""

from typing import Any

from lit_loss.functional.diffusion.schedules import as_function
from lit_loss.mixins.diffusion.generating import GeneratingMixin
from lit_loss.mixins.diffusion.likelihood import LikelihoodScoring, LogLikelihood  # noqa: F401 (0.1.0 pickled it here)
from lit_loss.mixins.diffusion.row_bounds import RowScoring


class MaskedDiffusionMixin(RowScoring, LikelihoodScoring, GeneratingMixin):
    """Masked diffusion's bound on the negative log-likelihood, for any split. List it before ``LightningModule``.

    The batch is that of ``TokenLossMixin``, with clean ``input_ids``. Positions whose label is -100 are never masked
    or scored. The term is named ``tokens``, and counts the positions that may be masked. Only ``mask_token_id`` is
    required; ``DiffusionOptions`` and its bases describe the rest.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.schedule = as_function(self.schedule)  # a checkpoint holds a function as its path or as a table
