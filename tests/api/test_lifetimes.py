"""A call leaves no tensor to the garbage collector, which may not run for many steps."""

import gc
import weakref

import pytest
import torch
from torch import Tensor, nn

from batchrules import clipped_grad, lazy_grad, per_sample_grad

pytestmark = pytest.mark.filterwarnings("ignore:.* runs a loop")

ROUTES = {
    "vmap": lambda y, x: y.square().sum(),
    "branch": lambda y, x: y.sum() if x.sum() > 0 else y.square().sum(),
    "item": lambda y, x: y.sum() * x.sum().item(),
    "ragged": lambda y, x: y[x[..., 0] > 0].sum(),
    "loop": lambda y, x: y.sum() * len(x.unique()),
}


def reduced(model, loss):
    gradients_of = lazy_grad(model, loss)

    def call(batch):
        g = gradients_of(batch)
        queries = {name: value[None] for name, value in g.sum().items()}
        return g.norms(), g.sum_of_squares(), g.dot(queries), g.gram(), g.project(8), g.dense()

    return call


def grouped(model, loss):
    clipped = clipped_grad(model, loss, 1.0, chunk_size=3, group_by="user")
    return lambda batch: clipped(batch, user=torch.tensor([0, 0, 0, 0, 1, 1, 2, 3]))


ENTRIES = {
    "stored": per_sample_grad,
    "lazy": reduced,
    "clipped": lambda model, loss: clipped_grad(model, loss, 1.0),
    "grouped": grouped,
}


def tensors_in_cycles():
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        gc.collect(0)  # With the collector off, all that is new is in the first generation.
        return [each.shape for each in gc.garbage if issubclass(type(each), Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("entry", ENTRIES)
def test_a_call_needs_no_garbage_collector(entry, route, no_collector):
    model = nn.Sequential(nn.Linear(30, 40), nn.Tanh(), nn.Linear(40, 3))
    call = ENTRIES[entry](model, lambda model, batch: ROUTES[route](model(*batch), *batch))
    gc.collect(0)
    for _ in range(2):  # The first call also checks a sample by ordinary autograd.
        batch = (torch.randn(8, 5, 30),)
        watched = weakref.ref(batch[0])
        call(batch)
        del batch
        assert watched() is None
        assert not tensors_in_cycles()
