"""How far an update is from that of one process on one batch, for stock Lightning and for lit_loss.

Run it from the root of the checkout, with the test dependencies: python -m benchmarks.update_error
"""

import logging

from tests.harness.exactness import update_errors
from tests.harness.layouts import DDP, DDP_3, ONE_DEVICE, STOCK_DDP, ZERO
from tests.harness.pool import close_pools
from tests.harness.reference import windows_of
from tests.harness.runs import fit
from tests.harness.tasks import LM, StockLM, Tokens, ragged_shards

MICROBATCHES, ACCUMULATION = 6, 4


def main():
    logging.disable(logging.WARNING)
    runs = [("stock", StockLM, layout) for layout in (ONE_DEVICE, STOCK_DDP)]
    runs += [("lit_loss", LM, layout) for layout in (ONE_DEVICE, DDP, DDP_3, *ZERO)]
    lines = [f"{'':24}{'full window':>14}{'short window':>14}"]
    for name, module_class, layout in runs:
        task, shards = Tokens(module_class), ragged_shards(layout.ranks, MICROBATCHES)
        outcome = fit(layout, task, shards, accumulate_grad_batches=ACCUMULATION)[0]
        errors = update_errors(outcome, task, windows_of(shards, ACCUMULATION))
        lines.append(f"{name:10}{layout.name:14}" + "".join(f"{error:14.2g}" for error in errors))
    print("\n".join(lines))


if __name__ == "__main__":
    try:
        main()
    finally:
        close_pools()
