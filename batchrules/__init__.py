"""Batching rules for torch.func.vmap. Importing the package switches them on."""

from batchrules import _switch
from batchrules._per_sample.by_value import split_by_value
from batchrules._per_sample.clipped import clipped_grad
from batchrules._per_sample.diagnose import diagnose
from batchrules._per_sample.gradients import per_sample_grad
from batchrules._per_sample.lazy import lazy_grad
from batchrules._switch import disable, disabled, enable, is_enabled, portable, rules, strict

__version__ = "0.1.0"
__all__ = [
    "clipped_grad",
    "diagnose",
    "disable",
    "disabled",
    "enable",
    "is_enabled",
    "lazy_grad",
    "per_sample_grad",
    "portable",
    "rules",
    "split_by_value",
    "strict",
]

_switch.start()
