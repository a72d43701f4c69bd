"""The harness can fail: wrong rules are caught, and right ones are not."""

import itertools
import re

import pytest
import torch
import torch.nn.functional as F

import batchrules
from batchrules._loader import library
from batchrules.opinfo import Operator, _catalog, _run, check
from batchrules.opinfo.__main__ import main
from batchrules.opinfo._case import DTYPES, LAYOUTS, PATHS, POSITIONS
from batchrules.opinfo._checks import CHECKS, TITLES
from batchrules.opinfo._plan import Depth, plan
from batchrules.opinfo._subject import Subject
from batchrules.opinfo.samples import OpDb, S, T

_numbers = itertools.count()


def front(tensor, dim, size):
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def scale_with(rule):
    """The custom operator x * w, for x [2, 4] and w [4], with this vmap rule."""

    @torch.library.custom_op(f"harness_test::scale{next(_numbers)}", mutates_args=())
    def scale(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        if x.dtype != w.dtype:
            raise RuntimeError("x and w must have one dtype")
        return x * w

    if rule:
        scale.register_vmap(lambda info, dims, x, w: rule(scale, info.batch_size, dims, x, w))
    return scale


def right(op, size, dims, x, w):
    x, w = front(x, dims[0], size), front(w, dims[1], size)
    return op(x, w.unsqueeze(-2) if w.dim() < x.dim() else w), 0


def then(change):
    return lambda *args: (change(right(*args)[0]), 0)


def assumes_batch_first(op, size, dims, x, w):
    return right(op, size, [None if dim is None else 0 for dim in dims], x, w)


def shares_first_weight(op, size, dims, x, w):
    w = w if dims[1] is None or size == 0 else w.select(dims[1], 0)
    return right(op, size, (dims[0], dims[1] if size == 0 else None), x, w)


def scales_shared_weight(op, size, dims, x, w):
    return right(op, size, dims, x, w * size if dims[1] is None else w)


def overwrites_input(op, size, dims, x, w):
    result = right(op, size, dims, x, w)
    x.zero_()
    return result


def ignores_strides(op, size, dims, x, w):
    dense = torch.empty(x.shape, device="meta").stride()
    return right(op, size, dims, x.clone().as_strided(x.shape, dense), w)


def rejects_empty_batch(op, size, dims, x, w):
    return right(op, size, dims, x.reshape(-1, *x.shape[1:]) / (size / size), w)


WRONG = {
    "samples swapped": (then(lambda y: y.flip(0)), "is off the loop's"),
    "wrong output dim": (lambda *args: (right(*args)[0], 1), "has shape"),
    "wrong input dim": (assumes_batch_first, "position="),
    "wrong dtype": (then(lambda y: y.float()), "has dtype"),
    "computed in float32": (then(lambda y: y.float().to(y.dtype)), "is off the loop's"),
    "batched argument taken as shared": (shares_first_weight, "is off the loop's"),
    "shared argument mishandled": (scales_shared_weight, r"batched=\(\(0,\),\)"),
    "NaN leaks": (then(lambda y: y + 0 * y.sum(0)), "nan: output 0"),
    "input overwritten": (overwrites_input, "changes argument 0"),
    "strides ignored": (ignores_strides, "layout='channels_last'|position="),
    "empty batch": (rejects_empty_batch, r"sizes=\(0,\)"),
    "accepts too much": (
        lambda op, size, dims, x, w: right(op, size, dims, x, w.to(x.dtype)),
        "vmap succeeds, but the loop raises: x and w must have one dtype",
    ),
    "no rule": (None, "fallback"),
}


def test_right_rule_passes():
    check(scale_with(right), torch.randn(2, 4), w=torch.randn(4))


@pytest.mark.parametrize("fault", WRONG)
def test_wrong_rule_is_caught(fault):
    rule, message = WRONG[fault]
    with pytest.raises(AssertionError, match=message):
        check(scale_with(rule), torch.randn(2, 4), w=torch.randn(4))


def test_wrong_derivative_is_caught():
    class Square(torch.autograd.Function):
        forward = staticmethod(lambda x: x * x)
        setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
        backward = staticmethod(lambda ctx, grad: 2 * grad * ctx.saved_tensors[0])
        vmap = staticmethod(lambda info, dims, x: (x * x.detach(), dims[0]))

    with pytest.raises(AssertionError, match=r"vjp\(vmap\): gradient 0"):
        check(Square.apply, torch.randn(4))


def test_wrong_randomness_is_caught():
    class Noise(torch.autograd.Function):
        forward = staticmethod(lambda x: x + torch.rand_like(x))
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        vmap = staticmethod(lambda info, dims, x: (x + torch.rand_like(x), dims[0]))

    with pytest.raises(AssertionError, match="random: "):
        check(Noise.apply, torch.randn(4))


@pytest.mark.parametrize(
    "fn",
    [lambda x, ids: F.embedding(ids, x).sin(), lambda x, ids: x.mul_(2), lambda x, _: F.dropout(x)],
    ids=["integers", "in place", "random"],
)
def test_check_passes_and_leaves_no_trace(fn):
    x = torch.randn(4, 5)
    before, state = x.clone(), torch.get_rng_state()
    check(fn, x, torch.tensor([2, 0, 3]))
    assert torch.equal(x, before) and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_small_result_does_not_pass_as_zeros(dtype):
    def shrunk_by(factor):
        class Shrink(torch.autograd.Function):
            forward = staticmethod(lambda x: x * 1e-6)
            setup_context = staticmethod(lambda ctx, inputs, output: None)
            vmap = staticmethod(lambda info, dims, x: (x * factor, dims[0]))

        return failures(Shrink.apply, S(T(4)).only(dtype=str(dtype).removeprefix("torch.")))

    assert not shrunk_by(1e-6)
    assert "is off the loop's" in shrunk_by(0.0)[0]


def test_check_passes_functions_that_hold_tensors():
    weight, table = torch.randn(4, 3), torch.nn.Embedding(5, 2)
    check(lambda x: x @ weight, torch.randn(5, 4))
    check(lambda x: x @ torch.ones(4, 3), torch.randn(5, 4))
    check(torch.nn.GRU(4, 3), torch.randn(2, 4))
    check(torch.nn.Linear(4, 3).bfloat16(), torch.randn(2, 4).bfloat16())
    check(table, torch.tensor([4, 0, 2]))
    assert table.weight.grad is None


def test_a_wrong_rule_is_caught_in_a_closure():
    swapped, w = scale_with(then(lambda y: y.flip(0))), torch.randn(4)
    with pytest.raises(AssertionError, match="is off the loop's"):
        check(lambda x: swapped(x, w), torch.randn(2, 4))


def test_check_rejects_bad_arguments():
    with pytest.raises(ValueError, match="needs a tensor"):
        check(abs, 1)
    with pytest.raises(ValueError, match="needs dense tensors that hold data"):
        check(abs, torch.ones(2, device="meta"))
    with pytest.raises(ValueError, match="mm raises without vmap"):
        check(torch.mm, torch.ones(2, 3), torch.ones(2, 3))


def failures(function, sample, rule=None):
    operator = Operator(function, [(torch.ones(1),)])
    with _run.quietly():
        subjects = [Subject(function, sample, rule)]
    return _run.run(operator, subjects, Depth.SLICE, 0, _run.WHOLE, TITLES).failures


def test_expected_failure_is_strict():
    sample, swapped = S(T(2, 4), T(4)), scale_with(then(lambda y: y.flip(0)))
    assert not failures(swapped, sample.xfail("swaps"))
    assert failures(swapped, sample.xfail("swaps", dtype="float32"))
    assert "expected to fail: swaps" in failures(scale_with(right), sample.xfail("swaps"))[0]


def test_sample_must_say_whether_the_loop_rejects_it():
    assert "the loop rejects it" in failures(torch.mm, S(T(2, 4), T(2, 4)))[0]
    assert "does not reject it" in failures(torch.mm, S(T(2, 4), T(4, 2)).rejected())[0]


def test_rule_that_does_not_run_is_caught():
    assert "did not run" in failures(torch.sin, S(T(4)), rule="aten::_softmax")[0]


def test_rule_that_only_defers_is_caught():
    squeeze = lambda *shape: failures(
        torch.ops.aten.squeeze.dim, S(T(*shape), 0), "aten::squeeze.dim"
    )
    assert "handed every sample to PyTorch's" in squeeze(1, 4)[0]
    assert not squeeze()


def test_kernel_that_does_not_run_is_caught():
    if library.vector_path() == "baseline":
        pytest.skip("without vector instructions, the check is not made")
    sample = S(T(5, 17), T(18, 17))
    assert not failures(F.linear, sample.reaches("Product"))
    assert "the kernel MaxPool did not run" in failures(F.linear, sample.reaches("MaxPool"))[0]


def test_every_kernel_has_a_sample():
    samples = (entry for entries in _catalog._table().values() for entry in entries)
    named = {name for sample in samples for name in getattr(sample, "kernels", ())}
    # No rule calls these: see test_reductions.py and test_products.py.
    of_reductions = {"Sketch", "SketchOfProduct", "TableProducts"}
    of_reductions |= {"Coalesce", "OuterSquares", "Patches", "RowSquares", "WeightedRows"}
    assert named == set(library.kernel_calls()) - of_reductions


def test_expanding_an_empty_batch_keeps_the_strides_of_its_tangent():
    x = torch.randn(2, 10)[:1, 1:9:2]
    tangents = lambda t: torch.func.jvp(lambda x: x.expand(2, 5, -1), (x,), (t,))[1]
    assert torch.vmap(tangents)(torch.randn(0, 1, 4)).shape == (0, 2, 5, 4)


def test_rule_without_samples_fails(monkeypatch):
    monkeypatch.setattr(_catalog, "_table", dict)
    assert set(batchrules.rules()) == set(_catalog.operators())
    assert "has no samples" in _run.run_operator("aten::_softmax").failures[0]


def test_slice_covers_every_check_and_axis():
    sample = S(T(2, 4, 5), T(5)).reaches("Product")
    subjects = [
        Subject(torch.mul, sample, "aten::mul.Tensor"),
        Subject(lambda x, w: F.dropout(x * w), sample),
    ]
    cases = list(itertools.chain(*plan(subjects, Depth.SLICE, "seed")))
    assert {case.check for case in cases} == set(CHECKS)
    plain = [case for case in cases if case.check == "vmap"]
    for axis, values in {
        "batched": [((0,),), ((1,),), ((0, 1),)],
        "sizes": [(0,), (1,), (2,), (3,), (5,)],
        "position": POSITIONS,
        "layout": LAYOUTS,
        "dtype": DTYPES,
        "path": PATHS,
        "grad_mode": [True, False],
    }.items():
        assert {getattr(case, axis) for case in plain} == set(values)
    assert cases == list(itertools.chain(*plan(subjects, Depth.SLICE, "seed")))


def test_exhaustive_run_has_every_subset_for_every_transform():
    subject = Subject(torch.addcmul, S(T(4), T(4), T(4)))
    (cases,) = plan([subject], Depth.EXHAUSTIVE, "seed")
    for name in ("vmap", "vmap(vjp)", "vmap(grad)", "vjp(vmap)", "grad(grad)"):
        assert len({case.batched for case in cases if case.check == name}) == 7


def test_op_db_gives_samples_to_backward_operators():
    samples = OpDb("softmax", limit=2).samples("aten::_softmax_backward_data")
    assert [len(sample.args) for sample in samples] == [4, 4]
    with pytest.raises(LookupError, match="no OpInfo named"):
        OpDb("no_such_thing").samples("aten::relu")


def test_command_prints_a_table(monkeypatch, capsys):
    monkeypatch.setattr(_catalog, "_table", lambda: {"aten::_softmax": [S(T(2, 4), 1, False)]})
    assert main(["_softmax", "--seed", "1"]) == 0
    assert re.search(r"vmap\(grad\).*aten::_softmax +\d+ .* ok", capsys.readouterr().out, re.S)
    with pytest.raises(SystemExit):
        main(["no_such_operator"])
    assert "no rule and no sample for aten::no_such_operator" in capsys.readouterr().err


def test_failure_prints_a_snippet_that_reproduces_it(monkeypatch, capsys):
    swapped = scale_with(then(lambda y: y.flip(0)))
    table = {swapped._qualname: [S(T(2, 4), T(4))]}
    monkeypatch.setattr(_catalog, "_table", lambda: table)
    assert main([swapped._qualname]) == 1
    snippet = capsys.readouterr().out.split("To reproduce:\n")[1].splitlines()[:2]
    with pytest.raises(AssertionError, match="is off the loop's"):
        exec("\n".join(line.strip() for line in snippet), {})


def test_a_function_that_takes_gradients_itself_can_be_checked():
    """On fake CUDA tensors, autograd would abort the interpreter."""
    slope = torch.func.grad(lambda x: x.sin().mean())
    assert check(slope, torch.randn(2, 3)) is None
