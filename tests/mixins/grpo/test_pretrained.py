"""The Hugging Face module, and the rewards that read text."""

import copy
import pickle
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.testing import assert_close

from lit_loss import Rollouts
from lit_loss.data import TextDataModule
from lit_loss.data.tokenizer import Tokenizer
from lit_loss.models import AnswerReward, DiffusionGRPOLM, FormatReward, PretrainedGRPOLM
from tests.harness.command import CONFIGS, ON_CPU, lit_loss, printed
from tests.harness.layouts import FSDP, ONE_DEVICE, ZERO_3, on
from tests.harness.pretrained import save_decoder
from tests.harness.runs import assert_all_raise, run

RECORDS = [{"instruction": "a b c"[: 1 + i % 5] + " the" * i, "letter": "abcd"[i % 4]} for i in range(8)]
OPTIONS = {"block_size": 2, "shift_logits": True, "max_new_tokens": 4, "group_size": 2, "kl_coefficient": 0.5}
OPTIONS |= {"rollout_stop": True, "lora": {"r": 2, "target_modules": ["q_proj", "v_proj"]}, "save_frozen": False}


def checksum(rollouts):
    pairs = zip(rollouts.completion_texts, rollouts.batch["letter"], strict=True)
    return [sum(map(ord, text + letter)) % 5 for text, letter in pairs]


class WithSGD(PretrainedGRPOLM):
    def configure_optimizers(self):
        return torch.optim.SGD([weight for weight in self.parameters() if weight.requires_grad], 0.1)


