"""Python runs this first if its folder is on PYTHONPATH. Collecting less often spares a fifth of the import time."""

import gc

gc.set_threshold(100_000)
