"""`per_sample_grad`: divides a batch into parts, and runs each in the fastest way that works."""

import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor, nn

from batchrules import _switch
from batchrules._per_sample import causes, fallbacks, interrupts, loop, noise, vectorised
from batchrules._per_sample.batch import Batch, Rows
from batchrules._per_sample.branches import Branches, Disagreement
from batchrules._per_sample.loop import LossError, Part, Problem
from batchrules._per_sample.model import Model, lock_of
from batchrules._per_sample.needs import Needs, Notes
from batchrules._per_sample.result import Result

Gradients = dict[str, Tensor]

_IN_THE_MODEL = causes.Place("", "", 0)
_PYTHON_NOISE = "It draws from random or numpy.random. Draw with PyTorch instead."
BATCH_NORM = (
    "BatchNorm in train mode normalises each sample by its own statistics and leaves the running "
    "ones untouched, which differs from a batched forward pass."
)
BATCH_NORM_REMEDY = "Call .eval() on these layers, or use GroupNorm."


class _Failure(NamedTuple):
    error: Exception
    place: causes.Place


class Scheduler:
    """Runs batches, and remembers from one to the next what the model needs."""

    def __init__(self, chunk_size: int | None, strict: bool) -> None:
        self._chunk_size = chunk_size
        self._strict = strict
        self._needs = Needs()
        self._branches_at_random = False
        self._free_of_python_noise: set[bool] = set()  # Values of `training`. Watching is slow.
        self.loops: dict[str, causes.Place] = {}  # Why something ran as a loop, and where.

    def run(self, problem: Problem) -> tuple[list[Tensor], Tensor]:
        size = problem.batch.size
        result = Result(problem.model.parameters, size)
        step = self._chunk_size or max(size, 1)
        for start in range(0, size, step):
            self._run_chunk(problem, range(start, min(start + step, size)), result)
        if size and not result.uses_parameters:
            raise LossError("per_sample_grad: the loss does not depend on any trainable parameter")
        return result.finish()

    def _run_chunk(self, problem: Problem, chunk: range, result: Result) -> None:
        # Each entry holds some rows, and the values that they gave to branches before a split.
        waiting: list[tuple[Rows, list[str]]] = [(chunk, [])]
        while waiting and not self._branches_at_random:
            rows, expected = waiting.pop()
            branches = self._run_rows(problem, rows, result)
            self._branches_at_random = _contradicts(branches, expected)
            # The largest part runs first, before the result takes up memory.
            for value, members in sorted(branches.groups.items(), key=lambda item: len(item[1])):
                waiting.append(([rows[i] for i in members], [*branches.taken, value]))
        if self._branches_at_random:
            # As in LayerDrop. Drawing again until a group agrees would favour the likelier branch.
            self.loops["It branches on a random value."] = _IN_THE_MODEL
            for row in chunk:
                self._run_rows(problem, range(row, row + 1), result)

    def _run_rows(self, problem: Problem, rows: Rows, result: Result) -> Branches:
        """Adds the rows to the result, unless the branches that it returns have split them."""
        training = problem.model.module.training
        watched = len(rows) > 1 and training not in self._free_of_python_noise
        before = noise.python_state() if watched else None
        outcome, branches = self._vectorise(problem, rows)
        if isinstance(outcome, _Failure):
            self._loop(problem, rows, result, outcome)
            return Branches()
        if outcome is None:
            return branches
        if watched and before != noise.python_state():
            self.loops[_PYTHON_NOISE] = _IN_THE_MODEL
            for row in rows:
                self._run_rows(problem, range(row, row + 1), result)
        else:
            self._free_of_python_noise.update([training] if watched else [])
            result.add(rows, outcome)
        return branches

    def _vectorise(self, problem: Problem, rows: Rows) -> tuple[Part | _Failure | None, Branches]:
        """Adds an aid after each failure, while there is one that may help."""
        needs = self._needs
        while True:
            notes = Notes()
            outcome, branches = self._attempt(problem, rows, needs, notes)
            if not isinstance(outcome, _Failure):
                self._needs = needs
                return outcome, branches
            tried, needs = needs, needs.after(outcome.error, notes)
            if needs == tried:
                break
        if notes.unequal:
            again = Notes()
            self._attempt(problem, rows, needs, again)
            if again.unequal != notes.unequal:
                self._needs = replace(self._needs, selections=False, selects_at_random=True)
        return outcome, branches

    def _attempt(
        self, problem: Problem, rows: Rows, needs: Needs, notes: Notes
    ) -> tuple[Part | _Failure | None, Branches]:
        branches = Branches()
        operators: list[str] = []
        try:
            with _switch.strict() if self._strict else fallbacks.noting(operators):
                part = vectorised.run(problem, rows, branches, needs, notes)
        except (Disagreement, Exception) as error:
            if branches.groups:  # The signal may have been turned into another error.
                return None, branches
            if not isinstance(error, Exception) or causes.is_not_from_vmap(error):
                raise
            place = causes.place(problem.model, causes.stack_of(error))
            traceback.clear_frames(error.__traceback__)  # They hold the activations.
            return _Failure(error, place), branches
        for operator in operators:
            self.loops[causes.no_rule(operator)] = _IN_THE_MODEL
        return None if branches.groups else part, branches

    def _loop(self, problem: Problem, rows: Rows, result: Result, failure: _Failure) -> None:
        # It runs even if strict: an error in the user's own code is to surface as that error.
        for row in rows:
            part = loop.run(problem, row)
            result.add(range(row, row + 1), part)
        cause, place = causes.describe(failure.error, part.functions), failure.place
        if self._strict or _switch.is_strict():
            raise RuntimeError(
                f"per_sample_grad cannot vectorise this model, and is strict: {cause} ({place})\n"
                "batchrules.diagnose lists every obstacle."
            ) from failure.error
        self.loops[cause] = place


