"""Writes the page of operators from the registry, or with --check, fails if it is out of date."""

import argparse
import sys
from collections import defaultdict
from pathlib import Path

from batchrules._loader import library

PAGE = Path(__file__).resolve().parent.parent / "docs" / "contributing" / "operators.md"
HEAD = """\
# Operators

batchrules handles the {count} operators below, all in the `aten` namespace. Any other keeps
PyTorch's own rule. `make operators` writes this page from the registry, on torch 2.16, and
`python -m batchrules rules` lists the names for the torch that you have.

| Kind | Where it runs |
|---|---|
| Rule | At a vmap level, when an argument is batched |
| Rewrite | In front of every transform, and so above autograd |
| Random | At a vmap level, batched or not, following vmap's `randomness` |

## By source file

| File | Kind | Operators |
|---|---|---|
"""


def page() -> str:
    registrations = library.registrations()
    groups = defaultdict(set)
    for name, kind, source in registrations:
        groups[source, kind].add(f"`{name.removeprefix('aten::')}`")
    rows = [
        f"| [{source}](../../batchrules/{source}) | {kind.title()} | {', '.join(sorted(names))} |\n"
        for (source, kind), names in sorted(groups.items())
    ]
    return HEAD.format(count=len({entry.name for entry in registrations})) + "".join(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    if not parser.parse_args().check:
        PAGE.write_text(page())
    elif not PAGE.exists() or PAGE.read_text() != page():
        sys.exit("docs/contributing/operators.md is out of date. Run: make operators")


if __name__ == "__main__":
    main()
