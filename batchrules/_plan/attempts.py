"""Tries some samples under vmap, and adds an aid after each failure while one may help."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch.utils.weak import TensorWeakRef

from batchrules._isolation.random_state import TorchRandomState
from batchrules._isolation.snapshot import Snapshot
from batchrules._loader import switch
from batchrules._plan import causes
from batchrules._plan.causes import Failure
from batchrules._step import vectorised
from batchrules._step.batch import Rows
from batchrules._step.consumer import Part
from batchrules._step.plan import MODES, Notes, Plan
from batchrules._step.problem import LossError, ParameterWrite, Problem
from batchrules._step.workarounds.branches import Branches, Disagreement

Outcome = Part | Failure | None  # None if the branches have ended the run.

# A loop would not help with these. In doubt, it is run to find out.
_FINAL = (LossError, ParameterWrite, MemoryError, torch.OutOfMemoryError, Warning)
_CAUGHT = Failure(
    "It catches an error that is vmap's, or that only some samples raise.", lasting=False
)


@dataclass
class Attempt:
    """One run of some rows under vmap."""

    plan: Plan
    branches: Branches
    noise: TorchRandomState  # As it was before the run.
    outcome: Outcome
    notes: Notes

    def has_drawn(self) -> bool:
        return self.noise.was_drawn() or self.notes.own_generator


class Attempts:
    """Finds and keeps the plan for one mode of a model."""

    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self.plan = Plan()
        self.exhausted: Plan | None = None  # That of the last run, if no aid had helped.
        self.own_generator = False  # Whether any run has drawn from one that it passed by name.
        self._kept: list[TensorWeakRef] = []  # Samples' tensors that a run has left behind.

    def once(
        self,
        problem: Problem,
        snapshot: Snapshot,
        rows: Rows,
        branches: Branches,
        target: vectorised.Target,
        plan: Plan,
    ) -> Attempt:
        """Afterwards the model is as it was."""
        noise = TorchRandomState()
        while True:
            branches.taken.clear()
            kept = [tensor for ref in self._kept if (tensor := ref()) is not None]
            run = vectorised.Run(problem, plan, branches, kept)
            try:
                outcome = self._outcome(problem, run, rows, branches, target)
            finally:
                snapshot.restore()
                if (left := run.escapes.settle()) and problem.bounded:
                    self._kept = list(map(TensorWeakRef, left))
            self.own_generator |= run.notes.own_generator
            begun = outcome.transaction if isinstance(outcome, Part) else None
            if not begun or begun.passes_done == begun.passes:
                return Attempt(plan, branches, noise, outcome, run.notes)
            noise.rewind()  # The next backward pass gets a forward pass of its own.
            target = target._replace(begun=begun)

    def until_settled(
        self, once: Callable[[Plan], Attempt], attempt: Attempt | None = None
    ) -> Attempt:
        """Adds aids until a run ends without an error, or none is left. It may go on from a run."""
        plan, exhausted, self.exhausted = self.plan, self.exhausted, None
        if exhausted:  # The next samples tend to fail as well, and need not climb again.
            plan = replace(exhausted, state=exhausted.state | plan.state)
        attempt = attempt or once(plan)
        while isinstance(attempt.outcome, Failure):
            plan, notes = attempt.plan, attempt.notes
            if notes.unequal:
                # Keeping only the draws that select equally many would skew them.
                notes.random_selection = once(plan).notes.unequal != notes.unequal
                return attempt
            if (wider := plan.after(notes)) == plan:
                self.exhausted = plan
                return attempt
            attempt = once(wider)
        aids = self.plan.aids | (attempt.plan.aids - MODES) | attempt.notes.used
        self.plan = replace(attempt.plan, aids=aids)
        return attempt

    def _outcome(
        self,
        problem: Problem,
        run: vectorised.Run,
        rows: Rows,
        branches: Branches,
        target: vectorised.Target,
    ) -> Outcome:
        try:
            with switch.strict() if self._strict else nullcontext():
                part = run.part(rows, target)
        except (Disagreement, Exception) as error:
            # The signal of the branches may have been turned into another error.
            is_final = not isinstance(error, Exception) or isinstance(error, _FINAL)
            if is_final and not branches.ended:
                raise
            failure = None if branches.ended else Failure.of(error, problem.model)
            if branches.continuous:
                run.notes.place = causes.place(problem.model, causes.stack_of(error))
            error.__traceback__ = None  # It is in a cycle with frames that will hold the result.
            return failure
        return None if branches.ended else _CAUGHT if run.notes.caught else part
