"""Checks of random operators, whose values no loop can predict."""

from dataclasses import replace

import torch
from torch import Tensor

from ._batch import Batch
from ._case import Case
from ._compare import TOLERANCES, Mismatch, same_metadata
from ._execute import Skip, conditions, loop_or_skip, must_raise, reseed
from ._loop import LoopRaised, loop
from ._subject import Results, Subject, identical
from ._transforms import FORWARD, VJP

_TWINS = 32  # so many equal entries do not draw the same numbers by chance
_STEP = 1e-7  # of finite differences, in float64


def _run(batch: Batch, tensors: list[Tensor], seed: int) -> Results:
    """An extra argument carries the batch, so that all of the subject's may be shared."""
    function, case = batch.subject.pure(in_loop=False), batch.case
    whole = torch.vmap(
        lambda _, *tensors: function(*tensors), (0, *batch.in_dims[0]), randomness=case.randomness
    )
    reseed(seed)
    with conditions(case):
        return whole(torch.empty(case.sizes), *tensors)


def randomness(subject: Subject, case: Case) -> None:
    batch = Batch(subject, case)
    expected = loop_or_skip(batch, FORWARD)
    if case.randomness == "error":
        if case.sizes == (0,):
            raise Skip("an empty batch draws nothing")
        return must_raise(lambda: _run(batch, batch.tensors(), 0), 'randomness is "error"')

    got = _run(batch, batch.tensors(), 0)
    same_metadata(got, expected)
    again = _run(batch, batch.tensors(), 0)
    if not all(identical(got[name], again[name]) for name in got):
        raise Mismatch("one seed gives two results")
    if invariant := subject.sample.invariant:
        for i in range(case.sizes[0]):
            args, kwargs = subject.arguments(batch.sample((i,)))
            if not invariant([result[i] for result in got.values()], *args, **kwargs):
                raise Mismatch(f"the sample's invariant does not hold for entry {i}")
    _check_twins(Batch(subject, replace(case, sizes=(_TWINS,), position="first")))
    if case.sizes[0] > 1:
        _check_isolation(Batch(subject, case, poison=True), expected)


def _check_twins(batch: Batch) -> None:
    """Equal entries give equal results under "same", and only then."""
    pairs = zip(batch.sample((0,)), batch.levels, strict=True)
    twins = [torch.stack([tensor] * _TWINS) if levels else tensor for tensor, levels in pairs]
    results = _run(batch, twins, 0)
    equal = all(_rows_equal(result) for result in results.values())
    if equal != (batch.case.randomness == "same"):
        raise Mismatch(f"equal entries give {'equal' if equal else 'different'} results")
    reseeded = (_run(batch, twins, seed) for seed in range(1, _TWINS))
    if all(identical(results[name], other[name]) for other in reseeded for name in results):
        raise Mismatch("the results do not depend on the seed")


def _rows_equal(result: Tensor) -> bool:
    tolerance = TOLERANCES.get(result.dtype, 0.0)  # rows may take different vector lanes
    return torch.allclose(result, result[:1], tolerance, tolerance, equal_nan=True)


def _check_isolation(poisoned: Batch, clean: Results) -> None:
    try:
        loop(poisoned, FORWARD)
    except LoopRaised:
        return
    for name, result in _run(poisoned, poisoned.tensors(), 0).items():
        if torch.cat([result[:1], result[2:]]).isnan().any() and not clean[name].isnan().any():
            raise Mismatch(f"a NaN in one entry reaches {name} of another")


def gradient_follows_draws(subject: Subject, case: Case) -> None:
    """In vmap(vjp), each entry's gradient is the slope of its output, given the same seed."""
    batch = Batch(subject, case, VJP.vectors(subject, case))
    loop_or_skip(batch, VJP)
    function = batch.vmap(VJP.build(subject.pure(in_loop=False), subject, case))
    tensors, count = batch.tensors(), len(subject.specs)
    directions = {i: torch.randn_like(tensors[i]) for i in case.wrt}

    def at(step: float) -> Results:
        moved = [t + step * directions[i] if i in directions else t for i, t in enumerate(tensors)]
        reseed()
        with conditions(case):
            return function(*moved)

    def dot(rows: Tensor, i: int, tensor: Tensor) -> Tensor:
        return (rows * batch.batch_first(i, tensor)).reshape(len(rows), -1).sum(1)

    here, ahead, behind = at(0.0), at(_STEP), at(-_STEP)
    claimed = sum(dot(here[f"gradient {i}"], i, direction) for i, direction in directions.items())
    measured = sum(
        dot((ahead[name] - behind[name]) / (2 * _STEP), i, tensors[i])
        for i, name in enumerate(subject.cotangents, count)
    )
    if not torch.allclose(torch.as_tensor(claimed), torch.as_tensor(measured), 1e-5, 1e-5):
        raise Mismatch(f"the gradients give the slopes {claimed}, the outputs {measured}")
