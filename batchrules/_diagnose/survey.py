"""Finds every obstacle in one pass.

Under vmap the first obstacle would hide the rest. So the model runs on ordinary tensors, and each
PyTorch call that it makes is tried under vmap on its own.
"""

import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.weak import WeakIdKeyDictionary

from batchrules._api.stored import Stored
from batchrules._compat import _torch
from batchrules._diagnose.report import Obstacle
from batchrules._fallback.loop import Loop
from batchrules._isolation import interrupts
from batchrules._isolation.model import Model
from batchrules._isolation.random_state import PythonRandomState, TorchRandomState
from batchrules._isolation.snapshot import Snapshot
from batchrules._plan import causes
from batchrules._step import vectorised
from batchrules._step.batch import Batch
from batchrules._step.plan import MODES, Plan
from batchrules._step.problem import Problem
from batchrules._step.workarounds import padding
from batchrules._step.workarounds.branches import Branches
from batchrules._step.workarounds.scratch import is_new, tensors_in

# What a tensor is under vmap. per_sample_grad can turn a scratch tensor into a sample's own.
_SHARED, _SCRATCH, _OWN = range(3)
_ESCAPES = (Tensor.numpy, Tensor.__array__)


class _Trial(NamedTuple):
    error: str | None
    values: list[str]  # What the call's branches were told.
    counts: Sequence[int] = ()  # The sizes of its selections.


@dataclass
class _Site:
    """One function, called from one line of one module."""

    function: str
    place: causes.Place
    owner: Any  # The autograd.Function in whose forward it is, if any.
    error: str | None = None
    writes_scratch: bool = False
    values: dict[int, list[str]] = field(default_factory=dict)  # By sample.
    counts: dict[int, list[int]] = field(default_factory=dict)  # By sample.
    tried: set[Any] = field(default_factory=set)


@contextmanager
def _outside_checkpoints() -> Iterator[None]:
    """A checkpoint around a trial would take the trial's operators for the model's own."""
    with saved_tensors_hooks(Tensor.detach, lambda tensor: tensor), _torch.without_dispatch_modes():
        yield


def _forward_methods(base: Any) -> dict[CodeType, Any]:
    """Each autograd.Function by the code of its forward, which is how the stack shows it."""
    found = {}
    for function in base.__subclasses__():
        if code := getattr(inspect.unwrap(function.forward), "__code__", None):
            found[code] = function
        found = _forward_methods(function) | found
    return found


