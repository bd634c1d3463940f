"""The option's name, what a run says of its padding, and `verify`."""

import logging
import pickle
import random
import re
from functools import partial

import pytest
import torch
from jsonargparse import ArgumentParser
from lightning_utilities.core import rank_zero
from torch import nn

import lit_loss
from lit_loss import TokenLossMixin
from lit_loss.window.regroup.hint import PaddingHint
from tests.harness.command import ON_CPU, printed
from tests.harness.command import lit_loss as command
from tests.harness.diffusion import Diffusion, right_padded
from tests.harness.exactness import assert_exact
from tests.harness.layouts import DDP, ONE_DEVICE
from tests.harness.runs import loader_of, run
from tests.harness.tasks import LM, TaskModule, Tokens, ragged_row, ragged_shards, row_of
from tests.window.regroup.tasks import ON, BothWays, NotingLM, ShiftsByItself, on_left, tokens_in


class TakesIt(TaskModule):
    def __init__(self, task=None, regroup: int = 3):
        super().__init__(task or Tokens())
        self.save_hyperparameters(ignore="task")
        self.regroup = regroup


class ReadsKeywords(TaskModule):
    def __init__(self, task, **options):
        super().__init__(task)
        self.own = options["regroup"]


class SetsIt(TaskModule):
    def __init__(self, task):
        super().__init__(task)
        self.regroup = True


class DefinesIt(TaskModule):
    @property
    def regroup(self):
        return True


def in_front_of(base, **options):
    class Wrapping(TokenLossMixin, base):
        forward = LM.forward

    return partial(Wrapping, shift=True, **options)


class SetsItInFront(LM):
    def __init__(self, task):
        super().__init__(task)
        self.regroup = True


class HasItAsLayer(LM):
    def __init__(self, task):
        super().__init__(task)
        self.add_module("regroup", nn.Identity())


@pytest.mark.parametrize(
    ("make", "is_kept"),
    [
        (in_front_of(TakesIt), lambda module: module.regroup == module.hparams.regroup == 3),
        (in_front_of(TakesIt, regroup=True), lambda module: module.regroup is module.hparams.regroup is True),
        (in_front_of(ReadsKeywords, regroup="by topic"), lambda module: module.own == "by topic"),
        (in_front_of(SetsIt), lambda module: module.regroup is True),
        (in_front_of(DefinesIt), lambda module: module.regroup is True),
        (SetsItInFront, lambda module: module.regroup is True),
        (HasItAsLayer, lambda module: isinstance(module.regroup, nn.Identity)),
    ],
    ids=["default", "argument", "keywords", "attribute", "property", "attribute_in_front", "layer"],
)
def test_a_module_that_uses_the_name_keeps_it_and_is_not_regrouped(make, is_kept):
    task = Tokens()  # its batches have no mask, so regrouping would refuse them
    task.module = lambda: make(task)
    assert is_kept(task.module())
    (outcome,) = assert_exact(ONE_DEVICE, task, ragged_shards(1, 2), 2)
    assert outcome.warned("uses the name `regroup` itself") == (vars(task.module()).get("regroup") is True)


def test_a_config_still_gives_a_wrapped_class_its_own_value():
    kind = type("Wrapping", (TokenLossMixin, TakesIt), {})
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(kind, "model")
    for flags, value in (["--model.regroup=5"], 5), ([], 3):
        assert kind(**parser.parse_args(["--model.shift=true", *flags]).model).regroup == value


def test_a_module_with_a_method_of_that_name_can_be_given_the_option():
    class Groups(NotingLM):
        def regroup(self):
            return "its own"

    shards = ragged_shards(1, 4, seed=3)
    (outcome,) = assert_exact(ONE_DEVICE, BothWays(Groups), shards, 4)
    assert tokens_in(outcome.result) < tokens_in(right_padded(rows)["labels"].shape for rows in shards[0])
    assert BothWays(Groups).module().regroup() == "its own"


def test_the_option_is_true_or_false_and_survives_pickling():
    assert pickle.loads(pickle.dumps(BothWays().module())).regroup is True
    assert Tokens().module().regroup is False
    with pytest.raises(ValueError, match="regroup must be True or False, but is 'yes'"):
        BothWays(options={"regroup": "yes"}).module()


def said(layout, task, shards, **arguments):
    """Each rank's messages about padding, and the shapes that it has run."""

    def script(trainer, rank):
        messages, handler = [], logging.Handler()
        handler.emit = lambda record: messages.append(record.getMessage())
        logger = rank_zero.log  # that of whichever Lightning package was imported last
        level = logger.level
        logger.setLevel(logging.INFO)  # collecting another file may have silenced its package
        logger.addHandler(handler)
        try:
            trainer.fit(module := task.module(), loader_of(map(task.collate, shards[rank])))
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)
        return [message for message in messages if "padding" in message], module.seen

    return [outcome.result for outcome in run(layout, script, use_distributed_sampler=False, **arguments)]


def mostly_padding(ranks, microbatches=6):
    rng = random.Random(0)
    return [[[row_of(n, rng) for n in (19, *[1] * 7)] for _ in range(microbatches)] for _ in range(ranks)]


