import pytest

from tests.harness.evaluation import keep_harness_local, save_llama


@pytest.fixture(scope="session")
def llamas(tmp_path_factory):
    """By whether the tokenizer adds a start token."""
    return {adds: save_llama(tmp_path_factory.mktemp("llama"), adds_start=adds) for adds in (False, True)}


@pytest.fixture
def local_harness(monkeypatch):
    keep_harness_local(monkeypatch)
