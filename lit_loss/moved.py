"""The names under which a released version pickled classes that now live elsewhere."""

import sys

from lit_loss.loops.resume import progress
from lit_loss.network import forward_call

# Unpickling imports `lit_loss` first, and then finds these where it looks for any other module.
sys.modules["lit_loss.window.progress"] = progress
sys.modules["lit_loss.mixins.forward_call"] = forward_call
