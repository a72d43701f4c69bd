"""`cond`, `switch`, `while_loop`, `scan`, `map` and `associative_scan` as plain Python.

PyTorch compiles them even in eager mode, to find what their functions capture, and its compiler
fails on transformed tensors. Plain code needs no such list. These functions replace the operators'
`__call__`, so they also serve a graph that Dynamo has captured. There, all results are flat.
"""

import functools
import inspect
import operator
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from batchrules._compat import _torch, scope, vmap
from batchrules._compat._torch import pytree
from batchrules._compat.branch import Branch, version
from batchrules._loader import library

Function = Callable[..., Any]


def cond(_: Any, op: Any, pred: Any, yes: Function, no: Function, operands: Any) -> Any:
    index = pred.bool().logical_not().long() if isinstance(pred, Tensor) else int(not pred)
    return switch(_, op, index, (yes, no), operands)


def switch(_: Any, op: Any, index: Any, branches: Sequence[Function], operands: Any) -> Any:
    """Where samples may differ, every branch runs for all of them."""
    if not isinstance(index, Tensor):
        return _call(branches[index], operands)
    values = _torch.innermost(index)
    if values.numel() == 1 and _torch.has_values(values):
        with _torch.without_function_modes(), _torch.without_transforms():
            chosen = int(values)
        return _call(branches[chosen], operands)

    masks = [index.reshape(()) == number for number in range(len(branches))]
    results = [_call(branch, operands, mask=mask) for mask, branch in zip(masks, branches)]
    results = [_in_order_of(results[0], result) for result in results]
    if len(forms := {_form(result): None for result in results}) > 1:
        if library.is_on(library.Mode.BRANCH_ON_VALUES):  # The batch can be split.
            return branches[int(index)](*operands)
        raise _mismatch(f"the branches of {op.name()}", *forms)
    merged = results[0]
    for mask, result in zip(masks[1:], results[1:]):
        merged = pytree.tree_map(functools.partial(_where, mask), result, merged)
    return merged


def _call(function: Function, operands: Any, *others: Any, mask: Any = None) -> Any:
    """With a `mask`, it counts only for those samples.

    These functions may not change their operands, so they fill a buffer by writing to its clone.
    If vmap refuses that, each sample gets a buffer of its own. A call's runner does so by itself.
    """

    def run(operands: Any) -> Any:
        if mask is not None:
            return Branch(mask).run(function, *operands, *others)
        return function(*operands, *others)

    given = [leaf for leaf in pytree.tree_leaves((operands, others)) if isinstance(leaf, Tensor)]
    versions = list(map(version, given))
    try:
        return run(operands)
    except RuntimeError as error:
        is_intact = versions == list(map(version, given))
        if scope.thread.in_call or not (is_intact and vmap.is_shared_write(error)):
            raise
    own = lambda tensor: _torch.for_each_sample(tensor) if tensor.dim() else tensor
    return run(pytree.tree_map_only(Tensor, own, operands))


def _in_order_of(model: Any, tree: Any) -> Any:
    """Leaves are matched by their place, so equal dicts must list their keys in one order."""
    if isinstance(model, dict) and isinstance(tree, dict) and model.keys() == tree.keys():
        is_plain = type(tree) in (dict, OrderedDict)
        pairs = ((key, _in_order_of(model[key], tree[key])) for key in model)
        return type(tree)(pairs) if is_plain else tree
    if (
        isinstance(model, tuple | list)
        and isinstance(tree, tuple | list)
        and len(model) == len(tree)
    ):
        build = getattr(tree, "_make", type(tree))  # A named tuple has its own way.
        return build(list(map(_in_order_of, model, tree)))
    return tree


def _form(tree: Any) -> str:
    describe = lambda t: f"{t.dtype}{list(t.shape)}" if isinstance(t, Tensor) else type(t).__name__
    leaves, structure = pytree.tree_flatten(tree)
    return f"{', '.join(map(describe, leaves))} as {_torch.describe(structure)}"


def _mismatch(what: str, *forms: str) -> RuntimeError:
    return RuntimeError(
        f"vmap: {what} must agree in structure, shapes and dtypes, but they are "
        f"{' and '.join(forms)}"
    )


def _where(mask: Tensor, chosen: Any, other: Any) -> Any:
    """Python's numbers become tensors only if they differ."""
    if not isinstance(chosen, Tensor) and not isinstance(other, Tensor) and chosen == other:
        return chosen
    device = chosen.device if isinstance(chosen, Tensor) else mask.device
    return torch.where(mask.to(device), chosen, other)


