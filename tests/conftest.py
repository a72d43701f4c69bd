import pytest
import stand_in
import torch

import batchrules  # noqa: F401  It must see PyTorch's own functions, which the stand-in wraps.


def pytest_addoption(parser):
    parser.addoption("--stand-in", action="store_true", help="run on the stand-in device")


MARKERS = {
    "any_device": "the suite runs it on the CPU, and again on the stand-in device",
    "cpu_only": "needs what the stand-in device lacks, such as sparse tensors or our CPU kernels",
    "stand_in_only": "needs the stand-in device",
}


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if config.getoption("--stand-in"):
        stand_in.install(config.cache.mkdir("stand_in"))


def pytest_collection_modifyitems(config, items):
    elsewhere = "cpu_only" if config.getoption("--stand-in") else "stand_in_only"
    config.hook.pytest_deselected(items=[it for it in items if it.get_closest_marker(elsewhere)])
    items[:] = [it for it in items if not it.get_closest_marker(elsewhere)]


@pytest.fixture(autouse=True)
def _seed(pytestconfig):
    """Seeding every device takes milliseconds, which add up over thousands of tests."""
    off_cpu = pytestconfig.getoption("--stand-in")
    (torch if off_cpu else torch.default_generator).manual_seed(0)


@pytest.fixture
def set_threads():
    """Sets the thread count until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
