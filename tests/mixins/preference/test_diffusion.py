"""VRPO: preferences over masked diffusion."""

import math
import random

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_loss.models import PretrainedDiffusionPreferenceLM
from tests.harness.command import CONFIGS, lit_loss
from tests.harness.diffusion import Diffusion, left_padded, packed
from tests.harness.exactness import assert_updates, relative_error
from tests.harness.layouts import DDP, ENGINES, ONE_DEVICE, SEQUENCE, TENSOR, ZERO_3, on
from tests.harness.meta import step_on_meta
from tests.harness.preferences import SIDES, Preferences, pair_of, uneven_pairs
from tests.harness.pretrained import save_decoder
from tests.harness.reference import rows_of, windows_of
from tests.harness.runs import assert_all_raise, evaluate, fit, loader_of, run
from tests.harness.tasks import VOCAB, row_of
from tests.harness.vrpo import VRPO, DiffusionPreferences, assert_exact_on_pairs, pairs_with_noise


def with_copies(ranks):
    """One answer is chosen over two others, rejected for a third, and in a pair that comes twice."""
    shards = uneven_pairs(ranks)
    rng = random.Random(5)
    answer, first, second = (row_of(length, rng) for length in (5, 4, 6))
    shards[0][0] += [{"chosen": answer, "rejected": first}, {"chosen": second, "rejected": answer}]
    shards[-1][0] += [{"chosen": answer, "rejected": second}, {"chosen": answer, "rejected": first}]
    return shards


@on(*ENGINES)
def test_it_is_exact_on_packs_of_blocks_and_starts_at_ln_2(layout):
    options = {"beta": 0.5, "train_draws": 2, "block_size": 3, "token_loss_weight": 0.2}
    first = assert_exact_on_pairs(layout, DiffusionPreferences(options, packed), with_copies(layout.ranks), 2)[0]
    assert first.updates[0]["train_preference"] == pytest.approx(math.log(2))
    assert first.updates[1]["train_preference"] != pytest.approx(math.log(2), rel=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"train_draws": 3, "regroup": True},
        {"estimator": "time", "shift_logits": True},
        {"canvas_length": 16, "end_token_id": 1, "token_loss_weight": 0.5, "beta": 0.05},
    ],
    ids=["regrouped", "time_and_shift", "canvas"],
)
def test_it_is_exact_on_rows_padded_on_the_left(options):
    assert_exact_on_pairs(ONE_DEVICE, DiffusionPreferences({"beta": 0.5} | options, left_padded), with_copies(1), 2)


class OtherReference(DiffusionPreferences):
    def reference(self):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1)
            return self.build()

    def module(self):
        module, reference = super().module(), Diffusion(is_timed=True).module()
        reference.net = self.reference()
        module.reference_model = lambda: reference.requires_grad_(False)
        return module


@on(ZERO_3)
def test_a_given_reference_sees_the_same_masks(layout):
    assert_exact_on_pairs(layout, OtherReference({"train_draws": 2}), uneven_pairs(layout.ranks), 2)


def test_a_resumed_run_has_the_same_masks_and_reference(tmp_path):
    task, shards = DiffusionPreferences({"beta": 0.5, "train_draws": 2}), uneven_pairs(1)

    def script(path=None):
        return lambda trainer, _: trainer.fit(task.module(), loader_of(map(task.collate, shards[0])), ckpt_path=path)

    saving = {"callbacks": [ModelCheckpoint(tmp_path, "saved", every_n_train_steps=1)], "enable_checkpointing": True}
    run(ONE_DEVICE, script(), max_steps=1, accumulate_grad_batches=2, **saving)
    resumed = run(ONE_DEVICE, script(tmp_path / "saved.ckpt"), accumulate_grad_batches=2)
    assert_updates(resumed, task, pairs_with_noise(task, windows_of(shards, 2))[1:])


