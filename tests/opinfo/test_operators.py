"""The harness as another project uses it: `Operator`, `cases` and a table on the command line."""

import itertools
import textwrap
from unittest import SkipTest

import pytest
import torch
from torch import Tensor

from batchrules.opinfo import Operator, _op_db, cases
from batchrules.opinfo.__main__ import main

_numbers = itertools.count()
SAMPLES = [(torch.linspace(-1, 2, 6).view(2, 3),), (torch.ones(4),)]


def cube(forward=lambda x: x, backward=lambda gradient: gradient, has_derivative=True):
    """A custom operator whose derivative is another. Each rule passes its input through these."""
    name = f"operators_test::cube{next(_numbers)}"

    @torch.library.custom_op(name, mutates_args=())
    def operator(x: Tensor) -> Tensor:
        return x**3

    @torch.library.custom_op(f"{name}_backward", mutates_args=())
    def slope(gradient: Tensor, x: Tensor) -> Tensor:
        return 3 * x * x * gradient

    def slope_rule(info, dims, *tensors):
        gradient, x = (
            each.expand(info.batch_size, *each.shape) if dim is None else each.movedim(dim, 0)
            for each, dim in zip(tensors, dims)
        )
        return slope(backward(gradient), x), 0

    operator.register_vmap(lambda info, dims, x: (operator(forward(x)), dims[0]))
    if backward:
        slope.register_vmap(slope_rule)
    if has_derivative:
        operator.register_autograd(
            lambda ctx, gradient: slope(gradient, *ctx.saved_tensors),
            setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
        )
    return operator


def case(operator, check, **options):
    (found,) = [each for each in cases([operator], **options) if str(each).endswith(f"-{check}")]
    return found


@pytest.mark.parametrize("each", cases([Operator(cube(), SAMPLES, name="cube")]), ids=str)
def test_right_rules_pass_or_skip_what_the_loop_lacks(each):
    lacking = {"vmap(jvp)": "no forward derivative|forward", "grad(grad)": "no autograd formula"}
    lacking |= dict.fromkeys(["meta", "meta(grad)", "fake cuda"], "no fake impl")
    lacking["gradgradcheck"] = "the loop fails it too"
    if each.check not in lacking:
        try:
            return each()
        except SkipTest as skip:
            pytest.fail(f"it was skipped: {skip}")
    with pytest.raises(SkipTest, match=lacking[each.check]):
        each()


@pytest.mark.parametrize("check", ["vmap(vjp)", "vmap(grad)", "jacrev", "vmap(backward)"])
@pytest.mark.parametrize(
    ("rule", "message"), [(lambda gradient: gradient.flip(0), "off the loop's"), (None, "fallback")]
)
def test_a_wrong_or_missing_rule_of_the_backward_operator_fails(rule, message, check):
    with pytest.raises(AssertionError, match=message):
        case(Operator(cube(backward=rule), SAMPLES), check)()


def test_a_rule_that_loses_the_gradient_fails():
    with pytest.raises(AssertionError, match="the gradient has been lost"):
        case(Operator(cube(forward=Tensor.detach), SAMPLES), "backward(vmap)")()


def test_a_derivative_that_the_loop_lacks_is_skipped_with_the_reason():
    with pytest.raises(SkipTest, match=r"the loop has no derivative: .*no autograd formula"):
        case(Operator(cube(has_derivative=False), SAMPLES), "vmap(grad)")()


def test_names_are_distinct_and_nothing_runs_before_a_case_is_called():
    functions = torch.ops.aten.relu.default, lambda x: 1 / 0, lambda x: 1 / 0, torch.nn.Tanh()
    found = cases(Operator(function, SAMPLES) for function in functions)
    names = [str(each) for each in found if each.check == "vmap"]
    assert names == ["aten::relu-vmap", "<lambda>-vmap", "<lambda>#2-vmap", "Tanh-vmap"]
    with pytest.raises(AssertionError, match="the loop rejects it: division by zero"):
        case(Operator(functions[1], SAMPLES), "vmap")()


