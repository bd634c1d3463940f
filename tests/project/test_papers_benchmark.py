"""The comparison with the papers' code runs. Their clones are not part of the suite, so LLaDA's is a stand-in."""

import sys
from pathlib import Path

import pytest

from benchmarks import diffusion_papers
from lit_loss.data.files import python_manual
from tests.harness.command import rows_of_table

# The bound with every token of the answer masked, under the name and arguments of LLaDA's function.
ALL_MASKED = """
import torch
from transformers import AutoModel

def get_log_likelihood(model, prompt, answer, mc_num, batch_size, mask_id):
    logits = model(torch.cat([prompt, torch.full_like(answer, mask_id)])[None]).logits[0, len(prompt):]
    return -torch.nn.functional.cross_entropy(logits, answer, reduction="sum").item()
"""


def test_a_clone_scores_the_same_network_and_leaves_no_stand_in_behind(monkeypatch, capsys):
    Path("text.txt").write_text("\n".join(python_manual()[:50]), encoding="utf-8")
    Path("get_log_likelihood.py").write_text(ALL_MASKED)
    monkeypatch.setattr("sys.argv", ["benchmark", "text.txt", "--llada=.", "--updates=4", "--repeats=2"])
    monkeypatch.setattr(diffusion_papers, "ROWS", 4)
    transformers = sys.modules.get("transformers")
    diffusion_papers.main()
    *_, ours, theirs = rows_of_table(capsys.readouterr().out)
    assert (ours["Code"], theirs["Code"]) == ("lit_loss", "LLaDA")
    assert float(theirs["Nats a token"]) == pytest.approx(float(ours["Nats a token"]), rel=0.1)
    assert sys.modules.get("transformers") is transformers
