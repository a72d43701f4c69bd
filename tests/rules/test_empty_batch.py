"""A batch of no samples, as Poisson sampling draws, gives empty results of the right shapes."""

import pytest
import torch
from common_layers import LAYERS, build, gradient
from torch.utils._pytree import tree_leaves, tree_map

import batchrules


def none_of(tree):
    return tree_map(lambda tensor: tensor.new_empty(0, *tensor.shape), tree)


@pytest.mark.parametrize("empty", ["samples", "models"])
@pytest.mark.parametrize("transform", [lambda f: f, gradient], ids=["forward", "gradient"])
@pytest.mark.parametrize("name", LAYERS)
def test_shapes_and_dtypes(name, transform, empty):
    forward, parameters, batch = build(name, 1)
    function, inputs = transform(forward), [tensor[0] for tensor in batch]
    with batchrules.disabled():
        expected = none_of(function(parameters, *inputs))
    with batchrules.strict():
        if empty == "samples":
            got = torch.vmap(lambda inputs: function(parameters, *inputs))(none_of(inputs))
        else:
            ensemble = torch.vmap(lambda parameters, _: function(parameters, *inputs))
            got = ensemble(none_of(parameters), torch.empty(0))
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("name", [name for name in LAYERS if build(name, 0)[1]])
def test_ordinary_backward_gives_zero_gradients(name):
    forward, parameters, inputs = build(name, 0)
    leaves = [parameter.requires_grad_() for parameter in parameters.values()]
    with batchrules.strict():
        outputs = torch.vmap(lambda inputs: forward(parameters, *inputs))(inputs)
        gradients = torch.autograd.grad(tree_leaves(outputs)[0].sum(), leaves)
    torch.testing.assert_close(gradients, [torch.zeros_like(leaf) for leaf in leaves])


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod])
def test_no_integer_is_divided_by_zero(divide):
    none = torch.empty(0, 4, dtype=torch.long)
    torch.testing.assert_close(torch.vmap(divide)(none, none), none)


def test_a_tensor_that_is_written_in_place_depends_on_what_is_written():
    source = torch.empty(0, 4, requires_grad=True)
    written = torch.vmap(lambda target, source: target.clone().copy_(source))
    (found,) = torch.autograd.grad(written(torch.empty(0, 4), source).sum(), source)
    assert found.shape == (0, 4)
