"""One mixin per objective, each thin over ``lit_loss.functional``."""

from lit_loss.mixins.balance import BalanceLossMixin
from lit_loss.mixins.diffusion import MaskedDiffusionMixin
from lit_loss.mixins.normalized import NormalizedLossMixin
from lit_loss.mixins.token import TokenLossMixin
from lit_loss.mixins.window_loss import WindowLossMixin

__all__ = ["BalanceLossMixin", "MaskedDiffusionMixin", "NormalizedLossMixin", "TokenLossMixin", "WindowLossMixin"]
