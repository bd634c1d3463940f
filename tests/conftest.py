import os

import pytest
import torch

pytest.register_assert_rewrite("tests.harness")

from tests.harness.overhead import freeze_survivors, scan_entry_points_once  # noqa: E402
from tests.harness.pool import ENVIRONMENT, close_pools  # noqa: E402


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    freeze_survivors()
    return (yield)


@pytest.fixture(scope="session", autouse=True)
def _ranks(tmp_path_factory):
    torch.set_num_threads(1)
    scan_entry_points_once()
    os.environ["LIT_LOSS_CACHE"] = ENVIRONMENT["LIT_LOSS_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    yield
    close_pools()


@pytest.fixture(autouse=True)
def _scratch_folder_and_own_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    environment = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(environment)
