"""What Opacus's optimizer lacks of a PyTorch optimizer: hooks, copies, distributed checkpoints."""

import copy
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from opacus.optimizers import DPOptimizer
from torch.utils.hooks import RemovableHandle

# The helpers of torch.distributed.checkpoint keep only `state` and `param_groups`. They load a
# string whole, whatever its length, if the live group has its key too.
_NOTE = "privacy"
_HOOKS = weakref.WeakKeyDictionary[torch.optim.Optimizer, list[RemovableHandle]]()


def _passed_on(name: str) -> Callable[..., RemovableHandle]:
    def register(self: Any, hook: Callable[..., Any], **options: Any) -> RemovableHandle:
        """The wrapped optimizer runs it, so a step hook sees each noisy gradient once."""
        relay = lambda _, *args: hook(self, *args)
        return getattr(self.original_optimizer, name)(relay, **options)

    return register


class WrappingOptimizer(DPOptimizer):
    register_step_pre_hook = _passed_on("register_step_pre_hook")
    register_step_post_hook = _passed_on("register_step_post_hook")
    register_state_dict_pre_hook = _passed_on("register_state_dict_pre_hook")
    register_state_dict_post_hook = _passed_on("register_state_dict_post_hook")
    register_load_state_dict_pre_hook = _passed_on("register_load_state_dict_pre_hook")
    register_load_state_dict_post_hook = _passed_on("register_load_state_dict_post_hook")

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """Accelerate's name for the one that is wrapped."""
        return self.original_optimizer

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.original_optimizer.add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        """As in PyTorch, a copy has no hooks. A scheduler's `step` would step the original."""
        state = {name: value for name, value in vars(self).items() if name != "step"}
        return state | {"step_hook": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def __deepcopy__(self, memo: dict[int, Any]) -> "WrappingOptimizer":
        """The copy shares the generator. With one of its own it would repeat the noise."""
        memo[id(self)] = twin = object.__new__(type(self))
        if self.generator is not None:
            memo[id(self.generator)] = self.generator
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def is_priming(self) -> bool:
        """Those helpers create the state by a step on zeros at a rate of zero. It uses no data."""
        if any(group.get("lr") != 0 for group in self.param_groups):
            return False
        return all(each.grad is not None and not each.grad.any() for each in self.params)

    def note(self) -> str:
        """What each saved state holds beside that of the wrapped optimizer."""
        raise NotImplementedError

    def take_note(self, note: str) -> None:
        raise NotImplementedError

    def follow_wrapped(self) -> None:
        """A script may load into the wrapped optimizer, before or after now, and save from it."""
        self._take_live_note()
        # An optimizer of Accelerate's passes these calls on.
        inner: Any = getattr(self.original_optimizer, "optimizer", self.original_optimizer)
        for handle in _HOOKS.pop(inner, ()):  # Those of an earlier make_private.
            handle.remove()
        reference = weakref.ref(self)

        def saved(_: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
            return state_dict if (own := reference()) is None else own._noted(state_dict)

        def loaded(_: Any) -> None:
            if (own := reference()) is not None:
                own._take_live_note()

        with suppress(AttributeError):  # A wrapper such as timm's Lookahead has no such hooks.
            _HOOKS[inner] = [
                inner.register_state_dict_post_hook(saved),
                inner.register_load_state_dict_post_hook(loaded),
            ]

    def _noted(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        first, *others = state_dict["param_groups"]
        return {**state_dict, "param_groups": [{**first, _NOTE: self.note()}, *others]}

    def _take_live_note(self) -> None:
        note, self.param_groups[0][_NOTE] = self.param_groups[0].get(_NOTE), ""
        if note:
            self.take_note(note)

    def state_dict(self) -> dict[str, Any]:
        return self._noted(super().state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._take_live_note()  # A copy has no hooks.