class Survey(TorchFunctionMode):
    def __init__(self, problem: Problem, snapshot: Snapshot) -> None:
        super().__init__()
        self._loop = Loop(problem, snapshot)
        self._loop.copy_all()
        self._problem = problem
        self._kinds = WeakIdKeyDictionary()
        self._sites: dict[Any, _Site] = {}
        self._forwards = _forward_methods(torch.autograd.Function)
        self._row = 0
        self._escaped = False  # Whether sample data has left PyTorch, and may come back.

    def visit(self, row: int) -> None:
        """Runs the forward pass of one sample."""
        problem, model = self._problem, self._problem.model
        self._row, self._escaped = row, False

        def forward(sample: list[Tensor]) -> None:
            self._mark([*model.parameters, *model.frozen.values()], _SHARED)
            self._mark(list(model.state.values()), _SCRATCH)
            self._mark(sample, _OWN)
            with self, padding.unread(lambda tensor: self._kind(tensor) == _OWN):
                problem.evaluate(sample)

        self._loop.run(row, forward)

    def obstacles(self) -> list[Obstacle]:
        found = (_obstacle(site) for site in self._sites.values())
        return list(filter(None, found))

    def _kind(self, tensor: Tensor) -> int:
        return int(self._kinds.get(_torch.base_of(tensor), _OWN if self._escaped else _SHARED))

    def _mark(self, tensors: list[Tensor], kind: int) -> None:
        for owner in map(_torch.base_of, tensors):
            self._kinds[owner] = max(kind, self._kinds.get(owner, _SHARED))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        inputs = tensors_in((args, kwargs))
        own = any(self._kind(tensor) == _OWN for tensor in inputs)
        # A trial has neither the model's graph nor the model's own transforms.
        alone = func is not torch.autograd.grad and _torch.current_level() == 0
        if alone and getattr(func, "__name__", "") != "__get__":
            self._examine(func, args, kwargs)
        before = None if own else TorchRandomState()
        versions = [_torch.version_of(tensor) for tensor in inputs]
        result = func(*args, **kwargs)

        written = [t for t, version in zip(inputs, versions) if _torch.version_of(t) != version]
        if before is None or before.was_drawn():
            self._mark([*written, *tensors_in(result)], _OWN)
        else:
            self._mark([t for t in tensors_in(result) if is_new(t, func, inputs)], _SCRATCH)
        self._escaped |= own and func in _ESCAPES
        return result

    def _examine(self, func: Callable[..., Any], args: Any, kwargs: Any) -> None:
        stack = list(traceback.walk_stack(inspect.currentframe()))
        model, owner = self._problem.model, None
        for frame, _ in reversed(stack):
            function = self._forwards.get(frame.f_code)
            if function and function is not CheckpointFunction:
                if function.vmap is not torch.autograd.Function.vmap:
                    return
                owner = function

        place = causes.place(model, stack)
        name = getattr(func, "__name__", str(func))
        site = self._sites.setdefault((name, place), _Site(name, place, owner))
        inputs = tensors_in((args, kwargs))
        form = tuple((self._kind(t), t.dtype, t.dim(), t.requires_grad) for t in inputs)
        if site.error or not inputs or (form in site.tried and not site.values and not site.counts):
            return
        site.tried.add(form)

        trial = self._try(func, args, kwargs, _OWN)
        if trial.error and any(self._kind(tensor) == _SCRATCH for tensor in inputs):
            trial = self._try(func, args, kwargs, _SCRATCH)
            site.writes_scratch = trial.error is None
        site.error = trial.error
        if trial.values:
            site.values.setdefault(self._row, []).extend(trial.values)
        if trial.counts:
            site.counts.setdefault(self._row, []).extend(trial.counts)

    def _try(self, func: Callable[..., Any], args: Any, kwargs: Any, batched_from: int) -> _Trial:
        """Runs one call, and its derivative, on two copies of the sample."""
        grad_mode = torch.is_grad_enabled()
        inputs = {id(tensor): tensor for tensor in tensors_in((args, kwargs))}
        batched = {
            key: tensor.detach().expand(2, *tensor.shape).clone()
            for key, tensor in inputs.items()
            if self._kind(tensor) >= batched_from
        }
        holder = nn.ParameterList([torch.ones(())])

        def loss(holder: nn.ParameterList, batched: dict[int, Tensor], _: Tensor) -> Tensor:
            copies = {}
            for key, tensor in inputs.items():
                value = batched[key][0] if key in batched else tensor.detach()
                copies[key] = value * holder[0] if tensor.requires_grad else value.clone()
            call = _torch.pytree.tree_map_only(
                Tensor, lambda t: copies[id(t)].to(t.dtype), (args, kwargs)
            )
            with torch.set_grad_enabled(grad_mode):
                outputs = tensors_in(func(*call[0], **call[1]))
            terms = (output.sum().real.float().cpu() for output in outputs if output.requires_grad)
            return sum(terms, holder[0])

        name = self._problem.name
        problem = Problem(
            name, Model(holder, name), loss, Batch((batched, torch.zeros(2)), {}, name)
        )
        branches = Branches(splits=False)
        run = vectorised.Run(problem, Plan(MODES), branches)
        try:
            with (
                interrupts.held(),
                PythonRandomState(None).forked(),
                torch.enable_grad(),
                _outside_checkpoints(),
            ):
                run.part(range(2), vectorised.Target(Stored(problem.model.parameters, 2)))
        except Exception as error:
            return _Trial(causes.first_line(error), [])
        if run.notes.seen.loops:
            return _Trial(causes.no_rule(run.notes.seen.loops[0]), [])
        return _Trial(None, branches.taken, run.notes.counts)


def _obstacle(site: _Site) -> Obstacle | None:
    found = _bare_obstacle(site)
    if found and site.owner:
        return replace(found, what=causes.inside(site.owner, found.what))
    return found


def _bare_obstacle(site: _Site) -> Obstacle | None:
    if site.error:
        what = f"{site.function}: {site.error}"
        return Obstacle(what, *site.place, "loop", causes.remedy_for(site.error))
    if site.counts:
        what = f"{site.function} has a dynamic shape, as it selects by value"
        if len(set(map(tuple, site.counts.values()))) > 1:
            return Obstacle(what, *site.place, "loop", causes.SELECTION_REMEDY)
        return Obstacle(
            f"{what} (among {len(site.counts)} samples, the sizes agree so far)",
            *site.place,
            "none",
            f"per_sample_grad loops only if the sizes differ. {causes.SELECTION_REMEDY}",
        )
    if site.values:
        parts = len(set(map(tuple, site.values.values())))
        seen = f"{parts} different outcomes" if parts > 1 else "they agree so far"
        return Obstacle(
            f"a branch on values in {site.function} (among {len(site.values)} samples, {seen})",
            *site.place,
            "split",
            "Samples that differ run in separate parts. To keep them together, compute with "
            "torch.where or a mask, or batch alike samples.",
        )
    if site.writes_scratch:
        return Obstacle(
            f"{site.function} writes to a buffer or a new tensor that all samples share",
            *site.place,
            "none",
            "per_sample_grad gives each sample a copy. For a bare vmap, compute out of place.",
        )
    return None
