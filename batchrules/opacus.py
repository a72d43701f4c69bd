"""Opacus's loader, noise, accountant and checkpoints around `clipped_grad`. It needs Opacus.

from batchrules.opacus import PrivacyEngine

model, optimizer, loader = PrivacyEngine().make_private(..., max_grad_norm=1.0)
clipped = batchrules.clipped_grad(model, loss, 1.0)
for batch in loader:
    optimizer.zero_grad()
    optimizer.accumulate(clipped(*batch))
    optimizer.step()
"""

import os
import secrets
import weakref
from collections.abc import Iterator
from typing import Any

import opacus
import torch
from opacus.grad_sample import GradSampleModuleNoOp
from opacus.optimizers import DistributedDPOptimizer, DPOptimizer
from opacus.utils.uniform_sampler import UniformWithReplacementSampler
from torch import Tensor, nn

from batchrules import ClippedGradients
from batchrules._runner.isolation.model import Model

__all__ = ["PrivacyEngine", "entropy_generator"]

_ALLOWED: dict[str, list[object]] = {
    "clipping": ["flat"],
    "grad_sample_mode": ["hooks", "no_op"],
    "batch_first": [True],
    "wrap_model": [True],
    "rand_on_empty": [False],  # A made-up sample would be added where the batch has none.
}
_SPENT: "weakref.WeakSet[ClippedGradients]" = weakref.WeakSet()
_TWISTER = slice(24, 24 + 624 * 8)  # Its words, among the bytes of a CPU generator's state.


def entropy_generator(device: torch.device | str = "cpu") -> torch.Generator:
    """A generator that the operating system has filled. It is not cryptographic."""
    generator = torch.Generator(device).manual_seed(secrets.randbits(64))
    if generator.device.type == "cpu":  # It has kept only 32 bits of the seed.
        state = generator.get_state()
        words = bytearray(os.urandom(len(state[_TWISTER])))
        state[_TWISTER] = torch.frombuffer(words, dtype=torch.uint8)
        generator.set_state(state)
    return generator


class _Share(UniformWithReplacementSampler):
    """This rank's part of each Poisson batch, even if it is empty.

    Every rank draws for the whole set, so ranks with equal seeds do not choose alike.
    """

    def __iter__(self) -> Iterator[list[int]]:
        rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
        for batch in super().__iter__():
            yield [index for index in batch if index % ranks == rank]

    def set_epoch(self, epoch: int) -> None:
        """Opacus's sampler has this, to shuffle. Here each draw is new anyway."""


