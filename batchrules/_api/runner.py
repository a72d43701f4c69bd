"""What `per_sample_grad` and its kin share: checks, the threads' turns, and warnings."""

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
from batchrules._plan.scheduler import Job, Scheduler
from batchrules._sharding import shards, units
from batchrules._step.batch import Batch
from batchrules._step.problem import Problem
from batchrules._step.workarounds import overrides

_OPACUS_HOOKS = (
    "the model carries Opacus's hooks, which would store every sample's gradient once more. Take "
    "PrivacyEngine from batchrules.opacus, or remove them with to_standard_module()."
)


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
        ):
            model, batch = Model(self._model, name, deep=private), Batch(args, kwargs, name)
            options = {**self._options, "may_write_parameters": not private, "bounded": private}
            options["sharded"] = private and bool((own := shards.current()) and own.wholes)
            with overrides.applied(model):
                yield Problem(name, model, self._loss, batch, **options), Snapshot(model)

    @contextmanager
    def job(self, args: Any, kwargs: Any) -> Iterator[Job]:
        with self.prepared(args, kwargs) as (problem, snapshot):
            model = problem.model
            unsplit = problem.batch.unsplit(self._private)
            doubts = [unsplit, _OPACUS_HOOKS if model.has_opacus_hooks() else None]
            for doubt in filter(None, doubts):
                if self._private:
                    raise ValueError(f"{self._name}: {doubt}")
                self._warn(doubt, f": {doubt}")

            job = self.scheduler.start(problem, snapshot)
            yield job
            undone = self.scheduler.undone
            if self._private:
                job.expect_nothing_carried()
                undone = undone - overrides.advance_state(model)
            else:  # Under a bound, a batch's own data must not decide whether the call fails.
                job.expect_parameters()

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