@pytest.mark.parametrize("pack", [lambda x, keywords: (x, keywords), lambda x, k: ((x,), k)])
def test_keywords_come_last(pack):
    sample = pack(torch.randn(2, 3), {"other": torch.randn(3), "alpha": 2})
    case(Operator(torch.add, [sample]), "vmap(grad)")()


WRONG = cube(backward=lambda gradient: gradient.flip(0))
TABLE = [Operator(lambda x: WRONG(x).sin(), SAMPLES)]


@pytest.mark.parametrize(
    "operator", [lambda: Operator(WRONG, SAMPLES, dtypes=[torch.float32]), lambda: TABLE[0]]
)
def test_the_snippet_of_a_failure_reproduces_it(operator):
    with pytest.raises(AssertionError) as caught:
        case(operator(), "vmap(vjp)")()
    snippet = str(caught.value).split("To reproduce:\n")[1].split("\n\n")[0]
    with pytest.raises(AssertionError, match="gradient 0 is off the loop's"):
        exec(textwrap.dedent(snippet), {})


def test_dtypes_and_tolerances():
    rounding = cube(forward=lambda x: x.float().to(x.dtype))
    run = lambda **options: case(Operator(rounding, SAMPLES, **options), "vmap", exhaustive=True)()
    with pytest.raises(AssertionError, match="is off the loop's"):
        run()
    run(dtypes=[torch.float32])
    run(dtypes=[torch.float64], tolerances={torch.float64: 1e-6})


def test_an_expected_failure_is_skipped_and_must_occur():
    excused = lambda function: Operator(function, SAMPLES, expected_failures={"jacrev": "no rule"})
    with pytest.raises(SkipTest, match="expected failure: no rule"):
        case(excused(cube(backward=None)), "jacrev")()
    with pytest.raises(AssertionError, match="passes jacrev, but is expected to fail: no rule"):
        case(excused(cube()), "jacrev")()


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([torch.ones(2)], {}, "a sample is a tuple"),
        ([(1, 2)], {}, "needs a tensor"),
        (SAMPLES, {"dtypes": [torch.int64]}, "dtypes has torch.int64"),
        (SAMPLES, {"expected_failures": {"vjp": "why"}}, "none of vmap, "),
    ],
)
def test_a_bad_table_names_its_fault(samples, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Operator(torch.sin, samples, **options)


def test_an_operator_without_samples_fails():
    with pytest.raises(AssertionError, match="sin has no samples"):
        case(Operator(torch.sin, []), "vmap")()


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_missing_device_is_a_reason_to_skip():
    with pytest.raises(SkipTest, match="there is no cuda device"):
        case(Operator(torch.sin, SAMPLES), "vmap", device="cuda")()


def test_an_opinfo_of_pytorch():
    found = case(_op_db.info_for("logaddexp"), "vmap(vjp)")
    assert str(found) == "logaddexp-vmap(vjp)"
    found()


def test_an_opinfo_that_seeds_its_operator():
    for check in "vmap", "vmap(grad)":
        case("nn.functional.dropout", check)()


def test_the_snippet_of_an_opinfo_runs():
    with pytest.raises(AssertionError) as caught:
        case(_op_db.info_for("argwhere"), "vmap")()
    snippet = str(caught.value).split("To reproduce:\n")[1].split("\n\n")[0]
    with pytest.raises(RuntimeError, match="argwhere"):
        exec(textwrap.dedent(snippet), {})


def test_the_command_takes_a_table_and_any_operator_with_samples(tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (table := tmp_path / "own_table.py").write_text(
        "import torch\nfrom batchrules.opinfo import Operator\n"
        "operators = [Operator(f, [(torch.ones(2),)]) for f in (torch.sin, torch.nonzero)]\n"
    )
    assert main(["sin", "--table", str(table)]) == 0
    assert main(["--table", "own_table:operators", "--dtype", "float32"]) == 1
    assert main(["aten::cosh", "--dtype", "float32"]) == 0
    output = capsys.readouterr().out
    assert "nonzero, sample 0" in output and "Skipped in " in output
    with pytest.raises(SystemExit):
        main(["--table", str(tmp_path / "missing.py")])
    assert "cannot read the table" in capsys.readouterr().err
