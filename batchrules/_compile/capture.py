"""Has Dynamo capture one sample's loss, and check in each call that its graph still holds.

Dynamo's guards see every change in Python that the loss reads. Its backend here does not compute
anything: it hands back the graph, and the tensors that this call would give it.
"""

import inspect
import threading
import weakref
from collections.abc import Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx

from batchrules._compat import _compiler, scope
from batchrules._compat._torch import pytree
from batchrules._compile.forward import Unwinding
from batchrules._compile.refusal import BadData, Refusal, SwitchedOff, innermost, place_in
from batchrules._isolation import interrupts
from batchrules._isolation.random_state import TorchRandomState
from batchrules._isolation.snapshot import Snapshot
from batchrules._isolation.watch import Watch
from batchrules._plan import causes
from batchrules._step.problem import Problem

_local = threading.local()
_KEEPS = "It keeps a tensor outside the model. Return that as aux instead."
_CHANGES = (
    "What it reads in Python changes from call to call, and each value needs a graph. Keep such "
    "a number in a tensor."
)


class Graph:
    """One sample's loss, as a function of every tensor that it reads."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        self.places: list[int | None] = []  # Of each leaf of the loss's result, among the outputs.
        self.structure: Any = None
        self.blanks: list[Any] | None = None  # They stand for its outputs, once it is accepted.

    def __call__(self, *inputs: Tensor) -> Sequence[Any]:
        if self.blanks is not None:
            _local.hit = self, inputs, None
            return self.blanks
        # Dynamo is about to replay the loss's side effects, and those must not keep a blank.
        noise = TorchRandomState()
        try:
            with Watch(isolates=True).over([], ""), scope.in_call():
                outputs = list(Unwinding(self.module).run(*inputs))
            outputs = pytree.tree_map_only(Tensor, Tensor.detach, outputs)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError) as error:
            raise BadData(causes.first_line(error)) from error
        finally:
            noise.rewind()
        _local.hit = self, inputs, outputs
        return outputs

    def reattach(self) -> None:
        """Makes a copy of each leaf of the result, where `_entry` has detached it."""
        outputs: Any = self.module.graph.output_node().args[0]
        for node in [outputs[place] for place in self.places if place is not None]:
            if (node.op, node.target) != ("call_method", "detach"):
                raise Refusal("Its result is of a subclass of Tensor.")
            node.target = "clone"

    def result(self, outputs: Sequence[Any]) -> Any:
        """What the loss returns."""
        return self.structure.unflatten([i if i is None else outputs[i] for i in self.places])


def _backend(module: fx.GraphModule, _: object) -> Graph:
    return Graph(module)


def _entry(loss: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        raise SwitchedOff
    # Each leaf becomes an output of the graph, even where the loss returns one of its arguments.
    # It is detached, or Dynamo would refuse `requires_grad_()`, which checkpointed LoRA calls.
    result = loss(*args, **kwargs)
    if isinstance(result, Tensor):  # This needs fewer guards.
        return result.detach()
    return pytree.tree_map_only(Tensor, lambda leaf: leaf.detach(), result)


class Capture:
    """For one shape of a row."""

    def __init__(self) -> None:
        # Dynamo keeps its graphs, and counts them against its limit, by the code object.
        entry = FunctionType(_entry.__code__.replace(), dict(globals()))
        self._entry = torch.compile(entry, backend=_backend, fullgraph=True, dynamic=False)
        self._make_settings = _compiler.capture_settings()

    def __call__(
        self, problem: Problem, snapshot: Snapshot, sample: list[Tensor]
    ) -> tuple[Graph, Sequence[Tensor]]:
        """The graph that holds now, and its inputs."""
        for _ in range(2):  # The first run may have filled a cache, which the second reads.
            result, (graph, inputs, outputs) = self._run(problem, snapshot, sample)
            if outputs is None:
                return graph, inputs
            _expect_plain(graph.module)
            leaves, graph.structure = pytree.tree_flatten(result)
            places = {id(each): i for i, each in enumerate(outputs) if isinstance(each, Tensor)}
            graph.places = [places.get(id(leaf)) for leaf in leaves]
            _expect_tensors(leaves, graph.places)
            blanks = pytree.tree_map_only(Tensor, torch.zeros_like, outputs)
            alive = [weakref.ref(outputs[i]) for i in places.values()]
            del result, leaves, outputs
            if not (kept := [i for i, ref in zip(places.values(), alive) if ref() is not None]):
                graph.reattach()
                graph.blanks = blanks
                return graph, inputs
        maker = graph.module.graph.output_node().args[0][kept[0]]
        raise Refusal(_KEEPS, place_in(maker.stack_trace))

    def _run(self, problem: Problem, snapshot: Snapshot, sample: list[Tensor]) -> tuple[Any, Any]:
        entry, undo = partial(self._entry, problem.loss), self._make_settings()
        try:
            with scope.in_call(False), interrupts.Allowed():
                result = problem.batch.call(entry, problem.model.module, sample)
        except _compiler.TooManyGraphs:
            raise Refusal(_CHANGES, _start_of(problem.loss)) from None
        except (SwitchedOff, BadData, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            frames = ((each.filename, each.lineno) for each in _compiler.user_stack(error))
            cause = f"{causes.first_line(error).rstrip('.')}.{_compiler.explanation(error)}"
            place = innermost(frames)
            place = _start_of(problem.loss) if place is causes.IN_THE_MODEL else place
            raise Refusal(cause, place) from None
        finally:
            undo()
            hit = vars(_local).pop("hit", None)
            snapshot.restore()
        if hit is None:
            raise Refusal("It computes nothing.", _start_of(problem.loss))
        return result, hit


def _expect_plain(module: fx.GraphModule) -> None:
    for graph in (each.graph for each in module.modules() if isinstance(each, fx.GraphModule)):
        for node in filter(_compiler.enters_a_transform, graph.nodes):
            raise Refusal("It calls a transform of torch.func.", place_in(node.stack_trace))
        for node in filter(_compiler.is_a_while_loop, graph.nodes):
            raise Refusal("It calls while_loop, which reads a value.", place_in(node.stack_trace))


def _expect_tensors(leaves: list[Any], places: list[int | None]) -> None:
    if any(leaf is not None and place is None for leaf, place in zip(leaves, places)):
        raise Refusal("Its result holds something else than tensors.")


def _start_of(loss: Any) -> causes.Place:
    code = getattr(inspect.unwrap(loss), "__code__", None)
    return innermost([(code.co_filename, code.co_firstlineno)] if code else [])
