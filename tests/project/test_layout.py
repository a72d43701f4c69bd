"""The folders depend on each other in one direction."""

import ast
import graphlib
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "batchrules"
MAY_INCLUDE = {
    "core": set(),
    "kernels": set(),
    "layers": {"core", "kernels"},
    "forward": {"core", "kernels", "layers"},
    "backward": {"core", "kernels", "layers", "forward"},
    "rewrites": {"core", "kernels", "layers", "forward"},
    "runner": {"core"},
}
# A module imports only from its own entry and from later ones. The longest match counts.
ORDER = [
    "opinfo",
    "transformers",
    "opacus",
    "_diagnose",
    "_api",
    "_compile",
    "_plan",
    "_fallback",
    "_step",
    "_sharding",
    "_isolation",
    "_reductions",
    "_compat",
    "_loader",
    "_compat._torch",
]


def found(pattern, files):
    assert files
    return {match for file in files for match in re.findall(pattern, file.read_text(), re.M)}


@pytest.mark.parametrize("folder", MAY_INCLUDE)
def test_includes_point_one_way(folder):
    files = [file for suffix in ("h", "cpp") for file in (PACKAGE / folder).rglob(f"*.{suffix}")]
    assert found(r'^#include "batchrules/(\w+)/', files) <= {folder, *MAY_INCLUDE[folder]}


def imports():
    """What each module imports from the package, by dotted names inside it."""
    name_of = lambda file: ".".join(file.relative_to(PACKAGE).with_suffix("").parts)
    files = {name_of(file).removesuffix(".__init__"): file for file in PACKAGE.rglob("*.py")}
    graph = {name: set() for name in files if name not in ("__init__", "__main__")}
    for name, used in graph.items():
        package = ".".join(files[name].parent.relative_to(PACKAGE.parent).parts)
        for node in ast.walk(ast.parse(files[name].read_text())):
            if isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), package)
                for alias in node.names if base.startswith("batchrules") else ():
                    whole = f"{base}.{alias.name}".removeprefix("batchrules.")
                    used.add(whole if whole in graph else whole.rpartition(".")[0])
        used &= graph.keys() - {name}
    return graph


def rank(module):
    entries = [entry for entry in ORDER if f"{module}.".startswith(f"{entry}.")]
    return ORDER.index(max(entries, key=len))


def test_imports_point_one_way():
    pairs = [(module, other) for module, used in imports().items() for other in used]
    assert pairs and [pair for pair in pairs if rank(pair[0]) > rank(pair[1])] == []


def test_no_imports_run_in_a_circle():
    graph = {name: used for name, used in imports().items() if not name.startswith("opinfo")}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)


def test_the_page_on_testing_names_every_folder_and_every_marker_of_ours():
    page = (PACKAGE.parent / "docs/contributing/testing.md").read_text()
    tests = PACKAGE.parent / "tests"
    folders = {f"{file.parent.name}/" for file in tests.glob("*/*.py")}
    markers = found(r'^    "(\w+)": "', [tests / "conftest.py"])
    assert markers and [name for name in folders | markers if f"`{name}`" not in page] == []
