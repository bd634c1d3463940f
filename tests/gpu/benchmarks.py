"""The benchmarks of a GPU machine, the most wanted first, since the time may not suffice for all."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Benchmark:
    name: str  # the module's, and after a hyphen that of a variant
    title: str
    options: str = ""  # on a card and in a rehearsal alike
    on_card: str = "--device=cuda"
    in_rehearsal: str = ""
    packages: tuple[str, ...] = ()
    cards: int = 0  # that it needs even in a rehearsal

    @property
    def module(self):
        return f"benchmarks.{self.name.partition('-')[0]}"

    def arguments(self, *, is_rehearsal):
        return f"{self.in_rehearsal if is_rehearsal else self.on_card} {self.options}".split()


_SMALL_STEP = "--pairs=6 --updates=1 --rows=1 --length=8 --width=8 --layers=1 --precision=bf16-mixed"

BENCHMARKS = [
    Benchmark("step_time", "An update's time over stock Lightning's", in_rehearsal=_SMALL_STEP),
    Benchmark("step_time-fused", "The same with the fused output layer", "--fused-head", in_rehearsal=_SMALL_STEP),
    Benchmark("step_time-ddp", "The same on two cards", "--ranks=2", in_rehearsal=_SMALL_STEP, cards=2),
]
