"""Modules as people really write them."""

import copy

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lit_loss import LossTerm, NormalizedLossMixin, TokenLossMixin
from lit_loss.models import CausalLM
from tests.harness.exactness import assert_exact, relative_error
from tests.harness.layouts import DDP, ENGINES, ONE_DEVICE, ZERO_2, ZERO_3, on
from tests.harness.reference import network_at, rows_of
from tests.harness.runs import evaluate
from tests.harness.tasks import LM, VOCAB, Task, TaskModule, Tokens, pad, ragged_row, ragged_shards


@on(*ENGINES)
def test_tuple_batches(layout):
    class FromTuples(LM):
        def token_batch(self, batch):
            return {"input_ids": batch[0], "labels": batch[1]}

    class Tuples(Tokens):
        def collate(self, rows):
            return tuple(pad(rows).values())

    assert_exact(layout, Tuples(FromTuples), ragged_shards(layout.ranks, [6, 3]), 4)


class Translator(NormalizedLossMixin, TaskModule):
    def loss_counts(self, batch):
        return {"tokens": (batch["labels"] != -100).sum()}

    def training_step(self, batch, batch_idx):
        outputs = self.net(**batch)
        return self.normalized_loss({"tokens": LossTerm.from_mean(outputs.loss, (batch["labels"] != -100).sum())})


class TranslatorByLogits(TokenLossMixin, TaskModule):
    def __init__(self, task):
        super().__init__(task, shift=False)

    def forward(self, input_ids, attention_mask, labels):
        return self.net(input_ids=input_ids, attention_mask=attention_mask, labels=labels)


class T5(Task):
    learning_rate = 0.3

    def __init__(self, module_class):
        self.module_class = module_class

    def build(self):
        from transformers import T5Config, T5ForConditionalGeneration

        sizes = {"vocab_size": VOCAB, "d_model": 8, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        return T5ForConditionalGeneration(T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0))

    def objective(self, net, rows):
        return net(**pad(rows)).loss


def translation(rng):
    source, target = ragged_row(rng)["input_ids"], ragged_row(rng)["input_ids"]
    return {"input_ids": source, "attention_mask": torch.ones_like(source), "labels": target}


@on(ONE_DEVICE, DDP, ZERO_2, ZERO_3)
@pytest.mark.parametrize("module_class", [Translator, TranslatorByLogits])
def test_an_encoder_decoder(layout, module_class):
    shards = ragged_shards(layout.ranks, [6, 3], make_row=translation)
    for row in shards[0][1]:  # the model's own mean is NaN here
        row["labels"] = torch.full_like(row["labels"], -100)
    assert_exact(layout, T5(module_class), shards, 4)


class TaggerNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.cases = nn.Embedding(VOCAB, 6), nn.Embedding(2, 6)
        self.tags, self.sentiment = nn.Linear(6, 5), nn.Linear(6, 1)

    def forward(self, input_ids, is_capital, attention_mask):
        hidden = (self.words(input_ids) + self.cases(is_capital)).tanh()
        pooled = (hidden * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)
        return self.tags(hidden), self.sentiment(pooled)[:, 0]


class Tagger(TokenLossMixin, TaskModule):
    def __init__(self, task):
        super().__init__(task, shift=False)

    def forward(self, input_ids, is_capital, attention_mask):
        logits, self.sentiment = self.net(input_ids, is_capital, attention_mask)
        return logits

    def loss_counts(self, batch):
        return super().loss_counts(batch) | {"sentiment": batch["is_rated"].sum()}

    def loss_terms(self, batch):
        terms = super().loss_terms(batch)
        errors = (self.sentiment - batch["rating"]).square() * batch["is_rated"]
        return terms | {"sentiment": LossTerm(errors.sum(), batch["is_rated"].sum(), coefficient=0.25)}


class Tagging(Task):
    learning_rate = 1.0
    module_class = Tagger

    def build(self):
        return TaggerNet()

    def objective(self, net, rows):
        batch = pad(rows)
        logits, sentiment = net(batch["input_ids"], batch["is_capital"], batch["attention_mask"])
        rated = batch["is_rated"]
        rating_loss = F.mse_loss(sentiment[rated], batch["rating"][rated].double()) if rated.any() else 0
        return F.cross_entropy(logits.mT, batch["labels"]) + 0.25 * rating_loss


def tagged_sentence(rng):
    words = ragged_row(rng)["input_ids"]
    inputs = {"input_ids": words, "is_capital": words.flip(0) % 2, "attention_mask": torch.ones_like(words)}
    return inputs | {
        "labels": words % 5,
        "rating": torch.tensor(rng.random()),
        "is_rated": torch.tensor(rng.random() < 0.4),
    }


