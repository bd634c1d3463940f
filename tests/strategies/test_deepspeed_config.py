"""A user's DeepSpeed config, and how it is settled with the Trainer."""

import json
from pathlib import Path

import pytest

from lit_loss import ExactDeepSpeedStrategy
from tests.harness.exactness import assert_exact, assert_updates
from tests.harness.layouts import SMALL_BUCKETS, ZERO_2, deepspeed_config
from tests.harness.reference import windows_of
from tests.harness.runs import assert_all_raise, fit
from tests.harness.tasks import LM, Tokens, ragged_shards

STAGE_2 = {"zero_optimization": SMALL_BUCKETS | {"stage": 2}}
SHARDS = ragged_shards(2, 5)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"gradient_accumulation_steps": 3, "gradient_clipping": 0.1},
        {"train_batch_size": 12, "train_micro_batch_size_per_gpu": 2},
        {"train_batch_size": 12},
        dict.fromkeys(["gradient_accumulation_steps", "gradient_clipping", "train_batch_size"], "auto")
        | {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}},
        {"prescale_gradients": True, "gradient_predivide_factor": 4.0, "zero_optimization": {"stage": 0}},
        {"zero_optimization": SMALL_BUCKETS | {"stage": 2, "reduce_scatter": False, "contiguous_gradients": False}},
    ],
    ids=["silent", "equal", "batch_sizes", "global_batch", "auto", "prescaled", "no_reduce_scatter"],
)
def test_a_config_that_agrees_with_the_trainer_is_exact(config):
    assert_exact(deepspeed_config(STAGE_2 | config), Tokens(), SHARDS, 3, clip=0.1)


def test_deepspeeds_default_clipping_is_not_applied_unasked():
    task = Tokens(options={"reduction": "sum"}, learning_rate=0.02)
    outcomes = assert_exact(deepspeed_config(STAGE_2), task, SHARDS, 3)
    assert outcomes[0].updates[0]["train_grad_norm"] > 2


def test_the_accumulation_may_come_from_the_batch_sizes():
    layout = deepspeed_config(STAGE_2 | {"train_batch_size": 12, "train_micro_batch_size_per_gpu": 2})
    assert_updates(fit(layout, Tokens(), SHARDS), Tokens(), windows_of(SHARDS, 3))


def test_the_configs_own_optimizer_and_scheduler_step_once_per_update():
    class WithoutOptimizer(LM):
        def configure_optimizers(self):
            return None

        def on_train_batch_end(self, *_):
            self.seen.append(self.lr_schedulers().last_batch_iteration)

    config = {"optimizer": {"type": "SGD", "params": {"lr": 2.0}}}
    config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_min_lr": 2.0, "warmup_max_lr": 2.0}}
    outcomes = assert_exact(deepspeed_config(STAGE_2 | config), Tokens(WithoutOptimizer), SHARDS, 3, epochs=2)
    assert outcomes[0].result[-1] - outcomes[0].result[0] == 4


@pytest.mark.parametrize(
    ("config", "arguments", "text"),
    [
        ({"gradient_accumulation_steps": 2}, {"accumulate_grad_batches": 4}, "Set it in one place only"),
        ({"gradient_accumulation_steps": 0}, {}, "an integer of 1 or more"),
        ({"gradient_accumulation_steps": "4"}, {}, "is '4'; it must be an integer"),
        ({"gradient_clipping": None}, {}, "must be a number"),
        ({"train_batch_size": 1, "train_micro_batch_size_per_gpu": 2}, {}, '"train_batch_size" of 1'),
        ({"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2}, {"accumulate_grad_batches": 4}, "conflicts"),
        ({"train_batch_size": 7}, {}, '"train_batch_size" of 7'),
        ({"gradient_clipping": 0}, {"gradient_clip_val": 1.0}, "Set it in one place only"),
        ({"gradient_clipping": 0.3}, {"gradient_clip_val": 1.0}, ("gradient_clip_val=1.0", "0.3", "one place only")),
        ({"bf16": {"enabled": False}}, {"precision": "bf16-mixed"}, "Set it in one place only"),
        ({"tensor_parallel": {"autotp_size": 2}}, {}, "would not be exact"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}, {}, '"auto" in its "optimizer"'),
    ],
)
def test_a_config_that_conflicts_is_refused(config, arguments, text):
    outcomes = fit(deepspeed_config(STAGE_2 | config), Tokens(), SHARDS, may_fail=True, **arguments)
    assert_all_raise(outcomes, ValueError, *([text] if isinstance(text, str) else text))


def test_clipping_that_deepspeed_would_ignore_is_refused():
    class Clips(LM):
        def configure_gradient_clipping(self, *args, **kwargs):
            pass

    assert_all_raise(fit(ZERO_2, Tokens(Clips), SHARDS, may_fail=True), ValueError, "configure_gradient_clipping")
    by_value = {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}
    assert_all_raise(fit(ZERO_2, Tokens(), SHARDS, may_fail=True, **by_value), Exception, "by value")


def test_the_users_dictionary_is_left_as_it_was():
    config = STAGE_2 | {"gradient_clipping": "auto"}
    strategy = ExactDeepSpeedStrategy(config=config)
    strategy.config["zero_optimization"]["stage"] = 3
    assert (config["gradient_clipping"], config["zero_optimization"]["stage"]) == ("auto", 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_in_any_unicode_encoding(encoding):
    Path("my config.json").write_text(json.dumps(STAGE_2, indent=2), encoding=encoding, newline="\r\n")
    assert ExactDeepSpeedStrategy(config="my config.json").config == STAGE_2


@pytest.mark.parametrize(
    ("content", "text"),
    [('{\n"a": 1,\n}', "line 3"), ("", "not valid JSON"), ("[]", "JSON object"), ('{"a": 1, "a": 2}', "repeats")],
)
def test_a_broken_file_is_named_with_the_cause(content, text):
    Path("config.json").write_text(content)
    with pytest.raises(ValueError, match=f"config.json.*{text}"):
        ExactDeepSpeedStrategy(config="config.json")
