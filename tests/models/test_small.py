"""The shipped models see a document alone, however it is padded, packed or doubled."""

import random

import lightning as L
import pytest
import torch

from lit_loss.data import TextDataModule
from lit_loss.models import CausalLM, DiffusionLM, PretrainedDiffusionLM
from tests.harness.diffusion import left_padded, packed, right_padded
from tests.harness.pretrained import WORDS, save_encoder
from tests.harness.runs import QUIET
from tests.harness.tasks import row_of

ARCHITECTURES = ["bert", "distilbert", "modernbert", "roberta", "xlm-roberta"]
_rng = random.Random(0)
ROWS = [{key: values + 5 for key, values in row_of(length, _rng, prompt=0).items()} for length in (9, 2, 6)]


def denoiser(name, folder, **options):
    torch.manual_seed(0)
    module = (
        DiffusionLM(width=8, **options)
        if name == "ours"
        else PretrainedDiffusionLM(save_encoder(folder, name), **options)
    )
    return module.double()


@pytest.mark.parametrize("name", ["ours", *ARCHITECTURES])
@pytest.mark.parametrize("block_size", [None, 4])
def test_a_denoiser_scores_a_document_as_it_would_alone(name, block_size, tmp_path):
    module = denoiser(name, tmp_path, block_size=block_size)
    alone = torch.cat([module.log_likelihood(row["input_ids"][None], draws=2).value for row in ROWS])
    for collate in (right_padded, left_padded):
        torch.testing.assert_close(module.log_likelihood(**collate(ROWS), draws=2).value, alone)
    torch.testing.assert_close(module.log_likelihood(**packed(ROWS), draws=2).value.sum(), alone.sum())


@pytest.mark.parametrize("name", ["ours", *ARCHITECTURES])
def test_one_block_over_the_doubled_row_is_the_plain_pass(name, tmp_path):
    plain, blocks = (
        denoiser(name, tmp_path, block_size=size).log_likelihood(**right_padded(ROWS), draws=2) for size in (None, 9)
    )
    torch.testing.assert_close(blocks, plain)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_pretrained_encoder_gives_its_own_logits_and_has_no_dropout(name, tmp_path):
    from transformers import AutoModelForMaskedLM

    module, ids = PretrainedDiffusionLM(save_encoder(tmp_path, name)), ROWS[0]["input_ids"][None]
    assert (module.mask_token_id, module.vocab_size) == (WORDS.index("[MASK]"), len(WORDS))
    assert all(layer.training for layer in module.modules())
    torch.testing.assert_close(module(ids), AutoModelForMaskedLM.from_pretrained(tmp_path)(ids).logits)


def test_an_unknown_architecture_and_another_tokenizer_are_refused(tmp_path):
    with pytest.raises(ValueError, match="has type albert"):
        PretrainedDiffusionLM(save_encoder(tmp_path / "albert", "albert"))
    with pytest.raises(ValueError, match="Set the data's tokenizer_name"):
        L.Trainer(logger=False, **QUIET).validate(PretrainedDiffusionLM(save_encoder(tmp_path)), TextDataModule())


def test_a_pretrained_tokenizer_never_turns_text_into_a_special_id(tmp_path):
    tokenizer = TextDataModule(tokenizer_name=save_encoder(tmp_path)).tokenizer
    assert (tokenizer.start_id, tokenizer.end_id) == (2, 3)
    assert not {2, 3, 4} & set(tokenizer.encode("the [MASK] [SEP]"))
    assert tokenizer.decode([2, *tokenizer.encode("The cat"), 3]) == "the cat"


def test_the_causal_model_never_sees_padding_wherever_it_lies():
    module, ids = CausalLM(width=8).double(), torch.randint(257, (3, 6), generator=torch.Generator().manual_seed(0))
    kept = torch.tensor([[1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1], [1, 0, 1, 0, 1, 1]]).bool()
    torch.testing.assert_close(module(ids, kept)[kept], module(ids, kept, torch.arange(6))[kept])
    torch.testing.assert_close(module(ids, kept)[0, :4], module(ids[:1, :4])[0])
