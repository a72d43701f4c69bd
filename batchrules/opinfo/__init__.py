"""Tests batching rules against a Python loop. `python -m batchrules.opinfo` tests ours."""

from ._check import check

__all__ = ["check"]
