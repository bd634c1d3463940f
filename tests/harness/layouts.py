"""Where a task is trained: on how many ranks, and by which engine."""

from dataclasses import dataclass, field, replace
from importlib import import_module

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy

from lit_loss import ExactDDPStrategy, ExactDeepSpeedStrategy, ExactModelParallelStrategy
from tests.harness.devices import DEVICE, needs, needs_two_cards
from tests.harness.pool import on_ranks
from tests.harness.porting import ported

SMALL_BUCKETS = {"allgather_bucket_size": 500, "reduce_bucket_size": 500, "sub_group_size": 10_000}


@dataclass(frozen=True)
class Layout:
    name: str
    ranks: int  # that get different rows
    strategy: type | None = None
    options: dict = field(default_factory=dict)
    accelerator: str = "cpu"
    is_standalone: bool = False  # whether everything is from `pytorch_lightning`
    cards: int = 0  # that it needs, in a test marked `gpu`

    @property
    def is_deepspeed(self):
        return self.strategy is ExactDeepSpeedStrategy

    @property
    def replicas(self):
        return self.options.get("tensor_parallel_size", 1) * self.options.get("sequence_parallel_size", 1)

    @property
    def shares_a_card(self):
        return 0 < self.cards < self.ranks * self.replicas

    def own(self, kind):
        """A class that is built on Lightning, in this layout's package."""
        if self.is_standalone and kind.__module__.startswith("lit_loss.strategies."):
            return getattr(import_module("lit_loss.pytorch_lightning"), kind.__name__)
        return ported(kind) if self.is_standalone else kind

    def module_of(self, task):
        return ported(task.module_class)(task) if self.is_standalone else task.module()

    def trainer_arguments(self):
        options, processes = self.options, self.ranks * self.replicas
        if self.shares_a_card:  # NCCL refuses that, and so does the Trainer's `devices`
            device = torch.device("cuda:0" if self.accelerator == "cuda" else "cpu")
            options = options | {"process_group_backend": "gloo", "parallel_devices": [device] * processes}
        strategy = "auto" if self.strategy is None else self.own(self.strategy)(**options)
        return {"accelerator": self.accelerator, "devices": self.cards or processes, "strategy": strategy}

    def call(self, function):
        """``function(rank)`` in every process. Replicas are told the same rank."""
        if self.strategy is None:
            return [function(0)]
        replicas = self.replicas
        where = {"accelerator": self.accelerator, "backend": "gloo" if self.shares_a_card else None}
        return on_ranks(self.ranks * replicas, lambda rank: function(rank // replicas), **where)

    def with_options(self, **options):
        return replace(self, options=self.options | options)


def zero(stage, *, ranks=2, name="", **options):
    options = SMALL_BUCKETS | {"stage": stage} | options
    return Layout(f"zero{stage}{name}", ranks, ExactDeepSpeedStrategy, options)


def model_parallel(name, *, data=1, tensor=1, sequence=1):
    sizes = {"tensor_parallel_size": tensor, "sequence_parallel_size": sequence}
    return Layout(name, data, ExactModelParallelStrategy, sizes)


def deepspeed_config(config):
    return Layout("config", 2, ExactDeepSpeedStrategy, {"config": config})


def standalone(*layouts):
    return [replace(layout, is_standalone=True) for layout in layouts]


def on_cards(layout, **changes):
    """The layout with a card for each process, for a test marked ``gpu``."""
    layout = replace(layout, accelerator=DEVICE, **changes)
    return replace(layout, cards=layout.cards or layout.ranks * layout.replicas)


def on(*layouts):
    """Run a test once per layout."""
    cases = [pytest.param(layout, id=layout.name, marks=list(_marks_of(layout))) for layout in layouts]
    return pytest.mark.parametrize("layout", cases)


def _marks_of(layout):
    if layout.strategy is ExactModelParallelStrategy:
        yield pytest.mark.fsdp
    if layout.cards and layout.is_deepspeed:
        yield needs("deepspeed")
    if layout.cards > 1:
        yield needs_two_cards


ONE_DEVICE = Layout("one_device", 1)
DDP = Layout("ddp", 2, ExactDDPStrategy)
DDP_3 = Layout("ddp_3_ranks", 3, ExactDDPStrategy)
STOCK_DDP = Layout("stock_ddp", 2, DDPStrategy)
ZERO_0, ZERO_1, ZERO_2, ZERO_3 = ZERO = tuple(zero(stage) for stage in range(4))
OFFLOAD = (
    zero(1, name="_offload", offload_optimizer=True),
    zero(2, name="_offload", offload_optimizer=True),
    zero(3, name="_offload", offload_optimizer=True, offload_parameters=True),
)
FSDP = model_parallel("fsdp", data=2)
TENSOR, DATA_TENSOR = model_parallel("tensor", tensor=2), model_parallel("data_tensor", data=2, tensor=2)
SEQUENCE, DATA_SEQUENCE = model_parallel("sequence", sequence=2), model_parallel("data_sequence", data=2, sequence=2)
TENSOR_SEQUENCE = model_parallel("tensor_sequence", tensor=2, sequence=2)
MODEL_PARALLEL = (FSDP, TENSOR, SEQUENCE, DATA_TENSOR, DATA_SEQUENCE, TENSOR_SEQUENCE)
TWO_RANKS = (DDP, *ZERO, FSDP)
ENGINES = (ONE_DEVICE, *TWO_RANKS)
EVERY_LAYOUT = (*ENGINES, DDP_3, zero(2, ranks=3, name="_3_ranks"), *OFFLOAD)
ONE_GPU = on_cards(ONE_DEVICE)
DDP_ON_ONE_CARD = on_cards(DDP, name="ddp_over_gloo", cards=1)
