"""Each sample gets its own rows of a container, and no way back to the whole batch."""

import collections
import dataclasses
from collections.abc import MutableMapping

import pytest
import torch
from per_sample import assert_same, loop_gradients, output_loss
from reductions import clipped_sum
from tensordict import (
    NonTensorData,
    NonTensorStack,
    TensorClass,
    TensorDict,
    TensorDictParams,
    UnbatchedTensor,
    lazy_stack,
    tensorclass,
)
from torch import nn
from torch.utils import _pytree

from batchrules import clipped_grad, per_sample_grad, split_by_value


@tensorclass
class Rows:
    x: torch.Tensor
    mode: str = "train"
    missing: torch.Tensor | None = None


class Nested(TensorClass):
    inner: Rows


@dataclasses.dataclass
class Aliased:
    x: torch.Tensor

    def __post_init__(self):
        self.views = {"first": [self.x]}


class Store(MutableMapping):
    """Its shallow copy shares the dict that holds the entries."""

    __slots__ = "extra", "store"

    def __init__(self, extra=None, **entries):
        self.store, self.extra = entries, extra

    def __getitem__(self, key):
        return self.store[key]

    def __setitem__(self, key, value):
        self.store[key] = value

    def __delitem__(self, key):
        del self.store[key]

    def __iter__(self):
        return iter(self.store)

    def __len__(self):
        return len(self.store)


