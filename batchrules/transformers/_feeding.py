"""The Trainer's optimizer takes the private step's gradients, and no others.

A subclass may override any method, so this stands outside of them: around whichever
`training_step` the loop calls, and in a hook of the optimizer itself.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from batchrules.transformers._records import Piece, Record

_REMEDY = (
    "Override compute_loss or sample_loss to change the loss, and the collator to change a record. "
    "A training_step of your own must pass its inputs to that of PrivateTrainer, once."
)


class Feeding(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._piece: Piece | None = None  # From the loader, and not yet taken.
        self._records: list[Record] = []
        self._gradients: dict[Tensor, Tensor | None] | None = None
        self._is_fed = self._is_hooked = False
        self._undo = ExitStack()

    @contextmanager
    def installed(self) -> Iterator[None]:
        trainer, own = self._trainer, self._trainer.training_step
        with self._undo:
            if "training_step" in vars(trainer):
                self._undo.callback(setattr, trainer, "training_step", own)
            else:
                self._undo.callback(delattr, trainer, "training_step")
            trainer.training_step = lambda *args, **kwargs: self._around(own, *args, **kwargs)
            trainer.add_callback(self)
            self._undo.callback(trainer.remove_callback, self)
            yield

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        """Another callback may have ended the last epoch within a batch."""
        self._records, self._is_fed = [], False

    def _around(self, own: Callable[..., Tensor], model: nn.Module, inputs: Any, *more: Any) -> Any:
        if not isinstance(inputs, Piece):
            raise ValueError(
                "PrivateTrainer: this batch is not from PrivateTrainer.get_train_dataloader, which "
                "alone samples as the accountant assumes. Do not replace it or its batches."
            )
        if not self._is_hooked:  # The optimizer is made inside train().
            optimizer = self._trainer.optimizer
            inner = getattr(optimizer, "optimizer", optimizer)
            self._undo.enter_context(inner.register_step_pre_hook(self._before_step))
            self._is_hooked = True
        self._piece = inputs
        loss = own(model, inputs, *more)
        if self._piece is not None or any(each.grad is not None for each in model.parameters()):
            model.zero_grad()
            raise ValueError(
                f"PrivateTrainer: training_step has bypassed the private step, so its gradients "
                f"would have no clipping and no noise. {_REMEDY}"
            )
        if self._gradients is not None:
            for parameter, gradient in self._gradients.items():
                parameter.grad = gradient
            self._gradients, self._is_fed = None, True
        return loss

    def collect(self, inputs: Mapping[str, Any], is_last: bool) -> list[Record] | None:
        """Gives the whole batch after its last piece. Nothing is computed before that."""
        piece, self._piece = self._piece, None
        if piece is None or not piece.equals(inputs):
            raise ValueError(f"PrivateTrainer: these are not the loader's inputs. {_REMEDY}")
        self._records += piece.records()
        if not is_last:
            return None
        records, self._records = self._records, []
        return records

    def hold(self, model: nn.Module) -> None:
        """Keeps the noisy gradients out of reach of a backward pass until `training_step` ends."""
        self._gradients = {each: each.grad for each in model.parameters()}
        model.zero_grad()

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        is_fed, self._is_fed = self._is_fed, False
        gradients = (p.grad for group in optimizer.param_groups for p in group["params"])
        # Saving a sharded optimizer takes a step on zeros.
        if not is_fed and any(each is not None and each.any() for each in gradients):
            raise ValueError(
                f"PrivateTrainer: the optimizer was stepped without a private gradient. {_REMEDY}"
            )
