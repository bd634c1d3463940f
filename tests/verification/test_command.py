"""``lit-loss verify``, on every shipped config."""

import contextlib
import io
import json
from pathlib import Path

import lightning as L
import pytest
import torch
import yaml
from torch.utils.data import DataLoader, WeightedRandomSampler

from lit_loss.cli import main
from lit_loss.models import DiffusionLM
from tests.harness.command import CONFIGS
from tests.harness.pretrained import save_decoder, save_encoder
from tests.harness.tasks import LM, Tokens, pad
from tests.verification.subjects import EQUAL, RAGGED, Stock

pytestmark = pytest.mark.usefixtures("pooled")

SHIPPED = {path.stem: yaml.safe_load(path.read_bytes()) for path in sorted(CONFIGS.glob("*.yaml"))}
RUNS = [name for name, config in SHIPPED.items() if "model" in config]
OVERLAYS = [name for name in SHIPPED if name not in RUNS]
SHORT_ROLLOUTS = "--model.max_new_tokens=3"
STOCK_DDP = ["--trainer.devices=2", "--trainer.strategy=ddp", "--trainer.limit_val_batches=0"]
NARROW = ["--model.width=16", "--model.layers=1"]


def verify(*arguments):
    """The exit status, and what was printed."""
    with contextlib.redirect_stdout(io.StringIO()) as output, pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.argv", ["lit-loss", "verify", *map(str, arguments), "--trainer.accelerator=cpu"])
        with pytest.raises(SystemExit) as stop:
            main()
    return stop.value.code, output.getvalue()


def configs(*names):
    return [f"--config={CONFIGS / name}.yaml" for name in names]


def small(name):
    """What makes a config's model small, and spares it downloads and earlier runs."""
    if name == "grpo":
        denoiser = DiffusionLM(width=16, layers=1)
        torch.save({"state_dict": denoiser.state_dict()}, "denoiser.ckpt")
        return [*NARROW, f"--model.denoiser_path={Path('denoiser.ckpt').absolute()}", "--model.group_size=3"]
    if name in ("sft", "dpo", "vrpo", "tool_calls", "convert", "distilbert_diffusion"):
        is_chat = name != "distilbert_diffusion"
        folder = (save_decoder if is_chat else save_encoder)(Path("model").absolute())
        path = [f"--data.path={CONFIGS / ('dpo' if name in ('dpo', 'vrpo') else 'sft')}_example.jsonl"] * is_chat
        return [f"--model.model_name={folder}", f"--data.tokenizer_name={folder}", *path]
    if name == "grpo_pretrained":  # the tiny model has no digits, so it needs other prompts and another reward
        folder = save_decoder(Path("model").absolute())
        data = [
            f"--data.tokenizer_name={folder}",
            "--data.dataset=null",
            f"--data.path={CONFIGS / 'sft_example.jsonl'}",
        ]
        return [f"--model.model_name={folder}", '--model.rewards={"even": "tests.harness.grpo.share_of_even"}', *data]
    if name == "distillation":
        student, teacher = (save_decoder(Path(kind).absolute(), kind) for kind in ("llama", "gpt2"))
        return [f"--model.model_name={student}", f"--model.teacher_name={teacher}", f"--data.tokenizer_name={student}"]
    return ["--model.width=16", "--model.height=4"] if name == "hypergrid" else NARROW


def assert_passes(*arguments):
    status, output = verify(*arguments, "--json")
    report = json.loads(output)
    assert (status, report["ok"]) == (0, True), output
    assert {"full window", "short window", "val_loss"} <= {check["name"] for check in report["checks"]}
    return report


@pytest.mark.parametrize("name", RUNS)
def test_every_config_passes_and_nothing_is_written(name):
    arguments = small(name)
    files = set(Path().rglob("*"))
    assert_passes(*configs(name), *arguments)
    assert set(Path().rglob("*")) == files


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_every_overlay_passes(overlay):
    report = assert_passes(*configs("causal_lm", overlay), *NARROW, "--data.max_length=24")
    assert f"on {SHIPPED[overlay].get('trainer', {'devices': 1})['devices']} cpu device" in report["layout"]
    assert report["checks"][0]["rows"] == 32


