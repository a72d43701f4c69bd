"""Runs the chunks that a steady step cannot: those of a first call, and those that fail a guard.

Each part of such a chunk runs in the fastest way that gives what a loop gives.
"""

import enum
import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

import torch
from torch import nn

from batchrules._fallback import splitting
from batchrules._fallback.loop import Loop
from batchrules._isolation.snapshot import Snapshot
from batchrules._loader import switch
from batchrules._plan import causes, notices
from batchrules._plan.attempts import Attempt, Attempts
from batchrules._plan.causes import IN_THE_MODEL, Failure, Place
from batchrules._plan.check import PYTHON_NOISE, Check
from batchrules._plan.probe import CARRIES, Probe
from batchrules._step.batch import Rows
from batchrules._step.consumer import Consumer, Part
from batchrules._step.plan import Plan
from batchrules._step.problem import LossError, ParameterWrite, Problem
from batchrules._step.vectorised import Target
from batchrules._step.workarounds.branches import Branches

_RANDOM_BRANCH = "It branches on a random value."
_WRITES = "Every sample changes a parameter, and so the gradients of the next."
_PAUSE = 64  # After a chunk that could not run together, at most this many are not tried.
_PATHS = 16  # Under a bound, this many ways through the model's branches are checked.


class Route(enum.IntEnum):
    TOGETHER = 0  # Under vmap, split where the samples branch.
    ALONE = 1  # One at a time, under vmap if that gives factors.
    LOOP = 2  # One at a time, by ordinary autograd.


