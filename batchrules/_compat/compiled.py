"""Compiled code runs eagerly under a transform and during a call, on that thread alone.

It cannot take transformed tensors, and its kernels would hide their writes from the watch.
"""

from typing import Any

from batchrules._compat import _torch, scope


class Stance:
    """Stands for the field that `torch.compiler.set_stance` sets for the whole process."""

    def __init__(self, default: str) -> None:
        self._default = default

    def __get__(self, settings: Any, _: object = None) -> str:
        if settings is None:
            return self._default
        return "force_eager" if scope.transformed_or_in_call() else vars(settings)["stance"]

    def __set__(self, settings: Any, stance: str) -> None:
        vars(settings)["stance"] = stance


_torch.never_compile(Stance.__get__, scope.transformed_or_in_call)