@pytest.mark.parametrize(
    ("names", "arguments"),
    [
        (
            ["grpo", "ddp"],
            ["--data.batch_size=2", "--model.warm_start_steps=0", "--model.updates_per_rollout=2", SHORT_ROLLOUTS],
        ),
        (["masked_diffusion", "zero2"], ["--data.batch_size=8", "--data.max_length=24"]),
        (["causal_lm", "sequence_parallel"], ["--data.batch_size=0.5"]),
        (["causal_lm", "ddp"], ["--data.packing=true", "--data.global_batch_tokens=512"]),
    ],
    ids=["reused_rollouts", "diffusion", "half_rows", "packed"],
)
def test_other_layouts_pass(names, arguments):
    assert_passes(*configs(*names), *small(names[0]), *arguments)


class StockRun(Stock):
    def __init__(self):
        super().__init__(Tokens())

    def train_dataloader(self):
        return DataLoader(RAGGED, batch_size=2, collate_fn=pad)


class ExactRun(LM):
    def __init__(self):
        super().__init__(Tokens())


class Augmented:
    def __len__(self):
        return len(RAGGED)

    def __getitem__(self, index):
        return RAGGED[index] | {"input_ids": torch.randint_like(RAGGED[index]["input_ids"], 11)}


class Loaders(L.LightningDataModule):
    def __init__(self, kind: str):
        super().__init__()
        self.kind = kind

    def train_dataloader(self):
        sampler = WeightedRandomSampler([1.0] * 3, 60)
        return {
            "with_replacement": DataLoader(RAGGED, batch_size=2, sampler=sampler, collate_fn=pad),
            "ready_batches": DataLoader([pad(EQUAL[i : i + 1 + i % 3]) for i in range(20)], batch_size=None),
            "ragged_batches": DataLoader([pad(RAGGED[i : i + 2]) for i in range(20)], batch_size=None),
            "augmented": DataLoader(Augmented(), batch_size=2, collate_fn=pad),
            "too_short": DataLoader(RAGGED[:4], batch_size=2, collate_fn=pad),
        }[self.kind]

    def val_dataloader(self):
        return [DataLoader(rows, batch_size=3, collate_fn=pad) for rows in (RAGGED[:7], RAGGED[7:])]


def own_data(kind):
    return [f"--model={__name__}.ExactRun", f"--data={__name__}.Loaders", f"--data.kind={kind}"]


def test_a_failure_exits_with_1_and_prints_the_table():
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": "logs"}}
    config = {"model": f"{__name__}.StockRun", "trainer": {"accumulate_grad_batches": 2, "logger": logger}}
    config |= {"optimizer": {"class_path": "Adam"}}
    Path("run.yaml").write_text(yaml.safe_dump(config))
    status, output = verify("--config", Path("run.yaml").absolute(), "--trainer.num_nodes=4")
    assert status == 1
    assert "failed: mean of means" in output
    assert "not on 4 nodes" in output
    assert [path.name for path in Path().iterdir()] == ["run.yaml"]


@pytest.mark.parametrize("kind", ["with_replacement", "ready_batches"])
def test_other_loaders_pass(kind):
    status, output = verify(*own_data(kind), *configs("ddp"), "--trainer.accumulate_grad_batches=2")
    assert status == 0, output
    assert "val_loss/dataloader_idx_1" in output


def test_padding_is_found_in_rows_that_are_augmented_at_random():
    status, output = verify(f"--model={__name__}.StockRun", *own_data("augmented")[1:], *STOCK_DDP, "--json")
    assert status == 1
    assert "duplicated rows" in json.loads(output)["checks"][1]["diagnoses"]


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (own_data("ragged_batches"), "cannot be concatenated"),
        (own_data("too_short"), "more than 2 microbatches"),
        (["--config=missing.yaml"], "missing.yaml"),
        (["--tolerance=2"], "tolerance must"),
        (["--trainer.strategy=ddp", "--model.heads=3"], "heads"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_run_that_cannot_be_checked_exits_with_2(arguments, text, capsys):
    assert verify(*arguments, "--trainer.accumulate_grad_batches=2") == (2, "")
    assert text in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments",
    [
        ["--data.batch_size=2", "--trainer.accumulate_grad_batches=2"],
        ["--data.packing=true", "--data.global_batch_tokens=96", "--trainer.devices=2", "--trainer.strategy=exact_ddp"],
    ],
    ids=["rows", "packs"],
)
def test_a_stream_passes(arguments, tmp_path):
    path = tmp_path / "texts.jsonl"
    path.write_text("".join(json.dumps({"text": f"{n} " * (n % 7 + 1)}) + "\n" for n in range(200)))
    assert_passes(f"--data.path={path}", "--data.streaming=true", "--data.max_length=32", *NARROW, *arguments)
