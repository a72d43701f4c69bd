"""Checks that compare values with the loop's."""

from collections.abc import Callable

import torch
from torch import Tensor

from ._batch import Batch
from ._case import Case
from ._compare import agree, unchanged
from ._execute import (
    SetAside,
    Skip,
    conditions,
    is_rejection,
    loop_or_skip,
    loop_raises,
    must_raise,
)
from ._loop import BadValues, LoopRaised, loop
from ._subject import Results, Subject, identical
from ._transforms import FORWARD, VJP, Differentiate, Transform, gradients, matching, restrict


def _compare(
    batch: Batch,
    transform: Transform,
    run: Callable[[], Results],
    finish: Callable[[Results], Results] = lambda results: results,
) -> None:
    """`run` gives what the loop over `transform` gives after `finish`."""
    try:
        expected = finish(loop(batch, transform))
    except LoopRaised as raised:
        # An empty loop rejects nothing, and a derivative that PyTorch lacks may exist here.
        if transform is not FORWARD or raised.unimplemented or 0 in batch.case.sizes:
            raise loop_raises(raised.__cause__) from raised
        if isinstance(raised, BadValues):
            raise SetAside("bad values may end this process's use of the GPU") from raised
        with conditions(batch.case):
            return must_raise(run, f"the loop raises: {raised.__cause__}")
    with conditions(batch.case):
        got = run()
    precise = lambda seed: finish(loop(batch, transform, seed))
    agree(got, expected, precise, batch.dtypes, batch.subject.sample.tolerances)


def forward(subject: Subject, case: Case) -> None:
    """Plain vmap on the caller's own tensors, so that writes to them are seen."""
    batch = Batch(subject, case)
    tensors = batch.tensors()
    originals = [tensor.clone() for tensor in tensors]

    def run() -> Results:
        results = batch.vmap(subject.flat(in_loop=False))(*tensors)
        for i, tensor in enumerate(tensors):
            if i not in subject.mutated:
                unchanged(f"argument {i}", tensor, originals[i])
            elif batch.levels[i]:
                results[f"argument {i}"] = batch.batch_first(i, tensor)
            else:
                results[f"argument {i}"] = tensor.expand(*case.sizes, *tensor.shape)
        return results

    shared = [i for i in subject.mutated if not batch.levels[i]]
    if not shared:
        return _compare(batch, FORWARD, run)

    # All entries write to one tensor. vmap may refuse, and must if they write different values.
    try:
        written = [loop(batch, FORWARD)[f"argument {i}"] for i in shared]
    except LoopRaised:
        return _compare(batch, FORWARD, run)
    if not all(identical(w, w[:1].expand_as(w)) for w in written):
        with conditions(case):
            return must_raise(run, "the entries write different values to a shared argument")
    if case.sizes == (0,):
        raise Skip("an empty batch writes nothing to a shared argument")
    try:
        _compare(batch, FORWARD, run)
    except RuntimeError as error:
        if not is_rejection(error):
            raise


def mapped(transform: Transform, subject: Subject, case: Case) -> None:
    """vmap, or vmap of vmap, around a transform."""
    batch = Batch(subject, case, transform.vectors(subject, case))
    function = transform.build(subject.pure(in_loop=False), subject, case)
    _compare(batch, transform, lambda: batch.vmap(function)(*batch.tensors()))


def isolated(transform: Transform, subject: Subject, case: Case) -> None:
    """Entry 1 holds NaNs. The others must not notice."""
    batch = Batch(subject, case, transform.vectors(subject, case), poison=True)
    function = transform.build(subject.pure(in_loop=False), subject, case)

    def others(results: Results) -> Results:
        return {name: torch.cat([result[:1], result[2:]]) for name, result in results.items()}

    loop_or_skip(batch, transform)
    _compare(batch, transform, lambda: others(batch.vmap(function)(*batch.tensors())), others)


def through_vmap(differentiate: Differentiate, subject: Subject, case: Case) -> None:
    """The derivative of the whole vmap. A shared argument gets the sum over the entries."""
    batch = Batch(subject, case, VJP.vectors(subject, case))
    count = len(subject.specs)

    def run() -> Results:
        dims = batch.in_dims[0][:count]
        whole = torch.vmap(subject.pure(in_loop=False), dims, randomness=case.randomness)
        function, primals, vectors = restrict(whole, subject, case, batch.tensors())
        results, pull_back = differentiate(function, primals)
        vectors = [batch.batch_first(count + i, vector) for i, vector in enumerate(vectors)]
        found = zip(case.wrt, pull_back(matching(results, vectors)), strict=True)
        return results | gradients(case, [batch.batch_first(i, g) for i, g in found])

    def summed(results: Results) -> Results:
        shared = [f"gradient {i}" for i in case.wrt if not batch.levels[i]]
        return results | {name: results[name].sum(0) for name in shared}

    _compare(batch, VJP, run, summed)


def cotangents_alone(differentiate: Differentiate, subject: Subject, case: Case) -> None:
    """As in jacrev: the forward pass runs once, outside vmap."""
    batch = Batch(subject, case, VJP.vectors(subject, case))

    def run() -> Results:
        # Eager backward kernels would see these tensors, and some misread strided ones.
        count = len(subject.specs)
        tensors = batch.sample((0,))[:count] + batch.tensors()[count:]
        function, primals, vectors = restrict(subject.pure(in_loop=False), subject, case, tensors)
        results, pull_back = differentiate(function, primals)

        def one(*vectors: Tensor) -> Results:
            return results | gradients(case, pull_back(matching(results, vectors)))

        return torch.vmap(one, batch.in_dims[0][count:])(*vectors)

    _compare(batch, VJP, run)