@on(*ENGINES)
def test_a_tagger_with_an_extra_input_and_a_second_loss(layout):
    shards = ragged_shards(layout.ranks, [6, 3], make_row=tagged_sentence)
    assert_exact(layout, Tagging(), shards, 4)
    expected = Tagging().objective(network_at(Tagging()), rows_of(shards)).item()
    assert evaluate(layout, Tagging(), shards)[0].result["val_loss"] == pytest.approx(expected)


class WithAverage(LM):
    """None of these hooks calls ``super()``."""

    def setup(self, stage):
        self.averaged = [copy.deepcopy(self.net)]  # in a list, so that no engine takes it for the model

    def configure_callbacks(self):
        return []

    def on_train_batch_end(self, outputs, batch, batch_idx):
        pass

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.step(closure=optimizer_closure)
        for average, parameter in zip(self.averaged[0].parameters(), self.net.parameters(), strict=True):
            average.data.lerp_(parameter.data, 0.25)

    def validation_step(self, batch, batch_idx):
        is_right = self.averaged[0](batch["input_ids"])[:, :-1].argmax(-1) == batch["labels"][:, 1:]
        scored = int((batch["labels"][:, 1:] != -100).sum())
        self.log("val_accuracy", is_right.sum() / scored, batch_size=scored, sync_dist=True)

    def on_train_end(self):
        self.seen = nn.utils.parameters_to_vector(self.averaged[0].parameters()).detach()


@on(*ENGINES[:-1])  # under ZeRO-3 the parameters are empty outside `forward`
def test_an_average_kept_in_optimizer_step_and_a_validation_step_of_its_own(layout):
    shards, validation = ragged_shards(layout.ranks, [6, 3]), ragged_shards(layout.ranks, [7, 4], seed=1)
    outcomes = assert_exact(layout, Tokens(WithAverage), shards, 4, validation=validation)
    average = outcomes[0].weights[0]
    for weights in outcomes[0].weights[1:]:
        average = average.lerp(weights, 0.25)
    batch = pad(rows_of(validation))
    guesses, labels = network_at(Tokens(), average)(batch["input_ids"])[:, :-1].argmax(-1), batch["labels"][:, 1:]
    for outcome in outcomes:
        assert relative_error(outcome.result, average) < 1e-6
        assert outcome.validations[0]["val_accuracy"] == pytest.approx((guesses == labels).sum() / (labels >= 0).sum())
        assert "val_loss" not in outcome.validations[0]


class ShippedModel(Tokens):
    def build(self):
        return CausalLM(vocab_size=VOCAB, width=8, layers=1, heads=2).net

    def module(self):
        class WithSGD(CausalLM):
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.5)

        module = WithSGD(vocab_size=VOCAB, width=8, layers=1, heads=2)
        module.net = self.network()
        return module


@on(ONE_DEVICE, DDP, ZERO_3)
def test_the_shipped_transformer(layout):
    assert_exact(layout, ShippedModel(learning_rate=0.5), ragged_shards(layout.ranks, [6, 3]), 4)


class Packed(ShippedModel):
    def collate(self, rows):
        """One row of all the documents, with padding on its left."""
        parts = [row | {"position_ids": torch.arange(len(row["labels"]))} for row in rows]
        batch = {key: F.pad(torch.cat([part[key] for part in parts]), (2, 0), value=1)[None] for key in parts[0]}
        return batch | {"attention_mask": (torch.arange(batch["labels"].shape[1]) >= 2)[None]}


@on(ONE_DEVICE, DDP)
@pytest.mark.parametrize("reduction", ["token_mean", "sequence_mean"])
def test_packing_and_padding_change_nothing(layout, reduction):
    class WithReduction(Packed):
        def module(self):
            module = super().module()
            module.reduction = reduction  # options are plain attributes until `setup`
            return module

    def whole_row(rng):
        return dict.fromkeys(("input_ids", "labels"), ragged_row(rng)["input_ids"])

    task = WithReduction(options={"reduction": reduction}, learning_rate=0.5)
    assert_exact(layout, task, ragged_shards(layout.ranks, 3, make_row=whole_row), 2)


def test_a_mixin_adds_no_state_and_passes_other_arguments_on():
    class Base(L.LightningModule):
        def __init__(self, width, *, bias):
            super().__init__()
            self.layer = nn.Linear(width, width, bias=bias)

    class Mixed(TokenLossMixin, Base):
        pass

    module = Mixed(3, bias=False, shift=True)
    assert list(module.state_dict()) == ["layer.weight"]
    assert list(module.children()) == [module.layer]
    assert copy.deepcopy(module).shift is True
