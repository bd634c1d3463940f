"""A config's ``optimizer`` and ``lr_scheduler``."""

import sys
from pathlib import Path

import pytest
import torch

from tests.cli.test_trainer_commands import OWN_FILE, small_in
from tests.harness.command import ON_CPU, lit_loss, printed
from tests.harness.pool import on_ranks

SGD = "optimizer: {class_path: torch.optim.SGD, init_args: {momentum: 0.5}}\n"
STEPS = "lr_scheduler: {class_path: torch.optim.lr_scheduler.ExponentialLR, init_args: {gamma: 0.5}}\n"


def fit(config, *flags):
    Path("keys.yaml").write_text(config or "{}")
    small = [flag for flag in small_in(Path.cwd()) if "warmup" not in flag]
    return lit_loss(
        "fit",
        "--config=keys.yaml",
        *small,
        "--data.batch_size=2",
        "--trainer.max_steps=3",
        "--trainer.limit_val_batches=0",
        *flags,
    )


def saved(output):
    return torch.load(printed(output, "Checkpoint"))


def groups(output):
    return saved(output)["optimizer_states"][0]["param_groups"]


@pytest.mark.parametrize(
    ("config", "rate", "expected"),
    [
        (STEPS, 0.02 / 8, {"betas": (0.9, 0.95), "weight_decay": 0.1}),
        (SGD + STEPS, 0.02 / 8, {"momentum": 0.5, "weight_decay": 0}),
        ("optimizer: AdamW", 0.02 * 4 / 20 / 10, {"betas": (0.9, 0.999), "weight_decay": 0.1}),
        ("lr_scheduler: {class_path: CosineAnnealingLR, init_args: {eta_min: 0.001}}", 0.001, {}),
        ("lr_scheduler: {class_path: WarmupSchedule, init_args: {warmup_steps: 0, final_fraction: 0.5}}", 0.01, {}),
    ],
)
def test_each_key_replaces_its_own_part_and_the_group_without_decay_stays(config, rate, expected):
    matrices, rest = groups(fit(config, "--model.learning_rate=0.02"))
    assert matrices["lr"] == rest["lr"] == pytest.approx(rate)
    assert {name: matrices[name] for name in expected} == expected
    assert rest["weight_decay"] == 0


def test_a_rate_in_both_places_is_told_and_flags_reach_both_keys():
    flags = ["--optimizer.lr=0.4", "--model.learning_rate=0.02", "--lr_scheduler=StepLR", "--lr_scheduler.step_size=2"]
    with pytest.warns(UserWarning, match="learning_rate=0.02 is not used: SGD with StepLR has 0.4"):
        assert groups(fit(SGD, *flags))[0]["lr"] == pytest.approx(0.04)
    with pytest.raises(SystemExit, match=r"`optimizer` and `model\.optimizer` differ"):
        fit(SGD, "--model.optimizer=Adam")


def test_the_checkpoint_and_the_saved_config_each_repeat_the_run_untrusted():
    saver = "{class_path: ModelCheckpoint, init_args: {every_n_train_steps: 1, save_top_k: -1}}"
    every_step = f"--trainer.callbacks+={saver}"
    output = fit(SGD + "lr_scheduler: OneCycleLR", every_step, "--model.learning_rate=0.02", "--trainer.max_steps=5")
    path, config = next(Path().rglob("*step=2.ckpt")), "--config=lightning_logs/version_0/config.yaml"
    for arguments in ([config], [config, "--ckpt_path", path], ["--ckpt_path", path, "--trainer.max_steps=5", *ON_CPU]):
        again = lit_loss("fit", *arguments)
        torch.testing.assert_close(saved(again)["state_dict"], saved(output)["state_dict"], atol=0, rtol=0)
    assert "val_loss" in lit_loss("validate", "--ckpt_path", path, *ON_CPU)
    assert lit_loss("generate", "--ckpt_path", path)


@pytest.mark.parametrize(
    "named",
    [
        {"optimizer": "marks.Optimizer"},
        {"lr_scheduler": {"class_path": "torch.optim.lr_scheduler.LambdaLR", "init_args": {"lr_lambda": "marks.rate"}}},
    ],
    ids=str,
)
def test_a_checkpoint_alone_imports_no_other_code_through_them(named, capsys):
    Path("marks.py").write_text("open('imported', 'w')")
    path = printed(fit("", "--trainer.max_steps=1"), "Checkpoint")
    checkpoint = torch.load(path)
    checkpoint["hyper_parameters"] |= named
    torch.save(checkpoint, path)
    with pytest.raises(SystemExit, match=r"marks\."):
        lit_loss("validate", "--ckpt_path", path, *ON_CPU)
    assert not Path("imported").exists()


def test_a_function_that_a_config_names_is_imported(monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    Path("falling_rates.py").write_text("def falling(step):\n    return 1 / (1 + step)")
    config = "lr_scheduler: {class_path: LambdaLR, init_args: {lr_lambda: falling_rates.falling}}"
    assert groups(fit(config))[0]["lr"] == pytest.approx(3e-3 / 4)


@pytest.mark.parametrize(("config", "rate"), [(STEPS, 0.1 / 8), (SGD + STEPS, 0.001 / 8)])
def test_a_users_own_module_steps_with_each_update_too(config, rate, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    Path("mine.py").write_text(OWN_FILE)
    Path("keys.yaml").write_text(config)
    limits = ["--trainer.max_steps=3", "--trainer.accumulate_grad_batches=2"]
    (group,) = groups(lit_loss("fit", "--model=mine.ModelWithData", "--config=keys.yaml", *limits, *ON_CPU))
    assert group["lr"] == pytest.approx(rate)


@pytest.mark.fsdp
def test_the_optimizer_is_built_on_the_shards():
    expected = fit(SGD + STEPS, "--optimizer.lr=0.5", "--trainer.limit_val_batches=1.0")
    arguments = ["--trainer.devices=2", "--trainer.strategy=exact_fsdp", "--data.batch_size=1"]
    config = Path("lightning_logs/version_0/config.yaml").absolute()
    found, _ = on_ranks(2, lambda _: lit_loss("fit", "--config", config, *arguments))
    assert printed(found, "Validation loss") == printed(expected, "Validation loss")


def test_verify_takes_such_a_config():
    every = "trainer: {callbacks: [{class_path: lit_loss.ValidateEvery, init_args: {updates: 5}}]}"
    Path("keys.yaml").write_text(f"{SGD}lr_scheduler: OneCycleLR\n{every}")
    assert "val_loss" in lit_loss("verify", "--config=keys.yaml", *small_in(Path.cwd()), "--data.batch_size=2")


def test_a_plateau_scheduler_needs_no_monitor():
    flags = ["--lr_scheduler=ReduceLROnPlateau", "--trainer.limit_val_batches=1", "--trainer.max_steps=1"]
    assert saved(fit("", *flags))["lr_schedulers"][0]["monitor"] == "val_loss"


@pytest.mark.parametrize("flag", ["--optimizer=adamw_torch", "--lr_scheduler=cosine_with_min_lr"])
def test_an_unknown_name_gets_advice_that_works(flag, capsys):
    with pytest.raises(SystemExit):
        fit("", flag)
    advice = capsys.readouterr().err.splitlines()[-1].partition(" as in ")[2].removesuffix(".").split()
    (group, _) = groups(fit("", *advice))
    assert group["eps"] == 1e-6 if "optimizer" in flag else group["lr"] == 0
