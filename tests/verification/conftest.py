import pytest

from tests.harness.pool import on_ranks


@pytest.fixture
def pooled(monkeypatch):
    """Verify on the harness's ranks, which are real too, and spare each test the start of new ones."""

    def launch(function, size, on_cpu, timeout):
        return on_ranks(size, lambda _: function(), accelerator="cpu" if on_cpu else "cuda")

    monkeypatch.setattr("lit_loss.verification.on_new_ranks", launch)
    monkeypatch.setattr("lit_loss.verification.processes.on_new_ranks", launch)
