"""The benchmarks run, and their statistics are right. No time is asserted."""

import logging
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import (
    chats,
    containers,
    contrastive,
    diffusion_variance,
    distillation,
    errors,
    fine_tuning,
    loading,
    output_layer,
    packing,
    perplexity,
    plots,
    step_time,
    throughput,
)
from benchmarks.errors_reference import Fault, row_weights
from benchmarks.errors_task import ONE_DEVICE, ragged_rows
from lit_loss.data.files import python_manual
from lit_loss.functional import chunks
from tests.harness.command import printed, rows_of_table
from tests.harness.files import records
from tests.harness.launch import launch
from tests.harness.pretrained import save_decoder, save_encoder


def figure(output, label):
    return float(re.match(r"[\d.]*\d", printed(output, label))[0])


def test_the_interval_is_the_sign_tests():
    values = random.Random(0).sample(range(1, 101), 100)
    assert step_time.median_and_interval(values) == (50.5, 40, 61)
    assert step_time.median_and_interval(range(1, 7)) == (3.5, 1, 6)


def test_the_step_time_benchmark_reports_a_ratio():
    (output,) = launch([step_time.__file__, "--pairs=6", "--rows=1", "--length=8", "--width=8"])
    assert figure(output, "Ratio") > 0


def test_the_gradient_variance_is_summed_over_the_parameters():
    gradients, parameter = torch.randn(9, 4, generator=torch.Generator().manual_seed(0)), torch.zeros(4)
    draws = diffusion_variance.Draws([parameter])
    for parameter.grad in gradients:
        draws.add(0)
    assert draws.gradient_variance == pytest.approx(gradients.var(0).sum().item())


@pytest.fixture
def output_of(monkeypatch, capsys):
    """What a benchmark prints, run in this process on a small text."""

    def run(benchmark, *arguments):
        Path("text.txt").write_text("\n".join(text[:200] for text in python_manual()[:200]), encoding="utf-8")
        monkeypatch.setattr("sys.argv", ["benchmark", *arguments])
        try:
            benchmark.main()
        finally:
            logging.disable(logging.NOTSET)
        return capsys.readouterr().out

    return run


def test_the_variance_benchmark_compares_three_estimates_of_one_bound(output_of):
    output = output_of(diffusion_variance, "text.txt", "--draws=20", f"--model={save_encoder('model')}")
    ours, *others = (float(row["Mean loss"]) for row in rows_of_table(output))
    assert others == pytest.approx([ours] * 2, rel=0.1)


def test_the_perplexity_benchmark_agrees_with_its_reference(output_of):
    output = output_of(perplexity, "text.txt", "--paragraphs=9", f"--model={save_decoder('model')}")
    for name in perplexity.LAYOUTS:
        assert float(printed(output, re.escape(name)).partition("relative error")[2]) < 1e-5


def test_the_packing_benchmarks_report(output_of):
    rows = rows_of_table(output_of(packing, "--documents=1000"))
    assert {row["Median length"] for row in rows} == {"100", "400", "1600"}
    assert all(0 < float(row["Fill"].removesuffix("%")) <= 100 for row in rows)
    assert figure(output_of(throughput, "text.txt", "--pairs=1", f"--model={save_decoder('model')}"), "Ratio") > 0


def test_the_output_layers_memory_is_flat_and_its_peers_agree(output_of):
    output = output_of(
        output_layer, "--positions=512", "--hidden=2", "--vocabulary=40000", "--scored=0.02", "--rounds=6"
    )
    assert len({round(figure(output, f"{positions} positions")) for positions in (512, 2048, 5120)}) == 1


def test_the_contrastive_benchmark_finds_the_gradient_of_one_batch(output_of):
    sizes = "--rows=2", "--microbatches=2", "--rounds=6", "--memory-microbatches=3"
    output = output_of(contrastive, "text.txt", *sizes, f"--model={save_encoder('model')}")
    assert float(printed(output, "Gradient against one batch")) < 1e-5
    assert float(printed(output, "Gradient against plain accumulation")) > 0.1
    assert figure(output, "Time over plain accumulation") > 0
    assert "MiB with 3 microbatches" in output


def test_distillations_memory_is_flat_and_plain_pytorch_agrees(output_of, monkeypatch):
    monkeypatch.setitem(chunks._LOGITS_PER_CHUNK, "cpu", 2**18)
    output = output_of(distillation, "--positions=64", "--hidden=2", "--vocabulary=4096")
    for row in rows_of_table(output):
        held = figure(output, f"{row['KL']}, 640 positions")
        assert held == pytest.approx(float(row["MiB beyond the gradients"]), abs=0.15)


