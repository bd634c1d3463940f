"""A module that one Trainer has trained goes on under another."""

import lightning as L

from tests.harness.exactness import assert_updates
from tests.harness.layouts import TWO_RANKS, on
from tests.harness.reference import windows_of
from tests.harness.runs import QUIET, loader_of, run
from tests.harness.tasks import Tokens, pad, ragged_shards


@on(*TWO_RANKS)
def test_a_second_fit_of_the_same_module_is_exact(layout):
    shards = ragged_shards(2, 4)

    def script(trainer, rank):
        module, loader = Tokens().module(), loader_of(map(pad, shards[rank]))
        L.Trainer(**layout.trainer_arguments(), **QUIET, logger=False, max_steps=1).fit(module, loader)
        trainer.fit(module, loader)

    outcomes = run(layout, script, accumulate_grad_batches=2, use_distributed_sampler=False)
    assert_updates(outcomes, Tokens(), windows_of(shards, 2))