def _contradicts(branches: Branches, expected: list[str]) -> bool:
    """Whether the same samples have given a branch another value than they did before."""
    split_again = bool(branches.groups) and len(branches.taken) < len(expected)
    return split_again or any(now != before for now, before in zip(branches.taken, expected))


@contextmanager
def recording() -> Iterator[None]:
    """Autograd is on, whatever the caller has switched off."""
    inference = torch.is_inference_mode_enabled()
    with torch.inference_mode(False) if inference else nullcontext(), torch.enable_grad():
        yield


def check_arguments(model: object, loss: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"per_sample_grad: model must be an nn.Module, not {type(model).__name__}")
    if not callable(loss):
        raise TypeError(f"per_sample_grad: loss must be callable, not {type(loss).__name__}")


@overload
def per_sample_grad(
    model: nn.Module,
    loss: Callable[..., Tensor],
    *,
    chunk_size: int | None = None,
    strict: bool = False,
    return_losses: Literal[False] = False,
    create_graph: bool = False,
) -> Callable[..., Gradients]: ...


@overload
def per_sample_grad(
    model: nn.Module,
    loss: Callable[..., Tensor],
    *,
    chunk_size: int | None = None,
    strict: bool = False,
    return_losses: Literal[True],
    create_graph: bool = False,
) -> Callable[..., tuple[Gradients, Tensor]]: ...


def per_sample_grad(
    model: nn.Module,
    loss: Callable[..., Tensor],
    *,
    chunk_size: int | None = None,
    strict: bool = False,
    return_losses: bool = False,
    create_graph: bool = False,
) -> Callable[..., Any]:
    """Returns a function of a batch that gives `{name: [B, *parameter.shape]}`, as a loop would.

    Args:
        model: Any module. Its trainable parameters are read at each call, and it is not changed.
        loss: `loss(model, *args, **kwargs)` is the scalar loss of one sample, whose tensors have a
            batch dimension of size one.
        chunk_size: Run at most this many samples at once, to bound the working memory.
        strict: Raise where something would run as a loop, instead of warning.
        return_losses: Return `(gradients, losses)`, with losses of shape `[B]`.
        create_graph: Keep the graph, so that the result can be differentiated.
    """
    check_arguments(model, loss)
    if chunk_size is not None and (not isinstance(chunk_size, Integral) or chunk_size < 1):
        raise ValueError(
            f"per_sample_grad: chunk_size must be a positive integer or None, not {chunk_size!r}"
        )
    lock = lock_of(model)
    with lock:
        Model(model)
    scheduler = Scheduler(chunk_size, strict)
    warned: set[str] = set()

    def gradients_of(*args: Any, **kwargs: Any) -> Any:
        with lock, interrupts.held(), recording():
            state = Model(model)
            problem = Problem(state, loss, Batch(args, kwargs), create_graph)
            gradients, losses = scheduler.run(problem)
            if BATCH_NORM not in warned and (layers := state.batch_norms()):
                warned.add(BATCH_NORM)
                which = f"Layers: {layers[0] or 'the model'}{', ...' * (len(layers) > 1)}"
                message = f"per_sample_grad: {BATCH_NORM} {BATCH_NORM_REMEDY} {which}"
                warnings.warn(message, stacklevel=2)
            if new := [cause for cause in scheduler.loops if cause not in warned]:
                warned.update(new)
                why = " ".join(f"{cause} ({scheduler.loops[cause]})" for cause in new)
                warnings.warn(
                    f"per_sample_grad runs a loop over samples, which is slow: {why}\n"
                    "batchrules.diagnose lists every obstacle.",
                    stacklevel=2,
                )
        named = dict(zip(state.names, gradients))
        return (named, losses) if return_losses else named

    return gradients_of
