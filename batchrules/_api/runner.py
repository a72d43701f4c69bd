"""A call of `per_sample_grad` or one of its kin, from top to bottom.

`Runner.call` prepares the model, and `Call.run` takes each chunk through one step with the frozen
plan. Only the first call, and a chunk that fails a guard, go on to `_plan/scheduler.py`.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from batchrules._compat._torch import pytree
from batchrules._fallback.loop import Loop
from batchrules._isolation import interrupts, turns
from batchrules._isolation.model import Model
from batchrules._isolation.random_state import PythonRandomState
from batchrules._isolation.snapshot import Snapshot
from batchrules._plan import notices
from batchrules._plan.scheduler import Job, Route, Scheduler
from batchrules._sharding import shards, units
from batchrules._step.batch import Batch, Rows
from batchrules._step.consumer import Consumer, Part
from batchrules._step.problem import Problem
from batchrules._step.workarounds import overrides
from batchrules._step.workarounds.branches import Branches

_OPACUS_HOOKS = (
    "the model carries Opacus's hooks, which would store every sample's gradient once more. Take "
    "PrivacyEngine from batchrules.opacus, or remove them with to_standard_module()."
)


class Call:
    def __init__(self, job: Job) -> None:
        self._job, self.problem, self.snapshot = job, job.problem, job.snapshot

    @property
    def can_repeat(self) -> bool:
        """Whether rewinding PyTorch's default generators is enough to run it again."""
        memory = self._job.memory
        return memory.is_steady and not (memory.attempts.own_generator or shards.current())

    def run(self, rows: Rows, consumer: Consumer) -> None:
        """Hands the consumer the gradients of each of these rows, once."""
        job, memory, branches = self._job, self._job.memory, Branches()
        if not (rows and memory.is_steady):
            return job.run(rows, consumer)
        plan = memory.attempts.plan
        attempt = job.once(rows, consumer, branches, plan)
        seen = attempt.notes.seen
        if (
            not isinstance(attempt.outcome, Part)  # It has raised, or its samples have disagreed.
            or job.is_unchecked(branches)  # It has taken a new way through the model.
            or branches.read_reals  # Python may keep a sample's number.
            or seen.read_kept  # It has read what an earlier sample left behind.
            or seen.loops  # An operator has no rule.
            or not attempt.notes.used <= plan.aids
        ):
            return job.run(rows, consumer, attempt)
        memory.ran_together()
        job.commit(rows, attempt.outcome)

    @property
    def is_unchecked(self) -> bool:
        """Whether its samples may run together, but none has been compared with the loop yet."""
        return self._job.memory.route is Route.TOGETHER and not self._job.memory.checked

    @property
    def lasting_obstacle(self) -> str | None:
        """Why the samples of this model never run together."""
        return self._job.memory.obstacle

    def notice(self, text: str) -> None:
        """It becomes a warning at the end of the call, the first time."""
        self._job.scheduler.notices.add(text)