def while_loop(
    stock: Function, op: Any, test: Function, body: Function, carried: Any, held: Any, **kwargs: Any
) -> Any:
    """It turns while any sample goes on. A sample that has finished keeps its values."""
    state, results = list(carried), list(carried)
    structure, active = None, True
    given = inspect.isfunction(body) and inspect.getclosurevars(body).nonlocals.get("in_spec")
    model: Any = given.unflatten(carried)[0] if given else ()
    while True:
        goes_on = test(*state, *held)
        if isinstance(goes_on, Tensor) and not _torch.has_values(_torch.innermost(goes_on)):
            if isinstance(body, torch.fx.GraphModule):  # It captures nothing.
                return stock(op, test, body, carried, held, **kwargs)
            raise RuntimeError("while_loop cannot be traced under a transform: it reads values")
        if isinstance(goes_on, Tensor) and (goes_on.dtype != torch.bool or goes_on.dim()):
            raise RuntimeError(f"while_loop needs a boolean scalar, and not {_form(goes_on)}")
        active = active & goes_on
        if not _for_any_sample(active):
            break
        mask = active if _torch.is_batched(active) else None
        turned = _call(body, state, *held, mask=mask)
        is_bare = len(model) == 1 and isinstance(turned, dict)
        new, structure = pytree.tree_flatten(_in_order_of(model[0] if is_bare else model, turned))
        if mask is None:
            state = results = new
            continue
        if _form(new) != _form(state):
            raise _mismatch("the inputs and outputs of while_loop's body", _form(state), _form(new))
        results = [_where(active, *pair) for pair in zip(new, results)]  # type: ignore[arg-type]
        # The samples that go on have all had the same turns, so a counter stays shared.
        state = [kept if _torch.is_batched(own) else own for own, kept in zip(new, results)]

    if structure is not None:
        return structure.unflatten(results)
    results = pytree.tree_map_only(Tensor, Tensor.clone, results)
    return given.unflatten(results)[0] if given else tuple(results)


def _for_any_sample(active: Any) -> bool:
    """A sample that does not take an enclosing branch might never finish, so it does not count."""
    masks = (branch.mask for branch in scope.thread.branches)
    with _torch.without_function_modes():
        active = functools.reduce(operator.and_, masks, active)
        if not isinstance(active, Tensor):
            return bool(active)
        with _torch.without_transforms():
            values = _torch.innermost(active)
            return not _torch.has_values(values) or bool(values.any())


def scan(
    _: Any, op: Any, combine: Function, init: Any, xs: Any, additional_inputs: Any, **__: Any
) -> Any:
    given = getattr(combine, "keywords", {}).get("spec_init")
    is_flat = given is None
    model = None if given is None else given.unflatten(init)

    def step(carry: Any, row: Sequence[Tensor]) -> tuple[Any, Any]:
        result = _call(combine, pytree.tree_leaves(carry), *row, *additional_inputs)
        if is_flat:
            return result[: len(init)], result[len(init) :]
        carry, output = result
        return _in_order_of(model, carry), output

    carry, outputs = init, []
    for row in zip(*(x.unbind() for x in xs)):
        carry, output = step(carry, row)
        outputs.append(output)
    if outputs:
        stacked = _stacked(outputs)
    else:  # One step on zeros shows the structure and the shapes.
        carry, output = step(init, [x.new_zeros(x.shape[1:]) for x in xs])
        carry = pytree.tree_structure(carry).unflatten([each.clone() for each in init])
        stacked = pytree.tree_map_only(Tensor, lambda t: t[None][:0], output)
    return (*carry, *stacked) if is_flat else (carry, stacked)


def map_rows(_: Any, op: Any, function: Function, xs: Any, held: Any, **__: Any) -> Any:
    return _stacked([_call(function, (*row, *held)) for row in zip(*(x.unbind() for x in xs))])


def _stacked(trees: list[Any]) -> Any:
    return pytree.tree_map(lambda *rows: None if rows[0] is None else torch.stack(rows), *trees)


def associative_scan(_: Any, op: Any, combine: Function, xs: Any, additional_inputs: Any) -> Any:
    structure = getattr(combine, "keywords", {}).get("spec")
    model = structure.unflatten(xs) if structure else None
    on_rows = torch.vmap(lambda *rows: _in_order_of(model, combine(*rows, *additional_inputs)))
    leaves = _torch.scan_by_halves(on_rows, list(xs))
    return structure.unflatten(leaves) if structure else leaves