def test_the_fine_tuning_benchmark_reports_each_trainer(output_of):
    output = output_of(fine_tuning, "text.txt", "--global-batch=2", f"--model={save_decoder('model')}")
    speeds = {row["Trainer"]: float(row["Scored tokens a second"]) for row in rows_of_table(output)}
    for name in ("lit_loss, packed and fused", "Stock Lightning, padded", "Trainer, padded", "Trainer, padding-free"):
        assert speeds[name] > 0


def test_on_one_device_stock_lightning_errs_everywhere_and_trainer_only_in_perplexity(output_of):
    lines = output_of(errors, "--max-ranks=1").splitlines()
    table = [line.strip("| ").split(" | ") for line in lines if "One device" in line]
    ours, stock, trainer = (cells[2:5] for cells in table)
    assert [cells[0] for cells in table] == ["lit_loss", "Stock Lightning", "Hugging Face's Trainer"]
    assert all(float(cell) < 1e-5 for cell in ours + trainer[:2])
    figures, causes = zip(*(cell.replace("*", "").split(" ", 1) for cell in stock), strict=True)
    assert all(float(figure) > 0.01 for figure in figures)
    assert causes == ("(a)", "(a, b)", "(d)")
    assert trainer[2] == stock[2]


def test_a_result_that_no_fault_gives_is_called_unexplained():
    def off_by_a_thousandth(*arguments):
        record = errors.run_ours(*arguments)
        record.perplexity *= 1.001
        return record

    try:
        result = errors.measure(off_by_a_thousandth, ONE_DEVICE, *ragged_rows())
    finally:
        logging.disable(logging.NOTSET)
    assert errors.cell(result.perplexity) == "**0.0010** (unexplained)"


@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        ((), [1 / 7, 1 / 7, 1 / 7]),
        ((Fault.REPEATS,), [2 / 8, 1 / 8, 1 / 8]),
        ((Fault.MEAN_OF_MEANS, Fault.SHORT_WINDOW), [1 / 24, 1 / 24, 1 / 32]),
        ((Fault.REPEATS, Fault.BATCH_MEANS), [1 / 6 + 1 / 10, 1 / 6, 1 / 10]),
        ((Fault.REPEATS, Fault.STEP_MEANS), [1 / 6 + 1 / 12, 1 / 6, 1 / 12]),
    ],
)
def test_each_fault_weighs_the_rows_of_two_ranks_as_it_says(faults, expected):
    one, two, four = rows = [(0,) * (tokens + 1) for tokens in (1, 2, 4)]
    weights = row_weights([([one, two], [four, one])], faults, accumulation=4)
    assert [weights[row] for row in rows] == pytest.approx(expected)


def test_the_containers_benchmark_writes_the_same_texts_into_each():
    texts = containers.texts_of(0.01)
    for name, write in containers.CONTAINERS.values():
        write(Path(name), texts)
        assert [record if isinstance(record, str) else record["text"] for record in records(name)] == texts


def test_the_containers_benchmark_reports_ratios():
    (output,) = launch([containers.__file__, "--megabytes=0.01", "--pairs=1", "--only", "CSV"])
    assert re.search(r"^\| CSV \| .*\d", output, re.MULTILINE)


def test_the_chats_benchmark_reports_ratios(tmp_path):
    Path("chats.jsonl").write_text('{"instruction": "a", "output": "b"}')
    model = f"--model={save_decoder(tmp_path / 'model')}"
    (output,) = launch([chats.__file__, "chats.jsonl", model, "--chats=5", "--rounds=1"])
    assert "Speed over map: " in output
    assert figure(output, "Peak memory at 10 times the chats") > 0


@pytest.mark.fsdp
def test_the_loading_benchmark_reports_each_ranks_peak():
    (output,) = launch([loading.__file__, "--ranks=2", "--layers=1", "--width=16", "--engines=FSDP2"])
    (row,) = rows_of_table(output)
    assert [float(peak) >= 0 for peak in row["Each rank's peak in loading, MB"].split(", ")] == [True, True]


def test_the_plots_of_the_manual_are_drawn_from_the_stored_curves(output_of):
    output_of(plots, "--folder=.")
    shown = re.findall(r"!\[.*\]\((.+)\)", (plots.DOCS / "benchmarks.md").read_text("utf-8"))
    assert sorted(path.name for path in Path().glob("*.png")) == sorted(shown)
    stored = np.loadtxt(plots.CURVES / "grpo.csv", delimiter=",", skiprows=1)
    for column, axes in enumerate(plots.grpo().axes, start=2):
        assert np.concatenate([line.get_xydata() for line in axes.lines]).tolist() == stored[:, [1, column]].tolist()
