"""Makes plain again the transformed tensors that a model keeps: in a cache, a log or a hook."""

import gc

from torch import Tensor

from batchrules._compat import _torch
from batchrules._loader import library


class Escapes:
    """Of one gradient transform. Counting is free, so they are sought only if there are any."""

    def __init__(self) -> None:
        self._library = library.load()
        self._life: int | None = None

    def start(self) -> None:
        """Inside the transform."""
        self._life = self._library.batchrules_life()

    def settle(self) -> list[Tensor]:
        """After it. Returns those that differed by sample. They get the last one's values."""
        life, self._life = self._life, None
        kept: list[Tensor] = []
        if life is None:
            return kept
        handle = self._library
        try:
            for generation in range(len(gc.get_count())):  # They are young, so most end early.
                if not handle.batchrules_survivors(life):
                    break
                for each in [x for x in gc.get_objects(generation) if issubclass(type(x), Tensor)]:
                    with _torch.without_function_modes():
                        if handle.batchrules_is_survivor(life, _torch.address_of(each)):
                            if _torch.level_of(_torch.unwrapped(each)[0]) != -1:
                                kept.append(each)
                            library.swap_contents(each, _plain(each))
        finally:
            handle.batchrules_forget_life(life)
        return kept


def _plain(tensor: Tensor) -> Tensor:
    value = _torch.unwrapped(tensor)[0]
    if _torch.level_of(value) == -1:
        return value.detach()
    values, dim = _torch.unwrapped(value)
    return values.detach().select(dim or 0, -1).clone()
