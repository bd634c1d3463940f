"""The command refuses a quantized model under a sharding engine before it looks for the model."""

import pytest

from tests.harness.command import lit_loss


@pytest.mark.parametrize("strategy", ["exact_fsdp", "{class_path: lit_loss.ExactDeepSpeedStrategy}"])
def test_it_is_refused_before_the_model_is_read(strategy, tmp_path):
    with pytest.raises((ValueError, SystemExit), match="packed weights"):
        lit_loss(
            "fit",
            "--model=lit_loss.models.PretrainedCausalLM",
            f"--model.model_name={tmp_path}",
            "--model.lora={r: 2}",
            "--model.from_pretrained_kwargs={quantization_config: {load_in_4bit: true}}",
            f"--trainer.strategy={strategy}",
        )
