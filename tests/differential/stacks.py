"""Random stacks of transforms.

A job is a function of tensors with one result, and its arguments. `build(program, mapper)` gives
that function for one form of the program, with vmap or a loop as the mapper. Each transform makes a
job of a job.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.func import grad, jvp, vjp

from .programs import strided


@dataclass(frozen=True)
class Job:
    build: Callable
    arguments: tuple
    result: torch.Size  # Its shape.
    name: str = "program"


def loop(function, in_dims):
    def run(*args):
        size = next(arg.shape[dim] for arg, dim in zip(args, in_dims) if dim is not None)
        entry = lambda i: [a if d is None else a.select(d, i) for a, d in zip(args, in_dims)]
        return torch.stack([function(*entry(i)) for i in range(size)])

    return run


def joined(tensors):
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def some(random, job):
    """Positions of arguments: often the input alone, the latest one alone, or all."""
    every = list(range(len(job.arguments)))
    subset = sorted(random.sample(every, random.randint(1, len(every))))
    return random.choice([[0], every[-1:], every, subset, subset])


def partial(function, args, chosen):
    """The function of the chosen arguments, and those."""

    def of_chosen(*values):
        given = dict(zip(chosen, values))
        return function(*(given.get(i, arg) for i, arg in enumerate(args)))

    return of_chosen, tuple(args[i] for i in chosen)


def noise(job, shape):
    return torch.randn(shape).to(job.arguments[0].dtype)


def vmapped(random, job):
    chosen, size = some(random, job), random.choice([1, 2, 2, 3])
    arguments, dims = list(job.arguments), [None] * len(job.arguments)
    for i in chosen:
        entries = [arguments[i] * (1 - torch.rand_like(arguments[i]) / 2) for _ in range(size)]
        dims[i] = random.choice([0, 0, 0, arguments[i].dim()])
        arguments[i] = strided(torch.stack(entries, dims[i]), random.choice([None] * 5 + ["gaps"]))
    build = lambda program, mapper: mapper(job.build(program, mapper), tuple(dims))
    return Job(build, tuple(arguments), (size, *job.result), f"vmap({job.name}, {dims})")


def derivative(name, formula, more=lambda job, chosen: [], lanes=(), forward=False):
    """A transform, from formula(function, chosen arguments, further arguments, mapper)."""

    def transform(random, job):
        chosen, count = some(random, job), len(job.arguments)

        def build(program, mapper):
            inner = job.build(program, mapper)
            return lambda *args: formula(
                *partial(inner, args[:count], chosen), args[count:], mapper
            )

        further = [noise(job, (*lanes, *shape)) for shape in more(job, chosen)]
        size = sum(job.arguments[i].numel() for i in chosen)
        result = job.result if forward else (*lanes, size)
        return Job(build, (*job.arguments, *further), result, f"{name}({job.name}, {chosen})")

    return transform


def cotangent(job, chosen):
    return [job.result]


def tangents(job, chosen):
    return [job.arguments[i].shape for i in chosen]


def by_grad(f, primals, _, mapper):
    return joined(grad(lambda args: f(*args).sin().sum())(primals))


def by_vjp(f, primals, seeds, mapper):
    return joined(vjp(f, *primals)[1](*seeds))


def by_jvp(f, primals, directions, mapper):
    # A dual tensor cannot be made of memory that overlaps.
    return jvp(f, tuple(primal.clone() for primal in primals), directions)[1]


def by_mapped_vjp(f, primals, seeds, mapper):
    """As in jacrev: the backward pass runs after the transform that recorded it has ended."""
    pull_back = vjp(f, *primals)[1]
    return mapper(lambda seed: joined(pull_back(seed)), (0,))(*seeds)


def by_two_backward_passes(f, primals, directions, mapper):
    """Forward mode from ordinary autograd, inside a grad whose graph is not retained."""

    def pushed(args, weight):
        y = f(*args)
        seed = torch.ones_like(y) + args[0].sum() * 0
        options = {"create_graph": True, "retain_graph": False, "materialize_grads": True}
        pulled = torch.autograd.grad(y, args, seed, **options)
        return (torch.autograd.grad(pulled, seed, directions)[0] * weight).sum()

    return grad(pushed, 1)(primals, torch.zeros_like(f(*primals)))


def leaves(primals):
    return [each if each.requires_grad else each.detach().requires_grad_() for each in primals]


def tied(result, primals):
    """A derivative need not be in the graph of an argument on which it does not depend."""
    return result + 0 * sum(each.sum() for each in primals)


def by_backward(f, primals, seeds, mapper):
    recorded, primals = any(each.requires_grad for each in (*primals, *seeds)), leaves(primals)
    options = {"create_graph": recorded, "materialize_grads": True}
    return joined(torch.autograd.grad(tied(f(*primals), primals), primals, seeds, **options))


def by_batched_backward(f, primals, seeds, mapper):
    """Cotangents through a graph that ran outside their vmap: torch.func's, or autograd's own."""
    primals = leaves(primals)
    y, options = tied(f(*primals), primals), {"retain_graph": True}
    if mapper is torch.vmap and y.numel() % 2:
        grads = torch.autograd.grad(y, primals, seeds, is_grads_batched=True)
        return torch.cat([each.reshape(len(each), -1) for each in grads], 1)
    return mapper(lambda seed: joined(torch.autograd.grad(y, primals, seed, **options)), (0,))(
        *seeds
    )


GRAD, VJP = derivative("grad", by_grad), derivative("vjp", by_vjp, cotangent)
JVP = derivative("jvp", by_jvp, tangents, forward=True)
MAPPED_VJP = derivative("mapped_vjp", by_mapped_vjp, cotangent, lanes=(2,))
TWO_PASSES = derivative("two_passes", by_two_backward_passes, tangents, forward=True)
BACKWARD = derivative("backward", by_backward, cotangent)
BATCHED_BACKWARD = derivative("batched_backward", by_batched_backward, cotangent, lanes=(2,))


def stacked(random, program):
    """Up to two vmaps and three derivatives. Ordinary autograd cannot start inside a transform."""
    job = Job(lambda program, mapper: program, tuple(program.arguments), tuple(program.shape))
    outer = random.choice([[], [], [], [BACKWARD], [BACKWARD], [BATCHED_BACKWARD], [BACKWARD] * 2])
    count = min(random.choice([0, 1, 1, 1, 2, 2, 3]), 3 - len(outer))
    inner = random.choices([GRAD, VJP, JVP, MAPPED_VJP, TWO_PASSES], [4, 2, 4, 1, 1], k=count)
    inner += [vmapped] * random.choice([0, 1, 1, 1, 2])
    random.shuffle(inner)
    for transform in inner + outer:
        job = transform(random, job)
    return job
