"""`lazy_grad` and `lazy_jacobian`, which run a model and keep its gradients in factored form."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from batchrules._api.gathered import Gathered
from batchrules._api.lazy import LazyGradients
from batchrules._api.outline import Outline
from batchrules._api.outputs import Outputs
from batchrules._api.runner import Runner
from batchrules._compat import _torch
from batchrules._reductions.gradient import Gradient
from batchrules._step.problem import Problem


@_torch.graph_break
def lazy_grad(
    model: nn.Module,
    loss: Callable[..., Any],
    *,
    strict: bool = False,
    has_aux: bool = False,
    keep_factors: bool = False,
) -> Callable[..., LazyGradients]:
    """Returns a function of a batch that gives its per-sample gradients in factored form.

    The result has `losses`, and the methods `norms`, `sum`, `sum_of_squares`, `dot`, `gram`,
    `project`, `dense` and `covariances`. `select`, `transformed`, `to` and indexing give other such
    results.

    With `keep_factors`, a weight's factors are kept even where its gradient is smaller, as
    `covariances` and scores by token need. The other arguments are as for `per_sample_grad`.
    """
    runner = Runner("lazy_grad", model, loss, strict, has_aux=has_aux)
    return _function_of_a_batch(runner, has_aux, keep_factors)


@_torch.graph_break
def lazy_jacobian(
    model: nn.Module,
    function: Callable[..., Any],
    *,
    strict: bool = False,
    has_aux: bool = False,
    keep_factors: bool = False,
) -> Callable[..., LazyGradients]:
    """As `lazy_grad`, for a `function(model, *sample)` that returns a tensor of K numbers.

    The result has B * K rows: row `b * K + k` is the gradient of number k of sample b, and its
    entry in `losses` is that number. So `gram()` is the empirical neural tangent kernel. There is
    one forward pass, and a layer's input is held once for all K. `aux` has a row for each sample.
    """
    runner = Runner("lazy_jacobian", model, function, strict, has_aux=has_aux, jacobian=True)
    return _function_of_a_batch(runner, has_aux, keep_factors)


def _function_of_a_batch(
    runner: Runner, has_aux: bool, keep_factors: bool
) -> Callable[..., LazyGradients]:
    outlines: dict[tuple[str, ...], Outline] = {}  # By the trainable parameters.

    @_torch.graph_break
    def gradients_of(*args: Any, **kwargs: Any) -> LazyGradients:
        with runner.on_all_ranks():
            with runner.call(args, kwargs) as call:
                state, batch = call.problem.model, call.problem.batch
                gathered = Gathered(state.parameters, Outputs(batch.size), keep_factors)
                call.run(range(batch.size), gathered)
                named = _apart_from(call.problem, gathered.finish())
                if (names := tuple(state.names)) not in outlines:
                    outlines[names] = Outline.of(state)
            aux = runner.empty_aux(args, kwargs) if has_aux and not batch.size else None
            losses = gathered.outputs.first(gathered.layouts[0].zeros).flatten()
            count = gathered.count
            rows = [sample * count + k for sample in gathered.rows for k in range(count)]
            outline = outlines[names]._replace(
                keeps_factors=keep_factors, looped=gathered.looped, outputs=count
            )
            return LazyGradients(named, rows, losses, gathered.outputs.aux(aux), outline)

    return gradients_of


def _apart_from(problem: Problem, gradients: list[Gradient]) -> dict[str, Gradient]:
    """By name, in memory of their own. A layer's input may be the batch, which a loader refills."""
    model = problem.model
    given = *problem.batch.tensors, *model.parameters, *model.frozen.values(), *model.state.values()
    theirs = set(map(_torch.storage_id, given))

    def own(tensor: Tensor) -> Tensor:
        return tensor.clone() if _torch.storage_id(tensor) in theirs else tensor

    return {name: each.map(own) for name, each in zip(model.names, gradients)}
