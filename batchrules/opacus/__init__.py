"""Opacus's engine and accountants around `clipped_grad`.

from batchrules.opacus import PrivacyEngine

model, optimizer, loader = PrivacyEngine().make_private(..., max_grad_norm=1.0)
clipped = optimizer.clipped_grad(model, loss)
for batch in loader:
    optimizer.zero_grad()
    optimizer.accumulate(clipped(*batch))
    optimizer.step()
"""

try:
    import opacus  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        f"batchrules.opacus needs {error.name}. Install the extra: pip install 'batchrules[opacus]'"
    ) from error

from batchrules.opacus._engine import PrivacyEngine
from batchrules.opacus._optimizer import PrivateOptimizer
from batchrules.opacus._randomness import entropy_generator

__all__ = ["PrivacyEngine", "PrivateOptimizer", "entropy_generator"]