class Attributes(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


class Node:
    def __init__(self, x, kept):
        self.x, self.kept = x, kept


_pytree.register_pytree_node(Node, lambda it: ([it.x], it.kept), lambda x, kept: Node(*x, kept))


def rows_of(x):
    return Rows(x=x, batch_size=[len(x)])


def dict_of(x, **others):
    return TensorDict(x=x, **others, batch_size=[len(x)])


def unbatched_scale(x):
    return dict_of(x / 2, scale=UnbatchedTensor(torch.full((4,), 2.0)))


# How to pack x [4, 4], and how a loss gets it back.
CONTAINERS = {
    "tensorclass": (rows_of, lambda it: it.to("cpu").x if it.mode == "train" else None),
    "tensorclass in a tensorclass": (
        lambda x: Nested(inner=rows_of(x), batch_size=[len(x)]),
        lambda it: it.clone().inner[0].x[None],
    ),
    "stack of tensorclasses": (lambda x: lazy_stack(list(rows_of(x))), lambda it: it.clone().x),
    "lazy stack": (lambda x: lazy_stack(list(dict_of(x))), lambda it: it["x"]),
    "lazy stack along columns": (
        lambda x: lazy_stack([dict_of(column) for column in x.T], 1),
        lambda it: it["x"],
    ),
    "unbatched entry": (unbatched_scale, lambda it: it["x"] * it["scale"]),
    "product with an unbatched entry": (
        lambda x: [x / 2 * unbatched_scale(x)["scale"]],
        lambda it: it[0],
    ),
    "shared text": (lambda x: dict_of(x, mode="x"), lambda it: it[it["mode"]]),
    "no batch size": (lambda x: TensorDict(x=x), lambda it: it["x"]),
    "named dims": (
        lambda x: TensorDict(x=x, batch_size=[4, 4], names=["rows", "columns"]).lock_(),
        lambda it: it["x"].transpose(0, it.names.index("rows")),
    ),
    "parameters": (lambda x: TensorDictParams(dict_of(x), no_convert=True), lambda it: it["x"]),
    "alias of a field": (Aliased, lambda it: it.views["first"][0]),
    "mapping around a dict": (lambda x: Store(x=x), lambda it: it["x"]),
    "alias in a slot": (lambda x: Store(x, x=x), lambda it: it.extra),
    "dict of attributes": (lambda x: Attributes(x=x), lambda it: it.x),
    "chain": (lambda x: collections.ChainMap({}, {"x": x}), lambda it: it.parents["x"]),
    "pytree node": (lambda x: Node(x, "x"), lambda it: it.x),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_sample_gets_its_own_rows(name):
    pack, unpack = CONTAINERS[name]
    model, x = nn.Linear(4, 3), torch.randn(4, 4)
    batch, expected = pack(x), loop_gradients(model, output_loss, x)
    loss = lambda model, rows: output_loss(model, unpack(rows))
    assert_same(per_sample_grad(model, loss, strict=True)(batch), expected)
    assert_same(clipped_grad(model, loss, 1.0, chunk_size=3)(batch).sum, clipped_sum(expected, 1.0))
    assert torch.equal(unpack(batch), unpack(pack(x)))


REFUSED = {
    "texts": lambda x: dict_of(x, texts=NonTensorStack(*"abcd")),
    "tensor as a Python object": lambda x: dict_of(x, all=NonTensorData(x + 1, batch_size=[4])),
    "ragged stack": lambda x: lazy_stack([TensorDict(x=x[0, :n]) for n in (2, 3)]),
    "stack with other keys": lambda x: lazy_stack([TensorDict(x=x), TensorDict(x=x, y=x)]),
    "tensor in a slot": lambda x: Store(x + 1, x=x),
    "labels in a slot": lambda x: Store(x[:, 0].tolist(), x=x),
    "context of a pytree node": lambda x: Node(x, x + 1),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_has_no_rows_to_take_is_refused(name):
    clipped = clipped_grad(nn.Linear(4, 3), lambda model, _: model.bias.sum(), 1.0)
    with pytest.raises(ValueError, match=r"clipped_grad: args\[0\].*(Pad them|capture it)"):
        clipped(REFUSED[name](torch.randn(4, 4)))


def test_a_tensor_that_is_held_as_a_python_object_is_shared():
    model, x, scale = nn.Linear(4, 3), torch.randn(4, 4), torch.arange(4.0)
    batch = dict_of(x, scale=NonTensorData(scale, batch_size=[4]))
    found = per_sample_grad(model, lambda m, rows: output_loss(m, rows["x"] * rows["scale"]))(batch)
    assert_same(found, loop_gradients(model, output_loss, x * scale))


def test_under_a_bound_an_attribute_that_may_hold_anything_is_withheld():
    model, x = nn.Linear(4, 3), torch.randn(4, 4)
    batch = Store([lambda: x] * 4, x=x)
    ignoring = lambda model, rows: output_loss(model, rows["x"])
    reading = lambda model, rows: output_loss(model, rows["x"] - rows.extra[0]().mean())
    expected = clipped_sum(loop_gradients(model, output_loss, x), 1.0)
    assert_same(clipped_grad(model, ignoring, 1.0)(batch).sum, expected)
    with pytest.raises(ValueError, match=r"args\[0\].extra\[0\] is a function, which may hold"):
        clipped_grad(model, reading, 1.0)(batch)
    expected = loop_gradients(model, output_loss, x - x.mean())
    assert_same(per_sample_grad(model, reading)(batch), expected)


@pytest.mark.parametrize("pack", [dict_of, rows_of, lambda x: lazy_stack(list(dict_of(x)))])
def test_split_by_value_takes_and_returns_collections(pack):
    def absolute(row):
        x = row.get("x")
        return TensorDict(y=x if x > 0 else -x)

    x = torch.tensor([1.0, -2.0, 3.0, -4.0])
    with split_by_value():
        assert torch.equal(torch.vmap(absolute)(pack(x))["y"], x.abs())


def test_split_by_value_leaves_an_unbatched_tensor_whole():
    x = torch.tensor([[1.0] * 4, [-2.0] * 4, [3.0] * 4, [-4.0] * 4])
    batch = unbatched_scale(x)
    mean = lambda scale: scale.sum().item() / 4
    scaled = lambda row, scale: row["x"] * (mean(row["scale"]) if row["x"][0] > 0 else -mean(scale))
    with split_by_value():
        assert torch.equal(torch.vmap(scaled)(batch, batch["scale"]), x.abs())


def test_split_by_value_writes_to_a_tensordict_that_is_mapped_along_its_second_dim():
    def double(row):
        return row["x"].mul_(2) if row["x"].sum() > 0 else row["x"]

    x = torch.tensor([[1.0, -2.0, 3.0]])
    with split_by_value():
        found = torch.vmap(double, 1, -1)(TensorDict(x=x, batch_size=[1, 3]))
    assert found.tolist() == x.tolist() == [[2, -2, 6]]
