import pytest
import stand_in
import torch

import batchrules  # noqa: F401  It must see PyTorch's own functions, which the stand-in wraps.


def pytest_addoption(parser):
    parser.addoption("--stand-in", action="store_true", help="run on the stand-in device")


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu_only: needs what the stand-in device lacks")
    config.addinivalue_line("markers", "stand_in_only: needs the stand-in device")
    if config.getoption("--stand-in"):
        stand_in.install(config.cache.mkdir("stand_in"))


def pytest_collection_modifyitems(config, items):
    off_cpu = config.getoption("--stand-in")

    def applies(item):
        if not off_cpu:
            return not item.get_closest_marker("stand_in_only")
        # It has no sparse tensors and none of our kernels, so "fused" would repeat "portable".
        lacks = any(word in item.name for word in ("sparse", "[fused", "-fused", "kernel"))
        return not lacks and not item.get_closest_marker("cpu_only")

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def set_threads():
    """Sets the thread count until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
