"""The benchmark runs, and its statistics are right. No time is asserted."""

import random

from benchmarks import step_time
from tests.harness.launch import launch


def test_the_interval_is_the_sign_tests():
    values = random.Random(0).sample(range(1, 101), 100)
    assert step_time.median_and_interval(values) == (50.5, 40, 61)
    assert step_time.median_and_interval(range(1, 7)) == (3.5, 1, 6)


def test_the_step_time_benchmark_reports_a_ratio():
    (output,) = launch([step_time.__file__, "--pairs=6", "--rows=1", "--length=8", "--width=8"])
    assert output.splitlines()[-1].startswith("Ratio: ")
