import os
from pathlib import Path

import pytest

# `datasets` would report each load to its makers, even that of a local file. Other processes inherit this.
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"

pytest.register_assert_rewrite("tests.harness", "tests.scripts.common")

from tests.gpu.files import has_gpu_tests  # noqa: E402
from tests.harness.overhead import collect_rarely, freeze_survivors, scan_entry_points_once  # noqa: E402
from tests.harness.pool import ENVIRONMENT, close_pools  # noqa: E402
from tests.harness.turns import turn  # noqa: E402

collect_ignore = ["harness/startup"]  # its module has the name of one that Python may have loaded from elsewhere

collect_rarely()


def pytest_addoption(parser, pluginmanager):
    if not pluginmanager.has_plugin("timeout"):  # a GPU machine may lack it, and scripts/test-gpu keeps the time itself
        parser.addini("timeout", "has no effect without pytest-timeout")


def pytest_configure(config):
    if not config.pluginmanager.has_plugin("timeout"):
        config.addinivalue_line("markers", "timeout: has no effect without pytest-timeout")
    if _selects_only_gpu(config):
        config.option.doctestmodules = False  # looking for them imports the command, which needs jsonargparse
    if _selects_gpu(config):
        _switch_tf32_off()


def _switch_tf32_off():
    """The tolerances are float32's, and NVIDIA's containers switch TF32 on by these variables."""
    for environment in (os.environ, ENVIRONMENT):
        environment.update(TORCH_ALLOW_TF32_CUBLAS_OVERRIDE="0", NVIDIA_TF32_OVERRIDE="0")
    import torch

    torch.set_float32_matmul_precision("highest")  # in case a plugin has imported torch, which read them then


def _selects_gpu(config):
    return "gpu" in config.option.markexpr.replace("not gpu", "")


def _selects_only_gpu(config):
    return config.option.markexpr.split(" and ")[0] == "gpu" and " or " not in config.option.markexpr


def pytest_ignore_collect(collection_path, config):
    """``-m gpu`` imports only the files that have such tests, since the others may need any optional package."""
    is_unwanted = _selects_only_gpu(config) and collection_path.suffix == ".py" and not has_gpu_tests(collection_path)
    return is_unwanted or None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from tests.harness.devices import CARDS

        if not CARDS:
            pytest.skip("needs a CUDA device")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """One per core, but none where they would share GPUs, or repeat their imports for one file or a few tests."""
    paths = config.option.file_or_dir
    is_one_file = len(paths) == 1 and ".py" in paths[0]
    return 0 if is_one_file or _selects_gpu(config) or config.option.keyword else None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    freeze_survivors()
    if not hasattr(item.config, "workerinput"):
        return (yield)
    is_alone = item.get_closest_marker("alone") is not None
    with turn(Path(item.config.option.basetemp).parent, alone=is_alone):
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def _ranks(tmp_path_factory):
    import torch  # here, since the process that only directs the workers has no use for it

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


@pytest.fixture
def device():
    """For a test marked ``gpu``: CUDA, or the CPU in a rehearsal."""
    import torch

    from tests.harness.devices import DEVICE

    return torch.device(DEVICE)