class _Wrapper(GradSampleModuleNoOp):
    """It adds no hooks, and gives checkpoints the names that Opacus gives them."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._module(*args, **kwargs)


class _Optimizer(DPOptimizer):
    poisson_sampling = False
    _batches = 0  # Since zero_grad().
    _bound = 0.0  # The largest norm that they were clipped to.
    _stepped = False

    def accumulate(self, result: ClippedGradients) -> None:
        """Takes the place of `loss.backward()`."""
        if not isinstance(result, ClippedGradients):
            raise TypeError(
                f"accumulate: expected a result of clipped_grad, not {type(result).__name__}"
            )
        if result.sensitivity != self.max_grad_norm:
            raise ValueError(
                f"accumulate: the gradients were clipped to {result.sensitivity}, but the noise is "
                f"sized for {self.max_grad_norm}. Give clipped_grad the optimizer's max_grad_norm."
            )
        if result.groups is not None:
            raise ValueError(
                "accumulate: Opacus samples and accounts by rows, which group_by does not clip"
            )
        if self._stepped:
            raise ValueError("accumulate: call optimizer.zero_grad() after each optimizer.step()")
        if self._batches and self.poisson_sampling:
            raise ValueError(
                "accumulate: two Poisson batches may share a sample, so each needs its own step. "
                "To save memory, give clipped_grad a chunk_size, or use BatchMemoryManager."
            )
        if result in _SPENT:
            raise ValueError("accumulate: this result has been added before, and would count twice")
        sums = dict(zip(result.parameters.values(), result.sum.values()))
        if not sums.keys() >= set(self.params):
            raise ValueError("accumulate: the result is of another model than the optimizer's")
        carried = self.params[0].summed_grad is not None
        self._bound = max(result.sensitivity, self._bound * carried)
        for parameter in self.params:
            before = parameter.summed_grad
            parameter.summed_grad = sums[parameter] if before is None else before + sums[parameter]
        self._batches += 1
        _SPENT.add(result)

    @property
    def grad_samples(self) -> list[Tensor]:
        """Opacus asks only whether there are any."""
        return self.params

    @property
    def accumulated_iterations(self) -> int:
        return self._batches

    def clip_and_accumulate(self) -> None:
        if self._stepped or not self._batches:
            raise ValueError(
                "step: there is no clipped sum. In place of loss.backward(), call "
                "optimizer.accumulate() with a result of batchrules.clipped_grad."
            )
        if self._bound != self.max_grad_norm:
            raise ValueError(
                f"step: the gradients were clipped to {self._bound}, "
                f"but max_grad_norm is now {self.max_grad_norm}"
            )
        self._stepped = True

    def zero_grad(self, set_to_none: bool = False) -> None:
        self._batches, self._stepped = 0, False
        super().zero_grad(set_to_none)


class _DistributedOptimizer(_Optimizer, DistributedDPOptimizer):
    def reduce_gradients(self) -> None:
        """In one exchange, where Opacus has one for each parameter.

        The gradients become views of what was sent. Were Gloo's thread its last owner, that
        thread would need the GIL to free it, which aborts a Python that is exiting.
        """
        gradients = [parameter.grad for parameter in self.params]
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        torch.distributed.all_reduce(flat)
        if self.loss_reduction == "mean":
            flat /= self.world_size
        totals = flat.split([gradient.numel() for gradient in gradients])
        for parameter, gradient, total in zip(self.params, gradients, totals):
            alike = gradient.dtype == flat.dtype and gradient.is_contiguous()
            total = total.view_as(gradient)
            parameter.grad = total if alike else gradient.copy_(total)


class PrivacyEngine(opacus.PrivacyEngine):
    """As Opacus's, but for any model. Its optimizer takes results of `clipped_grad`."""

    def make_private(self, *, poisson_sampling: bool = True, **options: Any) -> Any:
        for name, allowed in _ALLOWED.items():
            if options.get(name, allowed[0]) not in allowed:
                raise ValueError(f"make_private: with batchrules, {name} must be {allowed[0]!r}")
        module, optimizer, loader = super().make_private(
            poisson_sampling=poisson_sampling, **options
        )
        optimizer.poisson_sampling = poisson_sampling
        return module, optimizer, loader

    def _prepare_data_loader(self, loader: Any, *, distributed: bool, **options: Any) -> Any:
        loader = super()._prepare_data_loader(loader, distributed=False, **options)
        if options["poisson_sampling"]:
            # Until it has seen a batch, Opacus's empty one is a list, whatever the data are.
            with torch.random.fork_rng([]):
                loader.collate_fn([loader.dataset[0]])
            if distributed:
                loader.batch_sampler.__class__ = _Share
        return loader

    def _prepare_model(self, module: nn.Module, *, loss_reduction: str = "mean", **_: Any) -> Any:
        if Model(module, "make_private").has_opacus_hooks():
            raise ValueError(
                "make_private: the model carries Opacus's hooks. Pass it as it was before, as "
                "to_standard_module() gives it."
            )
        if isinstance(module, _Wrapper):
            return module
        return _Wrapper(module, loss_reduction=loss_reduction)

    def _prepare_optimizer(self, *, distributed: bool = False, **options: Any) -> Any:
        optimizer = super()._prepare_optimizer(distributed=distributed, **options)
        optimizer.__class__ = _DistributedOptimizer if distributed else _Optimizer
        return optimizer
