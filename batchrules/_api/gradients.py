"""`per_sample_grad`: every sample's gradient, stored."""

from collections.abc import Callable
from typing import Any, Literal, overload

from torch import Tensor, nn

from batchrules._api.runner import Runner, check_chunk_size, chunks
from batchrules._api.stored import Stored
from batchrules._compat import _torch

Gradients = dict[str, Tensor]


@overload
def per_sample_grad(
    model: nn.Module,
    loss: Callable[..., Tensor],
    *,
    chunk_size: int | None = None,
    strict: bool = False,
    return_losses: Literal[False] = False,
    create_graph: bool = False,
    has_aux: Literal[False] = False,
) -> Callable[..., Gradients]: ...
@overload
def per_sample_grad(
    model: nn.Module,
    loss: Callable[..., Tensor],
    *,
    chunk_size: int | None = None,
    strict: bool = False,
    return_losses: Literal[True],
    create_graph: bool = False,
    has_aux: Literal[False] = False,
) -> Callable[..., tuple[Gradients, Tensor]]: ...
@overload
def per_sample_grad(
    model: nn.Module,
    loss: Callable[..., tuple[Tensor, Any]],
    *,
    chunk_size: int | None = None,
    strict: bool = False,
    return_losses: bool = False,
    create_graph: bool = False,
    has_aux: Literal[True],
) -> Callable[..., tuple[Any, ...]]: ...
@_torch.graph_break
def per_sample_grad(
    model: nn.Module,
    loss: Callable[..., Any],
    *,
    chunk_size: int | None = None,
    strict: bool = False,
    return_losses: bool = False,
    create_graph: bool = False,
    has_aux: bool = False,
) -> Callable[..., Any]:
    """Returns a function of a batch that gives `{name: [B, *parameter.shape]}`, as a loop would.

    Args:
        model: Any module. Its trainable parameters are read at each call, and it is not changed.
        loss: `loss(model, *args, **kwargs)` is the scalar loss of one sample, whose tensors have a
            batch dimension of size one.
        chunk_size: Run at most this many samples at once, to bound the working memory.
        strict: Raise where something would run as a loop, instead of warning.
        return_losses: Return `(gradients, losses)`, with losses of shape `[B]`.
        create_graph: Keep the graph, so that the result can be differentiated.
        has_aux: The loss returns `(loss, aux)`. The tensors of `aux` are stacked, and come last.
    """
    name = "per_sample_grad"
    check_chunk_size(name, chunk_size)
    runner = Runner(name, model, loss, strict, create_graph=create_graph, has_aux=has_aux)

    @_torch.graph_break
    def gradients_of(*args: Any, **kwargs: Any) -> Any:
        with runner.on_all_ranks():
            with runner.call(args, kwargs) as call:
                state, size = call.problem.model, call.problem.batch.size
                stored = Stored(state.parameters, size)
                for rows in chunks(size, chunk_size):
                    call.run(rows, stored)
                gradients = stored.finish()
            losses = stored.outputs.first(state.parameters[0].real.new_zeros)
            aux = runner.empty_aux(args, kwargs) if has_aux and not size else stored.outputs.aux()
        results = [dict(zip(state.names, gradients)), *[losses] * return_losses, *[aux] * has_aux]
        return tuple(results) if len(results) > 1 else results[0]

    return gradients_of
