"""Python runs this first in each process that the tests start. Collecting less often spares a fifth of its imports."""

import gc

gc.set_threshold(100_000)
