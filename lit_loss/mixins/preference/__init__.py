"""Training on pairs of answers, of which one was chosen over the other."""

from lit_loss.mixins.preference.mixin import PreferenceMixin

__all__ = ["PreferenceMixin"]
