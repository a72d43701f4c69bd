"""Runs each part of a batch in the fastest way that gives what a loop gives."""

from dataclasses import dataclass, field, replace

import torch
from torch import nn

from batchrules._loader import switch
from batchrules._runner import causes, splitting
from batchrules._runner.attempts import Attempts
from batchrules._runner.batch import Rows
from batchrules._runner.causes import IN_THE_MODEL, Failure, Place
from batchrules._runner.check import PYTHON_NOISE, Check
from batchrules._runner.isolation.random_state import TorchRandomState
from batchrules._runner.isolation.snapshot import Snapshot
from batchrules._runner.loop import Loop, ParameterWrite
from batchrules._runner.problem import Consumer, LossError, Part, Problem
from batchrules._runner.workarounds.aids import FUNCTIONS
from batchrules._runner.workarounds.branches import Branches

_RANDOM_BRANCH = "It branches on a random value."
_WRITES = "Every sample changes a parameter, and so the gradients of the next."
_PAUSE = 64  # After a batch that no attempt could run, this many go straight to the loop.


@dataclass
class Memory:
    """What has been learnt about one mode of a model."""

    attempts: Attempts
    checked: bool = False
    alone: bool = False  # Each sample must draw its own noise.
    untrusted: Failure | None = None  # A vectorised run gave other values than a loop.
    pause: int = 0
    paused_by: Failure | None = None  # None if every sample took a branch of its own.
    failures: int = 0  # Batches in a row.


@dataclass
class Scheduler:
    """Lasts from one call to the next."""

    strict: bool
    loops: dict[str, Place] = field(default_factory=dict)  # Why something ran as a loop, and where.
    memories: dict[int, Memory] = field(default_factory=dict)

    def start(self, problem: Problem, snapshot: Snapshot) -> "Job":
        mode = problem.model.mode
        if mode not in self.memories:
            self.memories[mode] = Memory(Attempts(self.strict))
        return Job(self, self.memories[mode], problem, snapshot)


