"""What is asked: a model, a loss and a batch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from batchrules._compat._torch import pytree
from batchrules._isolation.model import Model
from batchrules._step.batch import Batch


class LossError(ValueError):
    """The loss function's result cannot be used."""


class Problem(NamedTuple):
    name: str  # Of the public function, for messages.
    model: Model
    loss: Callable[..., Any]
    batch: Batch
    create_graph: bool = False
    has_aux: bool = False
    may_write_parameters: bool = True
    bounded: bool = False  # Whether no sample may reach the gradient of another.
    sharded: bool = False  # Whether a clipped sum has sharded parameters to train.
    jacobian: bool = False  # Then the "loss" is a vector of K numbers, and each gives a row.

    def alias(self, tensor: Tensor) -> Tensor:
        """A tensor on the same memory, connected to the original only if a graph is wanted."""
        return tensor.view_as(tensor) if self.create_graph else tensor.detach()

    def evaluate(self, sample: Sequence[Tensor]) -> tuple[Tensor, Any]:
        """One sample's loss, without dimensions, and its aux.

        They are new objects: one of the model's own gets its contents back after the run.
        """
        return self.checked(self.batch.call(self.loss, self.model.module, sample))

    def checked(self, result: Any) -> tuple[Tensor, Any]:
        """The same for what the loss has returned."""
        if not self.has_aux:
            return self._scalar(result), None
        if not isinstance(result, tuple) or len(result) != 2:
            raise LossError(f"{self.name}: with has_aux, the loss must return a pair (loss, aux)")
        for leaf in pytree.tree_leaves(result[1]):
            if leaf is not None and not isinstance(leaf, Tensor):
                raise LossError(f"{self.name}: aux must hold tensors, not {type(leaf).__name__}")
        return self._scalar(result[0]), pytree.tree_map_only(Tensor, Tensor.clone, result[1])

    def _scalar(self, loss: Any) -> Tensor:
        if self.jacobian:
            return self._vector(loss)
        if not isinstance(loss, Tensor):
            found = type(loss).__name__
        elif loss.numel() != 1:
            found = f"a tensor of shape {list(loss.shape)}"
            found += ". lazy_jacobian takes several numbers." * (self.name == "lazy_grad")
        elif not loss.is_floating_point():
            found = f"a tensor of {loss.dtype}"
        elif loss.dim() or loss.is_leaf or self.model.holds(loss):
            return loss.reshape(())
        else:
            return loss
        raise LossError(
            f"{self.name}: the loss must be a scalar floating-point tensor, but it is {found}"
        )

    def _vector(self, outputs: Any) -> Tensor:
        if not isinstance(outputs, Tensor):
            found = type(outputs).__name__
        elif not outputs.is_floating_point() or not outputs.numel():
            found = f"a tensor of {outputs.dtype} and shape {list(outputs.shape)}"
        else:
            return outputs.reshape(-1)
        raise LossError(
            f"{self.name}: the function must return a tensor of one or more floating-point "
            f"numbers, but it returns {found}"
        )


class ParameterWrite(RuntimeError):
    """The forward pass was about to write to a parameter, where it may not."""


def parameter_write(problem: Problem, name: str) -> ParameterWrite:
    return ParameterWrite(
        f"{problem.name}: the forward pass writes to the parameter {name}, so one sample could "
        "change the gradients of others, and no bound would hold. Do that outside the loss: "
        "initialise such layers beforehand, and apply constraints after the optimiser's step."
    )
