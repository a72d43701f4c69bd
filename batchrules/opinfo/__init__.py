"""Tests batching rules against a Python loop. `python -m batchrules.opinfo` tests ours."""

from ._cases import cases, check
from ._operator import Operator
from ._run import replay

__all__ = ["Operator", "cases", "check", "replay"]
