"""Runs the graph that Dynamo has captured: once on real data, and while a step is traced."""

from collections import deque
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from batchrules._compat import _compiler, _torch
from batchrules._compile.refusal import Refusal, place_in
from batchrules._plan import causes
from batchrules._step.workarounds.scratch import OwnScratch, tensors_in


class Unwinding(fx.Interpreter):
    """A `with` block of the loss is two nodes here. After an error, the second must still run."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False

    def run(self, *inputs: Any, **options: Any) -> Any:
        self._node: fx.Node | None = None
        try:
            return super().run(*inputs, **options)
        except BaseException:
            self._leave_blocks()
            raise

    def run_node(self, n: fx.Node) -> Any:
        self._node = n
        return super().run_node(n)

    def _leave_blocks(self) -> None:
        """Runs the later nodes that neither take nor give a tensor."""
        is_plain = lambda node: node in self.env and not tensors_in(self.env[node])
        for node in (each for each in self.graph.nodes if self._node and each > self._node):
            if _compiler.is_a_setting(node) and all(map(is_plain, node.all_input_nodes)):
                with suppress(Exception):
                    self.env[node] = super().run_node(node)


class Scratch(OwnScratch):
    """The user's frames are gone, but each node has noted them."""

    node: fx.Node | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _torch.inside_a_level():  # A rule's own operator, which the tracer calls from Python.
            return func(*args, **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)

    def caller(self) -> Any:
        return self.node and self.node.stack_trace


class Forward(Unwinding):
    """Inside the transforms."""

    def __init__(self, module: fx.GraphModule, scratch: Scratch) -> None:
        super().__init__(module)
        self._scratch = scratch

    def run_node(self, n: fx.Node) -> Any:
        self._scratch.node = n
        try:
            return super().run_node(n)
        except (RuntimeError, TypeError, ValueError, LookupError, AssertionError) as error:
            raise Refusal(causes.first_line(error), place_in(n.stack_trace)) from error

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is not _compiler.CHECKPOINT:
            return super().call_function(target, args, kwargs)
        body, *inputs = args
        run = lambda *values: Forward(body, self._scratch).run(*values)
        options: Any = {"use_reentrant": False, "preserve_rng_state": False}
        return checkpoint(run, *inputs, context_fn=_taped, **options)


def _taped() -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
    """A graph cannot rewind a generator, so a checkpoint keeps what it has drawn."""
    draws: list[Any] = []
    return _Recording(draws), _Replaying(draws)


def _draws(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


def _copied(values: Any) -> Any:
    """The model may write to a draw. The compiler drops the copy if it does not."""
    return _torch.pytree.tree_map_only(Tensor, lambda each: each.detach().clone(), values)


class _Recording(_torch.TorchDispatchMode):
    def __init__(self, draws: list[Any]) -> None:
        super().__init__()
        self._draws = draws

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if _draws(func):
            self._draws.append(_copied(result))
        return result


class _Replaying(_torch.TorchDispatchMode):
    def __init__(self, draws: list[Any]) -> None:
        super().__init__()
        self._draws = draws

    def __enter__(self) -> Any:
        self._waiting = deque(self._draws)  # Each backward pass recomputes.
        return super().__enter__()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _draws(func):
            return func(*args, **(kwargs or {}))
        drawn = self._waiting.popleft()
        return args[0].copy_(drawn) if _torch.writes_to_first(func) else _copied(drawn)
