"""Finds an operator by its name, as the command line and each of its workers must."""

import functools
import importlib
import sys
from pathlib import Path

from ._cases import by_name
from ._operator import Operator, as_operator


@functools.cache
def table(source: str) -> dict[str, Operator]:
    """Reads `module:variable` or `path/file.py:variable`. The default variable is `operators`."""
    place, _, variable = source.partition(":")
    if place.endswith(".py"):
        file = Path(place).resolve(strict=True)
        sys.path.insert(0, str(file.parent))
        place = file.stem
    return by_name(getattr(importlib.import_module(place), variable or "operators"))


def find(name: str, source: str | None) -> Operator:
    return table(source)[name] if source and name in table(source) else as_operator(name)
