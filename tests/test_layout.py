"""The folders depend on each other in one direction."""

import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "batchrules"
MAY_INCLUDE = {
    "core": set(),
    "kernels": set(),
    "layers": {"core", "kernels"},
    "forward": {"core", "kernels", "layers"},
    "backward": {"core", "kernels", "layers", "forward"},
    "rewrites": {"core", "kernels", "layers", "forward"},
}


def found(pattern, files):
    assert files
    return {match for file in files for match in re.findall(pattern, file.read_text(), re.M)}


@pytest.mark.parametrize("folder", MAY_INCLUDE)
def test_includes_point_one_way(folder):
    files = [file for suffix in ("h", "cpp") for file in (PACKAGE / folder).rglob(f"*.{suffix}")]
    assert found(r'^#include "batchrules/(\w+)/', files) <= {folder, *MAY_INCLUDE[folder]}
