"""What the tests of the compiled step share."""

import warnings

import pytest
import torch
from per_sample import assert_same

from batchrules import clipped_grad


@pytest.fixture
def graphs(monkeypatch):
    """Each traced step runs as it is, since Inductor takes seconds. They are listed here."""
    from batchrules._compat import _compiler

    found = []
    monkeypatch.setattr(
        _compiler, "compiled", lambda graph, *_: found.append(graph) or graph.forward
    )
    return found


def compiled(model, loss, max_norm=0.5, **options):
    return clipped_grad(model, loss, max_norm, compile=True, strict=True, **options)


def assert_as_eager(found, model, loss, *args, max_norm=0.5, tolerance=1e-4, options=(), **kwargs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        eager = clipped_grad(model, loss, max_norm, compile=False, **dict(options))(*args, **kwargs)
    assert_same(found.sum, eager.sum, tolerance)
    close = {"rtol": 10 * tolerance, "atol": tolerance, "equal_nan": True}
    torch.testing.assert_close(
        (found.norms, found.losses, found.aux), (eager.norms, eager.losses, eager.aux), **close
    )
    assert found.sensitivity == eager.sensitivity
