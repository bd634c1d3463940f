"""``window.random``: numbers that belong to a row, whatever the split."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from lit_loss import KeyedRandom, Window
from lit_loss.window.ranks import Ranks
from tests.harness.diffusion import left_padded, packed, right_padded
from tests.harness.tasks import row_of

ALONE = Ranks(SimpleNamespace(world_size=1, global_rank=0, root_device=torch.device("cpu")))


def randoms(batches, *, index=0, fillers=0, is_training=True, seed=0):
    is_filler = [False] * len(batches) + [True] * fillers
    window = Window(index, is_filler, ALONE, is_training=is_training)
    return window.random(batches + batches[:1] * fillers, seed=seed)[: len(batches)]


def numbers_by_token(batches, **window):
    """Each target's token and weight with its numbers, in no order."""
    found = Counter()
    for batch, drawn in zip(batches, randoms(batches, **window), strict=True):
        columns = [batch["input_ids"], batch["loss_weights"], drawn.row_uniform("a"), drawn.stratified("a")]
        columns += drawn.token_uniform("a", 2).unbind(-1)
        scored = (batch["labels"] != -100) & (batch["attention_mask"] == 1)
        found.update(map(tuple, torch.stack(columns, -1)[scored].tolist()))
    return found


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("has_ids", [True, False])
def test_a_documents_numbers_depend_on_neither_order_split_padding_packing_nor_fillers(is_training, has_ids):
    rng = random.Random(0)
    for _ in range(5):
        rows = [row_of(rng.randint(1, 6), rng, prompt=rng.randint(0, 2)) for _ in range(5)]
        rows = [row | {"sample_id": torch.tensor(i // 2)} if has_ids else row for i, row in enumerate(rows)]
        # Copies, some of which differ only in their weights.
        rows = [row | {"loss_weights": torch.full(row["labels"].shape, rng.choice([1.0, 2.0]))} for row in rows * 3]
        expected = numbers_by_token([right_padded(rows)], is_training=is_training)
        nothing = {key: values[:1] if values.ndim else values for key, values in rows[0].items()}
        rows.append(nothing | {"labels": torch.tensor([-100])})
        for collate in (right_padded, left_padded, packed):
            rng.shuffle(rows)
            cut = rng.randint(1, len(rows) - 1)
            assert (
                numbers_by_token([*map(collate, (rows[:cut], rows[cut:]))], fillers=1, is_training=is_training)
                == expected
            )


@pytest.mark.parametrize("rows", [torch.tensor([4, 4, 9]), {"input_ids": torch.tensor([[4], [4], [9]])}])
def test_training_draws_anew_for_each_update_and_copy_and_evaluation_never_does(rows):
    def numbers(name="a", **window):
        return randoms([rows], **window)[0].row_uniform(name).flatten()

    assert len(torch.cat([numbers(), numbers(index=1), numbers(seed=1), numbers("b")]).unique()) == 12
    fixed = numbers(is_training=False)
    assert fixed[0] == fixed[1] != fixed[2]
    assert torch.equal(numbers(is_training=False, index=7), fixed)
    assert torch.equal(KeyedRandom(rows).row_uniform("a").flatten(), fixed)


def test_each_stratum_of_the_window_gets_one_row_and_each_name_has_its_own_order():
    drawn = randoms([torch.zeros(300), torch.arange(700)], fillers=1)
    first, second = (torch.cat([part.stratified(name) for part in drawn]) for name in "ab")
    assert (1000 * first).long().sort().values.tolist() == list(range(1000))
    assert torch.corrcoef(torch.stack([first, second, torch.arange(1000)])).triu(1).abs().max() < 0.1


def test_the_numbers_are_uniform_and_uncorrelated():
    (drawn,) = randoms([{"input_ids": torch.zeros(5000, 2, dtype=torch.long)}])
    numbers = torch.cat([drawn.token_uniform("a", 2).flatten(1), drawn.row_uniform("a", 2)[:, 0]], 1)
    assert (numbers.sort(0).values - torch.linspace(0, 1, 5000)[:, None]).abs().max() < 0.03
    assert torch.corrcoef(numbers.T).triu(1).abs().max() < 0.05


def test_a_tensors_rows_keep_their_numbers_when_padded_with_zeros():
    rows = torch.randn(3, 4, 2)
    padded = torch.nn.functional.pad(rows, (0, 0, 0, 3))
    assert torch.equal(KeyedRandom(rows).row_uniform("a", 5), KeyedRandom(padded.flip(0)).row_uniform("a", 5).flip(0))


def test_rows_that_differ_only_in_their_class_keep_their_numbers_in_any_order():
    ids, classes = torch.ones(2, 3, dtype=torch.long), torch.tensor([0, 1])
    first, second = (randoms([{"input_ids": ids, "labels": c}])[0].row_uniform("a") for c in (classes, 1 - classes))
    assert torch.equal(first, second.flip(0))


def test_what_names_no_rows_is_refused():
    with pytest.raises(TypeError, match="their indices in the dataset"):
        randoms([{"image": torch.zeros(2, 3)}])
    with pytest.raises(ValueError, match="use row_uniform"):
        KeyedRandom(torch.arange(3)).token_uniform("a")
    with pytest.raises(TypeError, match="by a name"):
        KeyedRandom(torch.arange(3)).row_uniform(3)
    with pytest.raises(ValueError, match="2 microbatches, not 1"):
        Window(0, [False, True], ALONE).random([torch.arange(3)])
