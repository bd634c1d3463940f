"""The configs, the shipped model, ``lit-loss generate`` and the benchmark."""

import json
import os
import re
import sys
from unittest.mock import patch

import lightning as L
import pytest
import torch

from benchmarks import grpo
from lit_loss import step_penalty
from lit_loss.data import sums
from lit_loss.models import DiffusionGRPOLM, DiffusionLM
from tests.harness.command import CONFIGS, ON_CPU, lit_loss, printed, rows_of_table
from tests.harness.pool import on_ranks
from tests.harness.pretrained import save_decoder
from tests.harness.runs import QUIET, flat_weights, loader_of

SMALL = ["--model.width=8", "--model.layers=1", "--trainer.limit_val_batches=1", "--trainer.num_sanity_val_steps=0"]
PROMPTS = [{"input_ids": torch.ones(2, 1).long()}] * 12


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    """Those of a short run of the GRPO config, from a denoiser that has had one update."""
    folder = tmp_path_factory.mktemp("denoiser")
    shared = [*SMALL, *ON_CPU, f"--trainer.default_root_dir={folder}"]
    with patch.dict(os.environ):  # or its seed would reach every later test
        config = CONFIGS / "grpo_denoiser.yaml"
        output = lit_loss("fit", "--config", config, *shared, "--trainer.max_steps=1", "--trainer.callbacks=[]")
    short = ["--trainer.max_steps=2", "--trainer.val_check_interval=2", "--model.warm_start_steps=1"]
    return [
        "--config",
        CONFIGS / "grpo.yaml",
        *shared,
        *short,
        f"--model.denoiser_path={printed(output, 'Checkpoint')}",
    ]


def test_the_config_ends_the_same_under_zero_3_and_its_planner_decodes(arguments, capsys):
    expected = lit_loss("fit", *arguments, "--trainer.limit_val_batches=2")  # as many as 2 ranks have
    found, _ = on_ranks(2, lambda _: lit_loss("fit", *arguments, "--config", CONFIGS / "zero3.yaml"))
    assert printed(found, "Validation loss") == printed(expected, "Validation loss")

    def generate(output, *options):
        checkpoint = ["--ckpt_path", printed(output, "Checkpoint"), "--config", CONFIGS / "grpo.yaml"]
        text = lit_loss("generate", *checkpoint, "--prompt=1234=", *options)
        return text, re.search(r"([\d.]+) tokens per forward pass", capsys.readouterr().err)[1]

    assert generate(found, "--samples=3") == generate(expected, "--samples=3", "--sampler=planner")
    assert generate(expected, "--threshold=0")[1] == "9.00"


def test_the_configs_need_nothing_but_the_package(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] in ("benchmarks", "examples")]:
        monkeypatch.setitem(sys.modules, name, None)  # so that importing it fails; the working folder is an empty one
    for name in ("grpo_denoiser", "grpo"):
        output = lit_loss("fit", "--config", CONFIGS / f"{name}.yaml", *SMALL, *ON_CPU, "--trainer.max_steps=1")
        assert os.path.exists(printed(output, "Checkpoint"))


def test_a_teacher_is_chosen_in_yaml(arguments):
    teacher = {"class_path": "lit_loss.models.TeacherReward", "init_args": {"model": str(save_decoder("teacher"))}}
    with pytest.raises(RuntimeError, match=r"'teacher'.*Use one tokenizer"):  # it ran, and has fewer ids than bytes
        lit_loss(
            "fit", *arguments, f"--model.rewards={json.dumps({'steps': 'lit_loss.step_penalty', 'teacher': teacher})}"
        )


def fitted(module, *, ckpt_path=None, steps=12):
    trainer = L.Trainer(accelerator="cpu", max_steps=steps, logger=False, **QUIET)
    trainer.fit(module, loader_of(PROMPTS), ckpt_path=ckpt_path)
    return trainer


def test_the_shipped_model_learns_to_take_fewer_passes_and_its_reference_stays_the_denoiser():
    denoiser = DiffusionLM(width=8, layers=1)
    torch.save({"state_dict": denoiser.state_dict(), "hyper_parameters": dict(denoiser.hparams)}, "denoiser.ckpt")
    options = {"denoiser_path": "denoiser.ckpt", "width": 8, "layers": 1, "max_new_tokens": 8, "kl_coefficient": 0.1}
    options |= {"rewards": {"steps": lambda rollouts: step_penalty(rollouts)}, "learning_rate": 0.05, "warmup_steps": 1}
    torch.manual_seed(0)
    module = DiffusionGRPOLM(**options)
    before = module.rollout(PROMPTS[0], copies=50).passes.double().mean()
    fitted(module).save_checkpoint("run.ckpt")
    assert module.rollout(PROMPTS[0], copies=50).passes.double().mean() < before / 2
    assert not any("frozen" in key for key in module.state_dict())

    resumed, loaded = DiffusionGRPOLM(**options), DiffusionGRPOLM.load_from_checkpoint("run.ckpt", **options)
    fitted(resumed, ckpt_path="run.ckpt")
    fitted(loaded, steps=0)
    for other in (resumed, loaded):
        assert torch.equal(flat_weights(other), flat_weights(module))
        assert torch.equal(flat_weights(other.reference_model()), flat_weights(denoiser))
    with pytest.raises(ValueError, match="heads=4"):
        fitted(DiffusionGRPOLM(**options, heads=2))


def test_the_task_checks_equations():
    rows = [[256, *text] for text in (b"7352=4121+3231", b"7352=4121+3232", b"7352=41213231+")]
    assert [sums.is_right(row) for row in [*rows, [*rows[0], 256]]] == [True, False, False, False]


def test_the_benchmark_reports_a_curve_and_each_decoding(monkeypatch, capsys):
    short = ["--trainer.max_steps=1", "--trainer.val_check_interval=1", "--trainer.accelerator=cpu"]
    monkeypatch.setattr("sys.argv", ["grpo", "--seeds", "1", "--prompts=2", *SMALL, *short])
    monkeypatch.setattr(grpo, "THRESHOLDS", (0, 0.9))
    grpo.main()
    output = capsys.readouterr().out
    assert printed(output, "  1").startswith("0.000 / ")
    passes = {row["Decoding"].partition(", tuned threshold")[0]: row["Passes"] for row in rows_of_table(output)}
    assert passes["denoiser, one token a pass"] == "9.00"
    for name in ("denoiser", "denoiser, in blocks", "denoiser, in blocks, greedy", "after GRPO"):
        assert passes[name] == "1.00"
