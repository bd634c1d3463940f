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
    needs_two_cards: bool = False

    @property
    def module(self):
        return f"benchmarks.{self.name.partition('-')[0]}"

    def arguments(self, *, is_rehearsal):
        return f"{self.in_rehearsal if is_rehearsal else self.on_card} {self.options}".split()


_SMALL_STEP = "--pairs=6 --updates=1 --rows=1 --length=8 --width=8 --layers=1 --precision=bf16-mixed"
_SMALL_HEAD = "--shapes=8x4x64 --compiler=eager --rounds=6"

BENCHMARKS = [
    Benchmark("step_time", "An update's time over stock Lightning's", in_rehearsal=_SMALL_STEP),
    Benchmark("output_layer", "The output layer", in_rehearsal=_SMALL_HEAD, packages=("triton",)),
    Benchmark(
        "long_packs",
        "Long packs",
        on_card="--device=cuda --tokens=8192 --width=512 --rounds=3",
        in_rehearsal="--tokens=40 --width=16 --layers=1 --rounds=1",
    ),
    Benchmark(
        "regrouping",
        "Regrouping a padded loader",
        on_card="--device=cuda --model=random --also-as-given",
        in_rehearsal="--model=tiny --paragraphs=64 --rows=4 --accumulation=2 --also-as-given",
        packages=("transformers",),
    ),
    Benchmark("step_time-fused", "An update with the fused output layer", "--fused-head", in_rehearsal=_SMALL_STEP),
    Benchmark("step_time-ddp", "An update on two cards", "--ranks=2", in_rehearsal=_SMALL_STEP, needs_two_cards=True),
    Benchmark("distillation", "The KL divergence", in_rehearsal=_SMALL_HEAD, packages=("triton",)),
    # These two need no card.
    Benchmark("traffic", "The output layer's memory traffic", on_card=""),
    Benchmark(
        "many_ranks", "Many ranks", on_card="", in_rehearsal="--ranks 8 16 --windows=1 --repeats=1 --documents=100"
    ),
]
