"""Batching rules for torch.func.vmap. Importing the package switches them on."""

from batchrules import _switch
from batchrules._per_sample.diagnose import diagnose
from batchrules._per_sample.gradients import per_sample_grad
from batchrules._switch import disable, disabled, enable, is_enabled, portable, rules, strict

__version__ = "0.1.0"
__all__ = [
    "diagnose",
    "disable",
    "disabled",
    "enable",
    "is_enabled",
    "per_sample_grad",
    "portable",
    "rules",
    "strict",
]

_switch.start()