def test_a_run_ends_with_the_tokens_saved_on_all_ranks():
    ((summary,), first), (others, second) = said(DDP, BothWays(), mostly_padding(2, 4), accumulate_grad_batches=4)
    assert tokens_in(first + second) == 272
    assert "272 tokens in place of 1,280, 4.71 times fewer; padding went from 79% to 0%" in summary
    assert not others


@pytest.mark.parametrize(
    ("collate", "accumulation", "advice"),
    [
        (right_padded, 2, "regroup=True, for the same updates from about 4.7 times fewer"),
        (right_padded, 1, "Packing the rows"),
        (lambda rows: right_padded(rows) | {"rows": len(rows)}, 2, "Packing the rows"),
    ],
    ids=["would_help", "would_save_nothing", "would_be_refused"],
)
def test_without_the_option_a_run_says_once_that_most_is_padding(collate, accumulation, advice):
    arguments = {"accumulate_grad_batches": accumulation, "max_epochs": 2, "reload_dataloaders_every_n_epochs": 1}
    [((hint,), _)] = said(ONE_DEVICE, BothWays(options={}, collate=collate), mostly_padding(1), **arguments)
    assert "79% of the training tokens are padding" in hint
    assert advice in hint


def test_the_hint_counts_on_the_rows_of_neighbouring_ranks():
    ((hint,), _), (others, _) = said(DDP, BothWays(options={}), mostly_padding(2, 4))
    assert "regroup=True" in hint
    assert not others


def test_the_hint_does_not_advise_what_would_change_the_targets():
    task = BothWays(ShiftsByItself, options={}, shift=False)
    [((hint,), _)] = said(ONE_DEVICE, task, mostly_padding(1, 4), accumulate_grad_batches=2)
    assert "Packing the rows" in hint


class Watched:
    """An objective that notes each look at a batch."""

    def __init__(self, padded_parts):
        self.looks, self._parts = 0, padded_parts

    def _padded_parts(self, batch):
        self.looks += 1
        return self._parts(batch)


def test_the_hint_looks_ever_more_rarely_and_gives_up_after_any_error():
    batch = right_padded([row_of(9, random.Random(0))] * 32)
    for padded_parts, looks in (BothWays().module()._padded_parts, 11), (lambda _: 1 / 0, 1):
        hint = PaddingHint(objective := Watched(padded_parts), pooled_ranks=1)
        assert {hint.after([batch]) for _ in range(1024)} == {None}
        assert objective.looks == looks


def test_little_padding_gets_no_hint():
    rng = random.Random(0)
    shards = [[[row_of(n, rng) for n in range(8, 16)] for _ in range(6)]]
    assert said(ONE_DEVICE, BothWays(options={}), shards, accumulate_grad_batches=2)[0][0] == []


@pytest.mark.parametrize("model", ["CausalLM", "DiffusionLM"])
def test_a_config_switches_it_on_and_the_command_reports_it(model, tmp_path):
    rng = random.Random(0)
    (tmp_path / "text.txt").write_text("\n".join(f"{i} " + "ab " * rng.choice([1, 2, 20]) for i in range(40)))
    (tmp_path / "run.yaml").write_text(
        f"model: {{class_path: lit_loss.models.{model}, init_args: {{width: 8, layers: 1, heads: 2, regroup: true}}}}\n"
        f"data: {{path: {tmp_path / 'text.txt'}, batch_size: 4, packing: false}}\n"
        "trainer: {accumulate_grad_batches: 4, max_steps: 2}\n"
    )
    output = command("fit", "--config", tmp_path / "run.yaml", *ON_CPU)
    assert float(re.search(r"([\d.]+) times fewer", printed(output, "Padding"))[1]) > 1.5


class IgnoresMask(NotingLM):
    def forward(self, input_ids):
        return self.net(input_ids)


class CountsColumns(NotingLM):
    """It hides padding, but a row's positions start in the first column, wherever the row does."""

    def forward(self, input_ids, attention_mask):
        visible = attention_mask[:, None, None].expand(-1, 1, input_ids.shape[1], -1)
        return self.net(input_ids, visible, torch.arange(input_ids.shape[1]))


def to_fixed_length(rows):
    """With this, a network that sees padding gives one result for any split, until it is trimmed."""
    batch = right_padded(rows)
    pad = partial(nn.functional.pad, pad=(0, 20 - batch["labels"].shape[1]))
    return {key: pad(values, value=-100 * (key == "labels")) for key, values in batch.items()}


def verified(task, **arguments):
    rng = random.Random(0)
    rows = [ragged_row(rng) for _ in range(20)]
    arguments |= {"batch_size": 3, "accumulate_grad_batches": 2, "accelerator": "cpu"}
    return lit_loss.verify(task.module, rows, collate_fn=task.collate, **arguments)


@pytest.mark.parametrize("task", [BothWays(collate=on_left), Diffusion(ON)], ids=["tokens", "diffusion"])
def test_verify_passes_a_regrouped_set_up(task):
    assert (report := verified(task)), report


@pytest.mark.parametrize(("kind", "collate"), [(IgnoresMask, to_fixed_length), (CountsColumns, on_left)])
def test_verify_names_a_network_that_does_not_obey_the_mask(kind, collate):
    report = verified(BothWays(kind, collate=collate))
    assert report.checks[0].verdict == "failed"
    assert list(report.checks[0].diagnoses) == ["sees padding"]
