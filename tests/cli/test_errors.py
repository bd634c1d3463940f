"""A full disk, a broken record and a wrong setting end in one line with the path and the cause."""

import resource
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.cli.refusals import refusal
from tests.harness.command import CONFIGS, ON_CPU, lit_loss, printed
from tests.harness.pool import on_ranks
from tests.harness.pretrained import save_decoder

TINY = ["--model.width=8", "--model.layers=1", "--trainer.max_steps=1", *ON_CPU]


@contextmanager
def files_up_to(size):
    """The kernel then fails a write part of the way, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def refusal_on_ranks(ranks, size, *arguments):
    """On ranks, since the limit would also hit the files that pytest captures output in."""

    def on_rank(_):
        with files_up_to(size):
            return refusal(*arguments)

    return on_ranks(ranks, on_rank)


@pytest.fixture
def run(tmp_path):
    (tmp_path / "text.txt").write_text("".join(f"the {number:030}\n" for number in range(200)))
    data = [f"--data.path={tmp_path / 'text.txt'}", f"--data.cache_dir={tmp_path / 'cache'}"]
    return [*data, f"--trainer.default_root_dir={tmp_path}"]


@pytest.mark.parametrize(("command", "ranks"), [("fit", 1), ("fit", 2), ("preview", 1)])
def test_a_full_disk_under_the_cache(command, ranks, run, tmp_path):
    for line in refusal_on_ranks(ranks, 8000, command, *run, *TINY, f"--trainer.devices={ranks}"):
        assert f"The token cache in {tmp_path / 'cache'} cannot be saved: [Errno 27] File too large" in line


@pytest.mark.parametrize("overlay", ["ddp", "zero2", pytest.param("fsdp", marks=pytest.mark.fsdp)])
def test_a_full_disk_under_a_checkpoint(overlay, run, tmp_path):
    given = ["fit", "--config", CONFIGS / f"{overlay}.yaml", *run, *TINY, "--trainer.devices=1"]
    (line,) = refusal_on_ranks(1, 16000, *given)
    assert line.startswith(
        f"error: {tmp_path}/lightning_logs/version_0/checkpoints/epoch=0-step=1.ckpt cannot be saved"
    )


def test_a_full_disk_under_an_export(run, tmp_path):
    name = save_decoder(tmp_path / "model")
    model = [
        "--model=lit_loss.models.PretrainedCausalLM",
        f"--model.model_name={name}",
        f"--data.tokenizer_name={name}",
    ]
    checkpoint = printed(lit_loss("fit", *model, *run, "--trainer.max_steps=1", *ON_CPU), "Checkpoint")
    (line,) = refusal_on_ranks(1, 4000, "export", f"--ckpt_path={checkpoint}", f"--output={tmp_path / 'exported'}")
    assert line.startswith(f"error: {tmp_path / 'exported'} cannot be saved")
    assert "File too large" in line


@pytest.mark.parametrize("reading", [[], ["--data.streaming=true"], ["--data.streaming=true", "--data.num_workers=1"]])
@pytest.mark.parametrize("command", ["fit", "preview"])
def test_a_broken_record(command, reading):
    Path("data.jsonl").write_text('{"text": "a"}\n' * 2000 + '{"text": "b\n{"text": "c"}\n')
    data = ["--data.path=data.jsonl", "--data.val_fraction=0", "--data.test_fraction=0", "--data.batch_size=4000"]
    assert "data.jsonl, line 2001" in refusal(command, *data, *reading, *TINY)


def test_a_fault_in_the_users_own_code_keeps_its_traceback(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("faulty.py").write_text(
        "from lit_loss.models import CausalLM\nclass Model(CausalLM):\n    def setup(self, stage): open('absent')"
    )
    with pytest.raises(FileNotFoundError, match="absent"):
        lit_loss("fit", "--model=faulty.Model", *TINY)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--model.dtype=int8", "dtype"),
        ("--model.lora={target_modules: [nowhere]}", "nowhere"),  # PEFT's own
        ("--data.max_length=1000000", "positions"),  # in `setup`
        ("--data.val_fraction=2", "val_fraction"),
    ],
)
def test_a_wrong_setting(flag, cause, run, tmp_path):
    name = save_decoder(tmp_path / "model")
    model = ["--model=lit_loss.models.PretrainedCausalLM", f"--model.model_name={name}"]
    assert cause in refusal("fit", *model, f"--data.tokenizer_name={name}", *run, flag, *ON_CPU)
