"""Batching rules for torch.func.vmap. Importing the package switches them on."""

from batchrules._api.by_value import split_by_value
from batchrules._api.clipped import ClippedGradients, clipped_grad
from batchrules._api.factored import lazy_grad, lazy_jacobian
from batchrules._api.gradients import per_sample_grad
from batchrules._api.lazy import LazyGradients
from batchrules._compat import table as _table  # noqa: F401  It installs the patches.
from batchrules._diagnose.diagnose import diagnose
from batchrules._diagnose.report import Obstacle, Report
from batchrules._loader import switch as _switch
from batchrules._loader.switch import disable, disabled, enable, is_enabled, portable, rules, strict

__version__ = "0.3.0"
__all__ = [
    "ClippedGradients",
    "LazyGradients",
    "Obstacle",
    "Report",
    "clipped_grad",
    "diagnose",
    "disable",
    "disabled",
    "enable",
    "is_enabled",
    "lazy_grad",
    "lazy_jacobian",
    "per_sample_grad",
    "portable",
    "rules",
    "split_by_value",
    "strict",
]

_switch.start()