@dataclass
class Memory:
    """What has been learnt about one mode of a model."""

    attempts: Attempts
    checked: set[tuple[str, ...]] = field(default_factory=set)  # The branches of such parts.
    has_run: bool = False
    route: Route = Route.TOGETHER
    cause: Failure | None = None  # Of that route, if `strict` refuses it.
    batches: float = math.inf  # For which that route holds.
    obstacle: str | None = None  # What has shown that its samples must never run together.
    misses: int = 0  # How many whole chunks in a row have failed to run together.
    has_run_together: bool = False

    @property
    def is_steady(self) -> bool:
        return self.route is Route.TOGETHER and bool(self.checked) and not self.attempts.exhausted

    def ran_together(self) -> None:
        self.misses, self.has_run_together = 0, True

    def pause(self, route: Route, cause: Failure | None, by_data: bool) -> None:
        """Other data may not fail, so then the next chunk is tried at once. Later pauses grow."""
        may_pass = by_data or self.has_run_together
        self.take(route, cause, min(2**self.misses // 2, _PAUSE) if may_pass else _PAUSE)
        self.misses = min(self.misses + 1, _PAUSE.bit_length())

    def take(self, route: Route, cause: Failure | None = None, batches: float = math.inf) -> None:
        if self.route is Route.TOGETHER or (batches, route) > (self.batches, self.route):
            self.route, self.cause, self.batches = route, cause, batches

    def next_batch(self, strict: bool) -> None:
        if self.batches == 0 or (strict and self.cause and self.batches < math.inf):
            self.route, self.cause, self.batches = Route.TOGETHER, None, math.inf
        self.batches -= 1


@dataclass
class Scheduler:
    """Lasts from one call to the next."""

    strict: bool
    loops: dict[str, Place] = field(default_factory=dict)  # Why something ran as a loop, and where.
    notices: set[str] = field(default_factory=set)  # What else deserves a warning.
    undone: set[str] = field(default_factory=set)  # The model's state that runs have changed.
    carries: bool = False  # Whether a probe has failed. Its state may have settled since.
    memories: dict[int, Memory] = field(default_factory=dict)

    def start(self, problem: Problem, snapshot: Snapshot) -> "Job":
        mode = snapshot.mode
        if mode not in self.memories:
            self.memories[mode] = Memory(Attempts(self.strict))
        return Job(self, self.memories[mode], problem, snapshot)


class Job:
    """One call."""

    _consumer: Consumer

    def __init__(
        self, scheduler: Scheduler, memory: Memory, problem: Problem, snapshot: Snapshot
    ) -> None:
        self.scheduler, self.memory = scheduler, memory
        self._strict = scheduler.strict or switch.is_strict()
        self.problem, self.snapshot = problem, snapshot
        # A model that writes to its parameters is found anew in each call, where that is allowed.
        unchecked = not memory.checked and memory.route is Route.TOGETHER
        self._is_first = unchecked and not (problem.bounded and memory.has_run)
        self._check: Check | None = None
        self._probe: Probe | None = None
        self._failed: Attempt | None = None
        self._added = 0
        self._uses_parameters = False

    def run(self, rows: Rows, consumer: Consumer, failed: Attempt | None = None) -> None:
        """Hands the consumer each of these rows, once. It goes on from a steady step's attempt."""
        self._consumer, self._failed, memory = consumer, failed, self.memory
        memory.next_batch(self._strict)
        if rows and (self._is_first or memory.route is not Route.TOGETHER):
            self._start_probe()
        if rows and self._is_first and not self._check:
            rows = self._start_check(rows)
        if not rows:
            return
        attempt, first = partial(self._attempt, rows), failed.branches if failed else None
        if memory.route is not Route.TOGETHER:
            self._alone(rows)
        elif splitting.divide(rows, attempt, self._alone, first):
            self._distrust(_RANDOM_BRANCH)

    def once(self, rows: Rows, consumer: Consumer, branches: Branches, plan: Plan) -> Attempt:
        target = Target(consumer, lambda: self.is_unchecked(branches))
        return self.memory.attempts.once(self.problem, self.snapshot, rows, branches, target, plan)

    def commit(self, rows: Rows, part: Part) -> None:
        transaction = part.transaction
        self._added += len(rows)
        self.memory.has_run = True
        self._uses_parameters |= transaction.uses_parameters
        sizes = transaction.dense_bytes, transaction.factor_bytes
        self.scheduler.notices.update(notices.of_memory(self.problem.model, *sizes))
        transaction.commit(part.losses, part.aux)

    def is_unchecked(self, branches: Branches) -> bool:
        """Under a bound, the sizes of the parts must not decide which branch is checked."""
        checked = self.memory.checked
        return not checked or (
            self.problem.bounded and tuple(branches.taken) not in checked and len(checked) < _PATHS
        )

    def expect_parameters(self) -> None:
        if not self._added or self._uses_parameters:
            return
        if not self.problem.bounded:
            raise LossError(f"{self.problem.name}: {notices.NO_PARAMETERS}")
        # Under a bound, a batch's own data must not decide whether the call fails.
        self.scheduler.notices.add(f"{notices.NO_PARAMETERS}. {notices.ANOTHER_MODEL}")

    def expect_nothing_carried(self) -> None:
        """After the last rows. State that alternates would pass a single run half of the time."""
        if self._probe and any(self._probe.differs() for _ in range(1 + self._is_first)):
            self.scheduler.carries = True
        if self._probe and self._probe.undo_silent_writes():
            self.scheduler.carries = True
        if self.scheduler.carries:
            raise RuntimeError(f"{self.problem.name}: {CARRIES}")

    def _try(self, rows: Rows, branches: Branches) -> Attempt:
        attempts, known = self.memory.attempts, self.memory.attempts.plan.state
        failed, self._failed = self._failed, None
        attempt = attempts.until_settled(partial(self.once, rows, self._consumer, branches), failed)
        self.scheduler.undone |= attempts.plan.state - known
        return attempt

    def _attempt(self, chunk: Rows, rows: Rows, branches: Branches) -> bool:
        memory, whole = self.memory, len(rows) == len(chunk) > 1
        if memory.route is not Route.TOGETHER and len(rows) > 1:  # Learnt from an earlier part.
            self._alone(rows)
            return False
        python = self._check and self._check.python.state()
        attempt = self._try(rows, branches)
        if isinstance(attempt.outcome, Failure):
            self._after_failure(rows, attempt.outcome, attempt, whole)
        elif attempt.outcome is None:
            if branches.continuous:
                self._start_probe()
            if whole and branches.continuous:
                self.scheduler.notices.add(notices.value_read(attempt.notes.place))
                if len(rows) > 4:
                    memory.pause(Route.ALONE, None, by_data=bool(branches.taken))
            return attempt.has_drawn()
        elif self._check and python != self._check.python.state() and len(rows) > 1:
            attempt.outcome = None
            self._distrust(PYTHON_NOISE)
            self._alone(rows)
        else:
            if whole:
                memory.ran_together()
            self._finish(rows, attempt)
        return False

    def _after_failure(self, rows: Rows, failure: Failure, attempt: Attempt, whole: bool) -> None:
        route, notes = Route.LOOP, attempt.notes
        by_data = bool(attempt.branches.taken or notes.counts or notes.unequal)
        if not self.problem.bounded or len(rows) == 1:
            self._loop(rows, failure)
        elif self._fail_alone_too(rows, failure):
            # No sample may send another to the loop, so only a failure of all data is remembered.
            whole &= not by_data
        else:
            route = Route.ALONE
        if notes.random_selection:
            self.memory.take(Route.ALONE, failure)
        elif whole and failure.lasting:
            self.memory.pause(route, failure, by_data)

    def _fail_alone_too(self, rows: Rows, failure: Failure) -> bool:
        """Under a bound, no sample may send another to the loop, which rounds and overflows anew.

        These have all come to one place. If the first fails there by itself, so would the others.
        """
        self._start_probe()
        attempt = self._try(rows[:1], Branches())
        if not isinstance(own := attempt.outcome, Failure):
            del own
            self._finish(rows[:1], attempt)
        elif (own.place, own.codes) == (failure.place, failure.codes):
            self._loop(rows, failure)
            return True
        else:
            self._loop(rows[:1], own)
        self._alone(rows[1:])
        self._report(failure.message, failure.place)
        return False

    def _finish(self, rows: Rows, attempt: Attempt) -> None:
        part, attempt.outcome = cast(Part, attempt.outcome), None  # It holds the factors.
        seen, branches = attempt.notes.seen, attempt.branches
        self.scheduler.loops.update({causes.no_rule(op): IN_THE_MODEL for op in seen.loops})
        if seen.read_kept or branches.read_reals:
            self._start_probe()
        if self.is_unchecked(branches):
            check = self._check = self._check or self._new_check(self.problem)
            if reason := check.fault(rows, part, self._once_more):
                self._distrust(reason)
                return self._alone(rows)
            if check.compared:
                self.memory.checked.add(tuple(branches.taken))
            if check.constant and (not branches.taken or len(rows) == self.problem.batch.size):
                self.scheduler.notices.add(notices.CONSTANT)
        self.commit(rows, part)

    def _once_more(self, row: int) -> Part | None:
        outcome = self._try([row], Branches()).outcome
        return outcome if isinstance(outcome, Part) else None

    def _distrust(self, reason: str) -> None:
        """For good. Noise that samples would share is no reason to leave vmap, or to be strict."""
        self.memory.obstacle = reason
        if reason in (PYTHON_NOISE, _RANDOM_BRANCH):
            self.memory.take(Route.ALONE)
            self.scheduler.loops[reason] = IN_THE_MODEL
        else:
            self.memory.take(Route.LOOP, Failure(reason))

    def _alone(self, rows: Rows) -> None:
        """One at a time. Ordinary autograd is the quicker way, but it gives no factors."""
        memory, may_loop = self.memory, not self._consumer.takes_factors
        for done, row in enumerate(rows):
            if memory.route is Route.LOOP or may_loop:
                return self._loop(rows[done:], memory.cause)
            self._attempt(range(0), [row], Branches())
        if memory.cause:
            self._report(memory.cause.message, memory.cause.place)

    def _loop(self, rows: Rows, failure: Failure | None) -> None:
        # It runs even if strict: an error in the user's own code is to surface as that error.
        self._start_probe()
        loop = Loop(self.problem, self.snapshot, self.memory.attempts.plan.state)
        for some, part in loop.parts(rows, self._consumer):
            self.commit(some, part)
        self._learn_from(loop)
        if failure:
            self._report(failure.cause(loop.backward.functions), failure.place)

    def _learn_from(self, loop: Loop) -> None:
        attempts, ours = self.memory.attempts, set(map(id, self.problem.model.parameters))
        # Parameters of other models, such as a teacher's, are seldom differentiated by.
        leaves = [t for t in loop.watch.leaves.values() if not isinstance(t, nn.Parameter)]
        plan = replace(attempts.plan, state=frozenset(loop.written))
        attempts.plan = plan.with_leaves([leaf for leaf in leaves if id(leaf) not in ours])
        self.scheduler.undone |= loop.undone
        if loop.backward.loses_class_weights:
            self.scheduler.notices.add(notices.CLASS_WEIGHTS)

    def _report(self, cause: str, place: Place) -> None:
        if self._strict:
            raise RuntimeError(
                f"{self.problem.name} cannot vectorise this model, and is strict: {cause} ({place})"
                "\nbatchrules.diagnose lists every obstacle."
            )
        self.scheduler.loops[cause] = place

    def _start_probe(self) -> None:
        """In a first call, and wherever a sample's values can have reached Python."""
        problem = self.problem
        if problem.bounded and not self._probe and not problem.model.parameters[0].is_meta:
            written = self.memory.attempts.plan.state
            self._probe = Probe(problem, self.snapshot, written, self._is_first)

    def _new_check(self, problem: Problem) -> Check:
        return Check(problem, self.snapshot, self.memory.attempts.plan.state)

    def _start_check(self, rows: Rows) -> Rows:
        """Runs the last sample by ordinary autograd. Returns the rows that are still to do.

        The last, since a fault that mixes samples tends to leave the first one right.
        """
        check = self._new_check(self.problem._replace(may_write_parameters=False))
        try:
            reason = check.refer_to(rows[-1])
        except ParameterWrite:
            if not self.problem.may_write_parameters:
                raise
            rows = self._while_parameters_change(rows, frozenset(check.loop.written))
            if not rows:
                return rows
            check = self._new_check(self.problem)
            reason = check.refer_to(rows[-1])
        self._learn_from(check.loop)
        self._check = check
        if reason:
            self._distrust(reason)
        return rows

    def _while_parameters_change(self, rows: Rows, written: frozenset[str]) -> Rows:
        """A layer may initialise itself from the first sample, or project its weight each time."""
        loop = Loop(self.problem, self.snapshot, written)
        loop.copy_all()
        for done, row in enumerate(rows, 1):
            before = {parameter: parameter.detach().clone() for parameter in loop.changed}
            self.commit([row], loop.part([row], [loop.sample(row)], self._consumer))
            self._learn_from(loop)
            if all(p in before and torch.allclose(p, before[p]) for p in loop.changed):
                return rows[done:]
        if len(rows) > 1:
            self._report(_WRITES, IN_THE_MODEL)
        return []