@on(DDP)
def test_validation_compares_the_true_bounds(layout):
    options = {"block_size": 2, "eval_draws": 6, "beta": 0.5}

    class Untimed(OtherReference):
        def build(self):
            return Diffusion().build()

        def module(self):
            module = super().module()
            module.reference_model().block_size = 2
            return module

    task, plain, shards = Untimed(options, packed), Diffusion(options), uneven_pairs(layout.ranks)
    nets = [net.double().requires_grad_(False) for net in (task.network(), task.reference())]
    nelbos = torch.tensor([[[float(plain.nelbo(n, p[s])) for n in nets] for s in SIDES] for p in rows_of(shards)])
    margins = (0.5 * nelbos.diff(dim=2).diff(dim=1).neg()).flatten()[(nelbos > 0).flatten(1).all(1)]
    tokens = sum((pair["chosen"]["labels"] != -100).sum() for pair in rows_of(shards))
    result = evaluate(layout, task, shards)[0].result
    assert result["val_loss"] == pytest.approx(torch.nn.functional.softplus(-margins).mean().item(), rel=1e-5)
    assert result["val_perplexity"] == pytest.approx((nelbos[:, 0, 0].sum() / tokens).exp().item(), rel=1e-5)
    assert result["val_perplexity_stderr"] == 0


@pytest.mark.parametrize("is_training", [True, False])
def test_a_step_reads_nothing_from_the_device(is_training):
    task = DiffusionPreferences({"train_draws": 2, "block_size": 2, "end_token_id": 1, "token_loss_weight": 1}, packed)
    module = task.module()
    module.on_train_batch_start(None, 0)
    step_on_meta(module, task.collate(uneven_pairs(1)[0][0]), is_training=is_training)


@pytest.mark.parametrize(
    ("task", "text"),
    [
        (Preferences({"train_draws": 2}), "train_draws is for MaskedDiffusionMixin"),
        (DiffusionPreferences({"train_draws": 0}), "train_draws"),
        (DiffusionPreferences({"label_smoothing": 0.1}), "Leave label_smoothing"),
        (OtherReference({"block_size": 2}), "The reference has block_size=None"),
    ],
)
def test_bad_options_are_refused(task, text):
    assert_all_raise(fit(ONE_DEVICE, task, uneven_pairs(1), may_fail=True), ValueError, text)


@on(ZERO_3)
def test_a_hook_that_changes_one_ranks_batch_leaves_no_rank_waiting(layout):
    class Trims(VRPO):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            trimmed = {key: values[:, :-1] for key, values in batch["rejected"].items()}
            return batch | {"rejected": trimmed} if self.global_rank else batch

    rng = random.Random(0)
    task, shards = DiffusionPreferences({"train_draws": 2}, module_class=Trims), [[[pair_of(rng)]], [[pair_of(rng)]]]
    assert_all_raise(fit(layout, task, shards, may_fail=True), ValueError, "transfer hooks")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_decoder(tmp_path_factory.mktemp("llama"))


class BySGD(PretrainedDiffusionPreferenceLM):
    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=0.1)


@on(TENSOR, SEQUENCE)
def test_a_converted_decoder_learns_what_it_does_from_one_batch(layout, folder):
    task, shards = Preferences(is_packed=True), uneven_pairs(layout.ranks)
    task.module = lambda: BySGD(folder, mask_token_id=VOCAB, block_size=2, shift_logits=True, train_draws=2)
    found = fit(layout, task, shards, accumulate_grad_batches=2)[0].weights
    task.is_packed = False
    expected = fit(ONE_DEVICE, task, [windows_of(shards, 2)])[0].weights
    assert relative_error(found[-1] - found[0], expected[-1] - expected[0]) <= 1e-5


def test_the_config_trains_adapters_from_a_file_of_pairs_and_its_checkpoint_generates(folder, tmp_path):
    names = [f"--model.model_name={folder}", f"--data.tokenizer_name={folder}", "--trainer.max_steps=2"]
    data = [f"--data.path={CONFIGS / 'dpo_example.jsonl'}", "--trainer.accelerator=cpu", "--model.warmup_steps=0"]
    lit_loss("fit", f"--config={CONFIGS / 'vrpo.yaml'}", *names, *data, f"--trainer.default_root_dir={tmp_path}")
    module = PretrainedDiffusionPreferenceLM.load_from_checkpoint(next(tmp_path.rglob("epoch*.ckpt")))
    source = PretrainedDiffusionPreferenceLM(folder, block_size=4, shift_logits=True)
    ids = torch.tensor([[2, 7, 9, 11]])
    expected = source.log_likelihood(ids, draws=2).value
    assert not torch.allclose(module.log_likelihood(ids, draws=2).value, expected)
    with module.starting_weights.in_place():
        torch.testing.assert_close(module.log_likelihood(ids, draws=2).value, expected)
    assert module.generate(ids, max_new_tokens=4).shape == (1, 8)