class WithFrozenCopy(WithSGD):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.frozen = [copy.deepcopy(self).requires_grad_(False)]

    def reference_model(self):
        return self.frozen[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Path(save_decoder(tmp_path_factory.mktemp("decoder")))


def train(layout, folder, *, kind=WithSGD, options=None, load=None, **arguments):
    def script(trainer, rank):
        L.seed_everything(0, verbose=False)
        module = kind(folder, rewards={"r": checksum}, **OPTIONS | (options or {}))
        data = {"val_fraction": 0, "test_fraction": 0, "max_length": 32, "cache_dir": folder.parent / "cache"}
        trainer.fit(
            module, TextDataModule(dataset=RECORDS, tokenizer_name=folder, global_batch_size=4, **data), ckpt_path=load
        )

    return run(layout, script, **arguments)


@pytest.fixture(scope="module")
def with_frozen_copy(folder):
    """On one device, with no cache, and with a second model as the reference."""
    return train(ONE_DEVICE, folder, kind=WithFrozenCopy, options={"rollout_cache": False})[0]


@on(ZERO_3, FSDP)
def test_adapters_off_are_the_reference_on_sharded_ranks_and_after_a_resume(layout, folder, with_frozen_copy, tmp_path):
    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    unbroken, _ = train(layout, folder, callbacks=[saving], enable_checkpointing=True)
    assert with_frozen_copy.updates[1]["train_kl"] > 1e-5
    assert_close(unbroken.weights, with_frozen_copy.weights, rtol=1e-4, atol=1e-5)
    resumed, _ = train(layout, folder, load=tmp_path / "step=1.ckpt")
    assert torch.equal(resumed.weights[-1], unbroken.weights[-1])


def test_the_config_trains_and_its_export_holds_the_policy_with_its_planner(folder):
    given = [f"--model.model_name={folder}", f"--data.tokenizer_name={folder}", "--model.learning_rate=0.1"]
    given += ["--model.rewards.bare.init_args.pattern=[a-m].*"]
    output = lit_loss("fit", "--config", CONFIGS / "grpo_pretrained.yaml", *given, *ON_CPU, "--trainer.max_steps=2")
    checkpoint = printed(output, "Checkpoint")
    lit_loss("export", "--ckpt_path", checkpoint, "--output", "export")
    trained = PretrainedGRPOLM.load_from_checkpoint(checkpoint)
    exported = PretrainedGRPOLM("export", block_size=1, shift_logits=True, max_new_tokens=4, rollout_top_k=20)
    assert_close(exported.planner.state_dict(), trained.planner.state_dict())
    rollouts = trained.rollout({"input_ids": torch.tensor([[2, 6, 7]])}, copies=3)
    assert rollouts.prompt_texts == ["a b"] * 3
    assert_close(exported.trajectory_log_prob(rollouts), trained.trajectory_log_prob(rollouts), rtol=1e-4, atol=1e-4)


def test_another_sampler_needs_no_planner_and_the_new_tokens_must_fit(folder):
    options = {"rollout_sampler": "confidence", "likelihood": "one_pass", "block_size": None}
    assert PretrainedGRPOLM(folder, **OPTIONS | options).planner is None
    (outcome,) = train(ONE_DEVICE, folder, options=options)
    assert not torch.equal(outcome.weights[0], outcome.weights[-1])
    outcomes = train(ONE_DEVICE, folder, options={"max_new_tokens": 2040}, may_fail=True)
    assert_all_raise(outcomes, ValueError, "Lower max_length or max_new_tokens")


def test_a_checkpoint_does_not_take_the_default_for_a_sampler_of_your_own():
    own = {"rollout_sampler": lambda step: step.tokens, "likelihood": "one_pass"}
    saved = pickle.loads(pickle.dumps(dict(DiffusionGRPOLM(width=8, max_new_tokens=2, **own).hparams)))
    with pytest.raises(ValueError, match="Give it again"):
        DiffusionGRPOLM(**saved).generate(torch.tensor([[1]]))
    assert DiffusionGRPOLM(**saved | own).generate(torch.tensor([[1]])).shape == (1, 3)


def rollouts_of(text, answer="", **columns):
    ids = torch.tensor([[63, *text.encode(), 256, 57]])  # a question mark; and a 9 after the end
    reveal_step = torch.arange(ids.shape[1]).clamp(max=1)[None] - 1
    batch, decoding = (
        {name.removesuffix("_column"): [value] for name, value in columns.items()},
        {"tokenizer": Tokenizer(), "end_ids": [256]},
    )
    return Rollouts(ids, torch.ones_like(ids), reveal_step, [[*answer.encode()]], batch, ids.device, **decoding)


@pytest.mark.parametrize(
    ("text", "reference", "expected"),
    [
        ("2 and 3 make 5.", 5, 1),
        ("5 is not it, but 6", "5", 0),
        ("It costs $1,200.50", "so 3*4\n#### 1200.5", 1),
        ("<answer>7</answer> after 8 tries", 7.0, 1),
        ("<answer>8</answer> <answer>\n\\boxed{\\frac{1}{2}}\n</answer>", "So \\boxed{\\frac{1} {2}}.", 1),
        ("-3", 3, 0),
        ("from 1-3", 3, 1),
        ("140", "0140", 0),
        (" Paris\n", "Paris", 1),
        ("no number", 0, 0),
        ("\\boxed{10{,}000}", 10000, 1),
        ("\\boxed{1,\\!000}", 0, 0),
        ("It is .5", 0.5, 1),
        ("It ends.5", 5, 1),
        ("\N{MINUS SIGN}5", -5, 1),
        ("-\\$5", 5, 0),
        ("3/4", 4, 0),
        ("\\boxed{\\frac{1}{2}}", 2, 0),
        ("2^{10}", 10, 0),
        ("\\sqrt{2}", 2, 0),
        ("\\boxed{18 \\text{ cm}^2}", 18, 1),
        ("<answer>3142\n2431</answer>", "31422431", 1),
        ("####\n42", 42, 1),
        ("#### Step 1\n40 + 2 = 42", 42, 1),
        ("#### Step 1\n40 + 2 = 42", 1, 0),
        ("#### 42\nQuestion: what is 3 + 4?", 42, 1),
    ],
)
def test_the_answer_reward_compares_final_answers(text, reference, expected):
    assert AnswerReward()(rollouts_of(text, answer_column=reference)) == [expected]
    assert AnswerReward()(rollouts_of(text, str(reference))) == [expected]
    assert AnswerReward("model.truth")(rollouts_of(text, model={"truth": reference})) == [expected]


def test_a_prompt_without_a_reference_is_an_error_and_a_format_must_match_whole():
    with pytest.raises(ValueError, match="needs a text or a number in an `answer` column"):
        AnswerReward()(rollouts_of("5", answer=""))
    assert [FormatReward("<a>.*</a>")(rollouts_of(text)) for text in (" <a>\n</a>\n", "<a></a>!")] == [[1], [0]]
