"""``generate`` with a key-value cache gives the tokens that it gives without, and stops where transformers does."""

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from lit_loss.models import PretrainedCausalLM
from tests.harness.layouts import FSDP, ZERO_3, on
from tests.harness.pretrained import save_decoder
from tests.harness.runs import run

# Padded with 1: not at all, on the left, on the right.
PROMPTS = torch.tensor([[5, 6, 7, 8, 9], [1, 1, 1, 10, 11], [12, 13, 14, 1, 1]])
ASKED = {"attention_mask": PROMPTS != 1, "max_new_tokens": 6, "seed": 3}


def widths_read(module):
    """A list that gets the number of new columns in each forward pass."""
    widths = []
    module.net.get_input_embeddings().register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    return widths


@pytest.mark.parametrize("architecture", ["gpt2", "mistral", "gemma2", "mixtral", "bloom", "mamba"])
def test_each_token_is_read_once_and_the_text_is_that_without_a_cache_in_any_batch(architecture, tmp_path):
    module = PretrainedCausalLM(save_decoder(tmp_path, architecture), gradient_checkpointing=True)
    together = module.generate(PROMPTS, **ASKED, end_token_id=[])
    assert torch.equal(together, module.generate(PROMPTS, **ASKED, end_token_id=[], cache=False))
    widths = widths_read(module)
    alone = module.generate(PROMPTS[1:2, 3:], max_new_tokens=6, seed=3, sample_id=torch.tensor([1]), end_token_id=[])
    assert torch.equal(alone[0], together[1, 3:])
    assert widths == [2, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("cache", [True, False])
def test_it_stops_on_any_end_token_of_the_generation_config(cache, tmp_path):
    folder = save_decoder(tmp_path)
    free = PretrainedCausalLM(folder).generate(PROMPTS, **ASKED, temperature=0, end_token_id=[])[:, 5:]
    GenerationConfig(eos_token_id=[int(free[0, 1]), int(free[1, 3]), int(free[2, 0])]).save_pretrained(folder)
    found = PretrainedCausalLM(folder).generate(PROMPTS, **ASKED, temperature=0, cache=cache)[:, 5:].tolist()
    net = AutoModelForCausalLM.from_pretrained(folder)
    expected = [net.generate(ids[ids != 1][None], max_new_tokens=6)[0, (ids != 1).sum() :].tolist() for ids in PROMPTS]
    longest = max(map(len, expected))
    assert longest < 6
    assert found == [row + row[-1:] * (longest - len(row)) for row in expected]


class Banning(PretrainedCausalLM):
    def token_logits(self, batch):
        return super().token_logits(batch) - 1e4 * (torch.arange(64) != 7)


def test_a_subclass_or_a_hook_that_changes_the_logits_is_not_bypassed(tmp_path):
    hooked = PretrainedCausalLM(save_decoder(tmp_path))
    hooked.register_forward_hook(lambda _, __, logits: logits - 1e4 * (torch.arange(64) != 7))
    for module in (hooked, Banning(tmp_path)):
        assert module.generate(PROMPTS, **ASKED)[:, 5:].unique().tolist() == [7]


@pytest.mark.parametrize("fault", ["wrong_cache", "changing_positions"])
def test_a_cache_that_would_give_other_logits_is_left_out(fault, tmp_path):
    module = PretrainedCausalLM(save_decoder(tmp_path))
    if fault == "wrong_cache":
        module.net.model.layers[0].register_forward_hook(lambda _, __, states: states * states.shape[1])
    else:
        module.net.config.rope_parameters |= {"rope_type": "longrope", "original_max_position_embeddings": 6}
    widths = widths_read(module)
    module.generate(PROMPTS[:1], max_new_tokens=3, end_token_id=[])
    assert widths[-3:] == [5, 6, 7]


class Generating(PretrainedCausalLM):
    """Rank 0 is done long before rank 1."""

    def texts(self, rank):
        asked = ASKED if rank else {"max_new_tokens": 1}
        return self.generate(PROMPTS if rank else PROMPTS[:1], **asked).tolist()

    def validation_step(self, batch):
        self.found = self.texts(self.global_rank)


@on(ZERO_3, FSDP)
def test_ranks_that_share_the_weights_may_need_different_numbers_of_passes(layout, tmp_path):
    folder = save_decoder(tmp_path)

    def script(trainer, _):
        module = Generating(folder)
        trainer.validate(module, torch.utils.data.DataLoader([{"input_ids": PROMPTS[0]}] * 2), verbose=False)
        return module.found

    assert [outcome.result for outcome in run(layout, script)] == [Generating(folder).texts(rank) for rank in (0, 1)]


def test_generating_leaves_the_compilers_graphs_to_training(tmp_path):
    module, graphs, prompt = PretrainedCausalLM(save_decoder(tmp_path)), [], torch.arange(5, 9)[None]
    expected = module.generate(prompt, max_new_tokens=3)
    for layer in module.net.model.layers:
        layer.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    assert torch.equal(module.generate(prompt, max_new_tokens=3), expected)
    assert not graphs