class Job:
    """One call."""

    _consumer: Consumer

    def __init__(
        self, scheduler: Scheduler, memory: Memory, problem: Problem, snapshot: Snapshot
    ) -> None:
        self._loops, self._memory = scheduler.loops, memory
        self._strict = scheduler.strict or switch.is_strict()
        self.problem, self._snapshot = problem, snapshot
        self._check: Check | None = None
        self._added = 0
        self._uses_parameters = False

    def run(self, rows: Rows, consumer: Consumer) -> None:
        """Hands the consumer each of these rows, once."""
        self._consumer, memory = consumer, self._memory
        if rows and not memory.checked and not memory.pause:
            rows = self._start_check(rows)
        if not rows:
            return
        if memory.untrusted:
            self._loop(rows, memory.untrusted)
        elif memory.pause and not (self._strict and memory.paused_by):
            memory.pause -= 1
            self._loop(rows, memory.paused_by) if memory.paused_by else self._alone(rows)
        elif memory.alone:
            self._alone(rows)
        elif splitting.divide(rows, lambda *run: self._attempt(rows, *run), self._alone):
            self._run_alone_from_now(_RANDOM_BRANCH)

    def expect_parameters(self) -> None:
        if self._added and not self._uses_parameters:
            name = self.problem.name
            raise LossError(f"{name}: the loss does not depend on any trainable parameter")

    def _attempt(self, chunk: Rows, rows: Rows, branches: Branches) -> bool:
        memory, whole = self._memory, len(rows) == len(chunk) > 1
        if memory.untrusted or (memory.alone and len(rows) > 1):  # Learnt from an earlier part.
            self._alone(rows)
            return False
        places = self._places(rows)
        noise, python = TorchRandomState(), self._check and self._check.python.state()
        outcome, notes = memory.attempts.run(
            self.problem, self._snapshot, places, branches, self._consumer.factored
        )
        if isinstance(outcome, Failure):
            self._loop(rows, outcome)
            memory.failures += whole
            if whole and (outcome.lasting or memory.failures > 1):
                memory.pause, memory.paused_by = _PAUSE, outcome
        elif outcome is None:
            if places is not rows:
                index = {row: i for i, row in enumerate(rows)}
                for members in branches.groups.values():
                    members[:] = [index[place] for place in members if place in index]
            if whole and branches.continuous and len(rows) > 4:  # As for a logged loss.item().
                memory.pause, memory.paused_by = _PAUSE, None
            return noise.was_drawn() or notes.own_generator
        elif self._check and python != self._check.python.state() and len(rows) > 1:
            self._run_alone_from_now(PYTHON_NOISE)
            self._alone(rows)
        else:
            memory.failures = 0
            self._loops.update({causes.no_rule(name): IN_THE_MODEL for name in notes.operators})
            self._finish(rows, outcome, place=len(rows) - 1 if places is rows else rows[-1])
        return False

    def _places(self, rows: Rows) -> Rows:
        """Most of a batch is filled up with copies of one sample, to save copying results."""
        size = self.problem.batch.size
        if self._added or self._consumer.factored or self.problem.create_graph:
            return rows
        if not 0.7 * size <= len(rows) < size or isinstance(rows, range):
            return rows
        present = set(rows)
        return [row if row in present else rows[0] for row in range(size)]

    def _finish(self, rows: Rows, part: Part, place: int) -> None:
        memory = self._memory
        if self._check and not memory.checked:
            reason = self._check.fault(rows[-1], place, part)
            self._check.forget()
            memory.checked = True
            if reason == PYTHON_NOISE:
                self._run_alone_from_now(reason)
                return self._alone(rows)
            if reason:
                memory.untrusted = Failure(reason)
                return self._loop(rows, memory.untrusted)
        self._add(rows, part)

    def _add(self, rows: Rows, part: Part) -> None:
        self._added += len(rows)
        self._uses_parameters |= bool(part.terms) or any(g is not None for g in part.gradients)
        self._consumer.add(rows, part)

    def _run_alone_from_now(self, reason: str) -> None:
        self._memory.alone = self._memory.checked = True
        self._loops[reason] = IN_THE_MODEL

    def _alone(self, rows: Rows) -> None:
        """One at a time. Ordinary autograd is the quicker way, but it gives no factors."""
        if self._memory.untrusted or not self._consumer.factored:
            return self._loop(rows, self._memory.untrusted)
        for row in rows:
            self._attempt(range(0), [row], Branches())

    def _loop(self, rows: Rows, failure: Failure | None) -> None:
        # It runs even if strict: an error in the user's own code is to surface as that error.
        loop = self._new_loop()
        for some, part in loop.parts(rows):
            self._add(some, part)
        self._learn_from(loop)
        if failure:
            self._report(failure.cause(loop.functions), failure.place)

    def _new_loop(self) -> Loop:
        return Loop(self.problem, self._snapshot, self._memory.attempts.needs.state)

    def _learn_from(self, loop: Loop) -> None:
        attempts, ours = self._memory.attempts, set(map(id, self.problem.model.parameters))
        aids = attempts.needs.aids | ({FUNCTIONS} if loop.functions else set())
        # Parameters of other models, such as a teacher's, are seldom differentiated by.
        leaves = [t for t in loop.watch.leaves.values() if not isinstance(t, nn.Parameter)]
        needs = replace(attempts.needs, aids=aids, state=frozenset(loop.written))
        attempts.needs = needs.with_leaves([leaf for leaf in leaves if id(leaf) not in ours])

    def _report(self, cause: str, place: Place) -> None:
        if self._strict:
            raise RuntimeError(
                f"{self.problem.name} cannot vectorise this model, and is strict: {cause} ({place})"
                "\nbatchrules.diagnose lists every obstacle."
            )
        self._loops[cause] = place

    def _start_check(self, rows: Rows) -> Rows:
        """Runs the last sample by ordinary autograd. Returns the rows that are still to do.

        The last, since a fault that mixes samples tends to leave the first one right.
        """
        memory, state = self._memory, self._memory.attempts.needs.state
        check = Check(self.problem._replace(may_write_parameters=False), self._snapshot, state)
        try:
            reason = check.refer_to(rows[-1])
        except ParameterWrite:
            if not self.problem.may_write_parameters:
                raise
            rows = self._while_parameters_change(rows, frozenset(check.loop.written))
            if not rows:
                return rows
            check = Check(self.problem, self._snapshot, memory.attempts.needs.state)
            reason = check.refer_to(rows[-1])
        self._learn_from(check.loop)
        self._check = check
        if reason == PYTHON_NOISE:
            self._run_alone_from_now(reason)
        elif reason:
            memory.untrusted, memory.checked = Failure(reason), True
        return rows

    def _while_parameters_change(self, rows: Rows, written: frozenset[str]) -> Rows:
        """A layer may initialise itself from the first sample, or project its weight each time."""
        loop = Loop(self.problem, self._snapshot, written)
        loop.copy_all()
        for done, row in enumerate(rows, 1):
            before = {parameter: parameter.detach().clone() for parameter in loop.changed}
            self._add([row], loop.stack([loop.sample(row)]))
            self._learn_from(loop)
            if all(p in before and torch.allclose(p, before[p]) for p in loop.changed):
                return rows[done:]
        if len(rows) > 1:
            self._report(_WRITES, IN_THE_MODEL)
        return []
