"""Several sources, mixed by weight and validated apart."""

import math
import random
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_loss.data import TextDataModule
from lit_loss.data.mix import ingredients_of
from tests.harness.command import in_summary
from tests.harness.data import split
from tests.harness.exactness import relative_error
from tests.harness.layouts import DDP_3, ONE_DEVICE, ZERO_2, on
from tests.harness.runs import run
from tests.harness.tasks import VOCAB, Attending

LARGE, SMALL = [f"a{number}" for number in range(60)], [f"b{number}" for number in range(8)]
NOTHING_HELD_OUT = {"val_fraction": 0, "test_fraction": 0}


@pytest.mark.parametrize("packing", [False, True], ids=["padded", "packed"])
def test_weights_are_shares_of_the_documents_and_none_is_left_out(packing):
    mix = [{"dataset": LARGE, "weight": 3}, {"dataset": SMALL, "weight": 1}]
    seen = Counter(split(mix=mix, packing=packing, **NOTHING_HELD_OUT)[0])
    assert [seen[text] for text in LARGE] == [1] * 60
    assert sorted(seen[text] for text in SMALL) == [2] * 4 + [3] * 4


def test_without_weights_each_document_comes_once():
    Path("b.csv").write_text("Sentence,n\n" + "".join(f"{text},1\n" for text in SMALL))
    mix = [{"dataset": LARGE}, {"path": Path("b.csv"), "columns": {"text": "sentence"}}]
    assert sorted(split(mix=mix, **NOTHING_HELD_OUT)[0]) == sorted(LARGE + SMALL)


def test_the_summary_gives_each_sources_share():
    Path("small.v2.txt").write_text("\n".join(SMALL))
    mix = [
        {"dataset": [{"text": "a", "id": 1}] * 12, "weight": 1, "name": "ones"},
        {"path": "small.v2.txt", "weight": 1},
    ]
    summary = TextDataModule(mix=mix, **NOTHING_HELD_OUT).preview(0)
    assert (in_summary(summary, "Documents"), in_summary(summary, "Unread keys")) == (["20"], ["id"])
    assert in_summary(summary, "Source") == [
        "ones: 50.0% of the documents, 40.0% of the scored tokens, 1.00 passes an epoch",
        "small: 50.0% of the documents, 60.0% of the scored tokens, 1.50 passes an epoch",
    ]


_chance = random.Random(0)
ROWS = [[_chance.randrange(VOCAB) for _ in range(_chance.randint(6, 12))] for _ in range(40)]
MIX = [
    {"dataset": ROWS[:20], "val_dataset": ROWS[20:27], "weight": 1, "name": "first"},
    {"dataset": ROWS[27:36], "val_dataset": ROWS[36:], "weight": 1, "name": "second"},
]


def train(layout, **options):
    def script(trainer, _):
        module = Attending(learning_rate=0.3).module()
        trainer.fit(module, TextDataModule(mix=MIX, test_fraction=0, global_batch_size=8, batch_size=2, **options))
        return float(trainer.checkpoint_callback.best_model_score)

    saves = ModelCheckpoint(Path.cwd(), monitor="val_loss/second", save_top_k=1)
    return run(layout, script, callbacks=[saves], enable_checkpointing=True, num_sanity_val_steps=1)


@on(ONE_DEVICE, DDP_3, ZERO_2)
@pytest.mark.parametrize("streaming", [False, True], ids=["cached", "streamed"])
def test_each_source_has_its_validation_loss_beside_that_of_all(layout, streaming):
    (expected,), outcomes = train(ONE_DEVICE, streaming=streaming), train(layout, streaming=streaming, packing=True)
    net = Attending().network()
    torch.nn.utils.vector_to_parameters(expected.weights[-1].float(), net.parameters())

    def loss(rows):
        nats = [
            F.cross_entropy(net(torch.tensor([r]))[0, :-1, :VOCAB], torch.tensor(r[1:]), reduction="sum") for r in rows
        ]
        return sum(nats).item() / sum(len(row) - 1 for row in rows)

    losses = {
        "val_loss/first": loss(ROWS[20:27]),
        "val_loss/second": loss(ROWS[36:]),
        "val_loss": loss(ROWS[20:27] + ROWS[36:]),
    }
    for outcome in outcomes:
        assert (
            relative_error(outcome.weights[-1] - outcome.weights[0], expected.weights[-1] - expected.weights[0]) < 1e-5
        )
        assert {name: outcome.validations[-1][name] for name in losses} == pytest.approx(losses, rel=1e-5)
        assert {name: outcome.logged[name][-1][1] for name in losses} == pytest.approx(losses, rel=1e-5)
        assert outcome.validations[-1]["val_perplexity/first"] == pytest.approx(
            math.exp(losses["val_loss/first"]), rel=1e-5
        )
        assert outcome.result == pytest.approx(losses["val_loss/second"], rel=1e-5)


def test_validation_data_beside_a_mix_takes_the_place_of_its_shares():
    train, val, test = split(mix=[{"dataset": LARGE}, {"dataset": SMALL}], val_dataset=["a0", "x"])
    assert (val, len(test), len(train)) == (["a0", "x"], 4, 63)


def test_a_urls_token_is_in_no_name_and_no_message():
    (source,) = ingredients_of({}, ["http://127.0.0.1/chats?token=secret"], None)
    assert (source.name, str(source.locations["train"])) == ("chats", "http://127.0.0.1/chats")


def test_a_checkpoint_keeps_a_mix_of_files_and_names_but_not_of_objects():
    mix = [{"path": Path("a.txt"), "weight": 1}, {"dataset": {"path": "owner/name", "split": "train"}, "weight": 2}]
    saved = TextDataModule(mix=mix, val_dataset="owner/other").hparams
    assert (saved.mix, saved.val_dataset) == ([{"path": "a.txt", "weight": 1}, mix[1]], "owner/other")
    assert not TextDataModule(mix=[{"dataset": LARGE}]).hparams


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"mix": []}, "mix must be a list"),
        ({"mix": [{"dataset": LARGE}], "path": "a.txt"}, "--data.path=null"),
        ({"mix": [{"dataset": LARGE, "weight": 1}, {"dataset": SMALL}]}, "every source of the mix a weight"),
        ({"mix": [{"dataset": LARGE, "weight": 0}]}, "must be a number above 0"),
        ({"mix": [{"dataset": LARGE, "wieght": 1}]}, "has the key 'wieght'"),
        ({"mix": [{"dataset": LARGE}, {"dataset": [*SMALL, {"id": 1}]}]}, "dataset of source 2, record 8: "),
        ({"mix": [{"weight": 1}]}, "needs a path or a dataset"),
        (
            {"mix": [{"dataset": LARGE, "weight": 1}, {"dataset": SMALL, "weight": 1e9}]},
            "source_2 .* the limit is 10,000",
        ),
    ],
)
def test_a_mix_that_cannot_be_meant_is_refused(options, text):
    with pytest.raises(ValueError, match=text):
        TextDataModule(**options).setup("fit")
