"""Vision-language models from a user's loader, against transformers' own loss on single rows."""

from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from lit_loss.models import PretrainedCausalLM
from tests.harness.architectures import (
    EXACT,
    REFUSED,
    TOLERANCE,
    collated,
    finding_of,
    findings_of,
    own_loss_and_gradient,
    text_rows,
)
from tests.harness.exactness import relative_error
from tests.harness.layouts import DDP, FSDP, ZERO_2, ZERO_3, on
from tests.harness.runs import assert_all_raise, loader_of, run
from tests.harness.tiny import save_tiny

WHOLE = AutoModelForImageTextToText
# By model type: the tokens that stand for an image, the name of the tokens' types, and the shape of the pixels.
IMAGES = {
    "gemma3": (4, "token_type_ids", (1, 3, 16, 16)),
    "llava": (16, None, (1, 3, 16, 16)),
    "qwen2_vl": (4, "mm_token_type_ids", (16, 96)),
    "qwen3_5": (4, "mm_token_type_ids", (16, 96)),
}


def rows_with_images(folder, has_image=(False, False, True, False, True)):
    config, generator = AutoConfig.from_pretrained(folder), torch.Generator().manual_seed(0)
    count, types, shape = IMAGES[config.model_type]
    rows = text_rows([n + count * has for n, has in zip((13, 5, 9, 7, 11), has_image, strict=True)])
    for row, has in zip(rows, has_image, strict=True):
        if has:
            row["input_ids"][0, 2 : 2 + count], row["labels"][0, 2 : 2 + count] = config.image_token_id, -100
            row["pixel_values"] = torch.randn(shape, generator=generator)
            row |= {"image_grid_thw": torch.tensor([[1, 4, 4]])} if len(shape) == 2 else {}
        row |= {types: (row["input_ids"] == config.image_token_id).long()} if types else {}
    return rows


@pytest.mark.parametrize("architecture", ["gemma3", "llava", "qwen2_vl"])
def test_images_give_the_models_own_update_beside_a_microbatch_without_any(architecture, tmp_path):
    folder = save_tiny(tmp_path, architecture)
    rows = rows_with_images(folder)
    found = findings_of(folder, rows, own_loss_and_gradient(folder, rows))
    assert [finding.outcome for finding in found.values()] == [EXACT, EXACT, REFUSED], found
    assert "Pad the rows" in found["packed"].detail


def test_images_for_a_part_that_is_not_loaded_are_refused_and_the_advice_works(tmp_path):
    folder = save_tiny(tmp_path, "qwen3_5")
    rows = rows_with_images(folder)
    batches, expected = [collated(rows, "left")], own_loss_and_gradient(folder, rows, WHOLE)
    assert "Set multimodal=True" in finding_of(folder, batches, expected).detail
    assert finding_of(folder, batches, expected, multimodal=True).outcome == EXACT


def test_keys_that_mean_nothing_to_the_model_are_left_alone(tmp_path):
    folder, rows = save_tiny(tmp_path, "llama"), text_rows()
    extras = {"source": ["web"] * 5, "length": torch.arange(5), "token_type_ids": torch.ones(5, 13), "use_cache": True}
    extras |= {"index": np.arange(5)}
    expected = own_loss_and_gradient(folder, rows)
    assert finding_of(folder, [collated(rows, "left") | extras], expected).outcome == EXACT
    without_positions = rows[0] | {"cu_seq_lens_q": torch.tensor([0, 6, 13])}
    assert "told apart by `position_ids`" in finding_of(folder, [without_positions], expected).detail
    with pytest.raises(ValueError, match="`temprature` is neither"):
        PretrainedCausalLM(folder).generate(rows[0]["input_ids"], max_new_tokens=1, temprature=0)