class Runner:
    """`private` refuses what would let one sample reach the gradient of another."""

    def __init__(
        self,
        name: str,
        model: nn.Module,
        loss: Callable[..., Any],
        strict: bool,
        private: bool = False,
        **options: bool,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"{name}: model must be an nn.Module, not {type(model).__name__}")
        if not callable(loss):
            raise TypeError(f"{name}: loss must be callable, not {type(loss).__name__}")
        self._name, self._model, self._loss = name, model, loss
        self._private, self._options = private, options
        with interrupts.held(), turns.turn(model):
            if units.checked(model, name) and options.get("create_graph"):
                raise ValueError(f"{name}: create_graph cannot keep the weights of a sharded model")
            Model(model, name)
        self.scheduler = Scheduler(strict)
        self._warned: set[str] = set()
        self._known: tuple[Model, Snapshot] | None = None  # From the last call.

    @contextmanager
    def on_all_ranks(self, terms: object = None) -> Iterator[shards.Shards | None]:
        """Around all of a call. The ranks of a sharded model must have equal `terms`."""
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            yield None
            return
        with (
            interrupts.held(),
            turns.turn(self._model),
            shards.entered(self._model, self._name, (self._options, terms)) as entered,
        ):
            yield entered

    @contextmanager
    def prepared(self, args: Any, kwargs: Any) -> Iterator[tuple[Problem, Snapshot]]:
        """Autograd is on, whatever the caller has switched off."""
        inference = torch.inference_mode(False) if torch.is_inference_mode_enabled() else None
        private, name = self._private, self._name
        with (
            interrupts.held(),
            turns.turn(self._model),
            inference or nullcontext(),
            torch.enable_grad(),
            torch.autograd.set_multithreading_enabled(False),  # A device's thread is not watched.
        ):
            batch, sharded = Batch(args, kwargs, name, private), shards.current()
            model, snapshot = self._scanned()
            options = {**self._options, "may_write_parameters": not private, "bounded": private}
            options["sharded"] = bool(private and sharded and sharded.wholes)
            problem = Problem(name, model, self._loss, batch, **options)
            with overrides.applied(model) as changed:
                yield problem, Snapshot(model) if changed else snapshot
            model.note_grads(forget=True)
            self._known = None if sharded else (model, snapshot)

    def _scanned(self) -> tuple[Model, Snapshot]:
        """To see that a model has not changed is far quicker than to walk through it."""
        known, self._known = self._known, None
        if known and known[1].is_current():
            known[0].note_grads()
            return known
        model = Model(self._model, self._name, deep=self._private)
        return model, Snapshot(model)

    @contextmanager
    def call(self, args: Any, kwargs: Any) -> Iterator[Call]:
        with self.prepared(args, kwargs) as (problem, snapshot):
            model = problem.model
            unsplit = problem.batch.unsplit()
            doubts = [unsplit, _OPACUS_HOOKS if model.has_opacus_hooks else None]
            for doubt in filter(None, doubts):
                if self._private:
                    raise ValueError(f"{self._name}: {doubt}")
                self._warn(doubt, f": {doubt}")

            job = self.scheduler.start(problem, snapshot)
            yield Call(job)
            job.expect_parameters()
            undone = self.scheduler.undone
            if self._private:
                job.expect_nothing_carried()
                undone = undone - overrides.advance_state(model)

        for key, text in notices.of_state(model, undone):
            self._warn(key, f": {text}")
        for text in self.scheduler.notices:
            self._warn(text, f": {text}")
        if new := {k: place for k, place in self.scheduler.loops.items() if k not in self._warned}:
            why = " ".join(f"{cause} ({place})" for cause, place in new.items())
            text = f" runs a loop over samples, which is slow: {why}"
            self._warn(why, f"{text}\nbatchrules.diagnose lists every obstacle.")
            self._warned.update(new)

    def empty_aux(self, args: Any, kwargs: Any) -> Any:
        """That of an empty batch. Its shapes are read off a sample of zeros, or else it is None."""
        with self.prepared(args, kwargs) as (problem, snapshot), suppress(Exception):
            zeros = [tensor.new_zeros(1, *tensor.shape[1:]) for tensor in problem.batch.tensors]
            problem = problem._replace(batch=problem.batch.of(zeros), may_write_parameters=False)
            with PythonRandomState(problem.loss).forked():
                aux = Loop(problem, snapshot).run(0, problem.evaluate)[1]
            return pytree.tree_map_only(Tensor, lambda t: t.new_empty(0, *t.shape), aux)
        return None

    def _warn(self, key: str, text: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            warnings.warn(self._name + text, stacklevel=5)


def check_chunk_size(name: str, chunk_size: object) -> None:
    if chunk_size is not None and (not isinstance(chunk_size, Integral) or int(chunk_size) < 1):
        raise ValueError(
            f"{name}: chunk_size must be a positive integer or None, not {chunk_size!r}"
        )


def chunks(size: int, chunk_size: int | None) -> list[range]:
    step = chunk_size or max(size, 1)
    return [range(start, min(start + step, size)) for start in range(0, size, step)]
