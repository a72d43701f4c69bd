"""Tries some samples under vmap, and adds an aid after each failure while one may help."""

from contextlib import nullcontext
from dataclasses import replace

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
from batchrules._step.plan import MODES, NEW_GRAPHS, Notes, Plan
from batchrules._step.problem import LossError, ParameterWrite, Problem
from batchrules._step.workarounds.branches import Branches, Disagreement

Outcome = Part | Failure | None  # None if the branches have ended the run.

# A loop would not help with these. In doubt, it is run to find out.
_FINAL = (LossError, ParameterWrite, MemoryError, torch.OutOfMemoryError, Warning)
_CAUGHT = Failure(
    "It catches an error that is vmap's, or that only some samples raise.", lasting=False
)


class Attempts:
    """Remembers the aids that one mode of a model needs."""

    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self.plan = Plan()
        self._exhausted: Plan | None = None  # Those of the last run, if none had helped.
        self._kept: list[TensorWeakRef] = []  # Samples' tensors that a run has left behind.

    def run(
        self,
        problem: Problem,
        snapshot: Snapshot,
        rows: Rows,
        branches: Branches,
        target: vectorised.Target,
    ) -> tuple[Outcome, Notes]:
        plan = self.plan
        if self._exhausted:  # The next samples tend to fail as well, and need not climb again.
            plan = replace(self._exhausted, state=self._exhausted.state | plan.state)
        self._exhausted = None

        def one_run(target: vectorised.Target) -> tuple[Outcome, Notes]:
            branches.taken.clear()
            kept = [tensor for ref in self._kept if (tensor := ref()) is not None]
            run = vectorised.Run(problem, plan, branches, kept)
            try:
                return self._outcome(problem, run, rows, branches, target), run.notes
            finally:
                snapshot.restore()
                if (left := run.escapes.settle()) and problem.bounded:
                    self._kept = list(map(TensorWeakRef, left))

        def once() -> tuple[Outcome, Notes]:
            noise = TorchRandomState() if NEW_GRAPHS in plan.aids else None
            outcome, notes = one_run(target)
            begun = outcome.transaction if isinstance(outcome, Part) else None
            if not (noise and begun and begun.passes_done < begun.passes):
                return outcome, notes
            noise.rewind()
            return one_run(target._replace(begun=begun))

        while True:
            outcome, notes = once()
            if not isinstance(outcome, Failure):
                self.plan = replace(plan, aids=self.plan.aids | (plan.aids - MODES) | notes.used)
                return outcome, notes
            if notes.unequal:
                # Keeping only the draws that select equally many would skew them.
                notes.random_selection = once()[1].unequal != notes.unequal
                return outcome, notes
            tried, plan = plan, plan.after(notes)
            if plan == tried:
                self._exhausted = plan
                return outcome, notes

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