def fit_by_sgd(layout, folder, batches, **arguments):
    def script(trainer, rank):
        module = PretrainedCausalLM(folder)
        module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 1.0)
        trainer.fit(module, loader_of(batches[rank]), loader_of(batches[rank]))

    return run(layout, script, use_distributed_sampler=False, accumulate_grad_batches=3, **arguments)


@on(DDP, ZERO_2, ZERO_3, FSDP)
def test_ranks_stay_in_step_when_only_some_have_images(layout, tmp_path):
    folder = save_tiny(tmp_path, "gemma3")
    rows = rows_with_images(folder)
    first = [collated(rows[:2], "packed"), collated(rows[2:3], "right"), collated(rows[3:4], "right")]
    outcomes = fit_by_sgd(layout, folder, [first, [collated(rows[4:], "left")]])  # the second rank has two fillers
    loss, gradient = own_loss_and_gradient(folder, rows)
    net = WHOLE.from_pretrained(folder)
    torch.nn.utils.vector_to_parameters(outcomes[0].weights[1].float(), net.parameters())
    loss_after = net(**collated(rows, "right")).loss.item()
    for outcome in outcomes:
        assert relative_error(outcome.weights[0] - outcome.weights[1], gradient) < TOLERANCE
        assert outcome.updates[0]["train_loss"] == pytest.approx(loss, rel=1e-5)
        assert outcome.validations[0]["val_loss"] == pytest.approx(loss_after, rel=1e-4)


@on(FSDP)
def test_ranks_with_different_kinds_of_media_are_refused_together(layout, tmp_path):
    folder = save_tiny(tmp_path, "qwen2_vl")
    image = rows_with_images(folder)[2]
    video = text_rows()[0] | {"pixel_values_videos": image["pixel_values"], "video_grid_thw": image["image_grid_thw"]}
    assert_all_raise(fit_by_sgd(layout, folder, [[image], [video]], may_fail=True), ValueError, "use exact_ddp")


@on(DDP, ZERO_3, FSDP)
def test_a_tower_that_runs_once_for_each_image_is_exact_or_refused_on_all_ranks(layout, tmp_path):
    folder = save_tiny(tmp_path, "llava")
    rows = rows_with_images(folder, [True] * 5)[:4]
    gradient = own_loss_and_gradient(folder, rows)[1]

    def script(trainer, rank, first):
        module = PretrainedCausalLM(folder)
        stock = module.net.model.get_image_features

        def one_by_one(pixel_values, **options):
            outputs = [stock(image, **options) for image in pixel_values.split(1)]
            outputs[0].pooler_output = [features for output in outputs for features in output.pooler_output]
            return outputs[0]

        module.net.model.get_image_features = one_by_one
        module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 1.0)
        trainer.fit(module, loader_of([collated(rows[first:] if rank else rows[:first], "right")]))

    outcomes = run(layout, partial(script, first=1), use_distributed_sampler=False, may_fail=True)
    if layout in (ZERO_3, FSDP):
        assert_all_raise(outcomes, ValueError, "equally many images")
        outcomes = run(layout, partial(script, first=2), use_distributed_sampler=False)
    assert relative_error(outcomes[0].weights[0] - outcomes[0].weights[1], gradient) < TOLERANCE


@on(DDP)
def test_ranks_of_ddp_may_differ_in_any_way_in_validation_too(layout, tmp_path):
    folder = save_tiny(tmp_path, "llava")
    text, image = rows = [*text_rows([4]), rows_with_images(folder)[2]]
    causal = torch.ones(1, 1, 4, 4, dtype=torch.bool).tril()  # rows can't be added to a batch with a whole mask

    def script(trainer, rank):
        loader = loader_of([image if rank else text | {"attention_mask": causal}])
        return trainer.validate(PretrainedCausalLM(folder), loader, verbose=False)[0]["val_loss"]

    expected = own_loss_and_gradient(folder, rows)[0]
    assert run(layout, script, use_distributed_sampler=False)[0].result == pytest.approx(expected, rel=1e-5)
