"""The optimizer that make_private returns: clipped sums in, a noisy and accounted step out."""

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from opacus.optimizers import DPOptimizer
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.distributed.tensor import DTensor

from batchrules import ClippedGradients, clipped_grad
from batchrules._compat._torch import UnscalesItself
from batchrules._sharding import units
from batchrules.opacus import _clipping, _ranks, _sharded
from batchrules.opacus._batch import OpenBatch
from batchrules.opacus._feedback import AdaptiveBound, Overflows
from batchrules.opacus._layers import StatefulLayers
from batchrules.opacus._randomness import Randomness
from batchrules.opacus._samplers import Draws

_FOLLOW = "optimizer.clipped_grad(model, loss) always clips to the optimizer's bound."


@dataclasses.dataclass
class _Scaling:
    scaler: GradScaler | None = None  # As given to clipped_grad.
    scale: float = 1.0  # Of the open batch.
    overflows: Overflows = dataclasses.field(default_factory=Overflows)


class PrivateOptimizer(UnscalesItself, DPOptimizer):
    """Opacus's optimizer, with `accumulate` in place of `loss.backward()`.

    The noise has the deviation `noise_multiplier` times the results' own `sensitivity`.
    """

    # Accelerate's prepare() then returns it as it is. Its own wrapper would hide `accumulate`.
    _is_accelerate_prepared = True
    step_was_skipped = False

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        *,
        engine: Any,
        draws: Draws,
        layers: StatefulLayers,
        clipping: str,
        adaptive: AdaptiveBound | None,
        exchanges: bool,
        known_equal: bool,
        sharded: nn.Module | None,
        **options: Any,
    ) -> None:
        super().__init__(optimizer, **options)
        self._by_layer = _clipping.by_layer(clipping, options["max_grad_norm"], self.params)
        if self._by_layer:
            self.max_grad_norms = list(self._by_layer.values())
            self.max_grad_norm: float = math.hypot(*self.max_grad_norms)
        if adaptive:
            adaptive.noise_multiplier(self.noise_multiplier)
        self.rank, self.world_size = draws.rank, draws.ranks
        self._engine, self._draws, self._layers = engine, draws, layers
        self._normalize, self._adaptive = clipping == "automatic", adaptive
        self._exchanges, self._known_equal = exchanges, known_equal or draws.ranks == 1
        self._sharded = sharded
        self._batch, self._scaling = OpenBatch(draws), _Scaling()

    def clipped_grad(
        self,
        model: nn.Module,
        loss: Callable[..., Any],
        *,
        scaler: GradScaler | None = None,
        **options: Any,
    ) -> Callable[..., ClippedGradients]:
        """`batchrules.clipped_grad` over this optimizer's parameters, at its bound of the moment.

        With a `scaler`, the loss and the bound are both scaled, and `step` undoes that. A result's
        `sum`, `norms` and `sensitivity` are then scaled too, and its `losses` are not.
        """
        if self.max_grad_norm is None:
            raise ValueError("optimizer.clipped_grad: make_private was given no max_grad_norm")
        scaling = self._scaling
        scaling.scaler = scaler = scaler if scaler is not None and scaler.is_enabled() else None

        def scaled(*args: Any, **kwargs: Any) -> Any:
            value = loss(*args, **kwargs)
            if isinstance(value, tuple):
                return value[0].float() * scaling.scale, *value[1:]
            return value.float() * scaling.scale

        def bound() -> Any:
            units.of(model)  # An evaluation leaves FSDP's whole parameters in the model.
            total = float(self.max_grad_norm) * scaling.scale
            return _clipping.max_norm(model, total, self._by_layer)

        if self._normalize:
            options.setdefault("normalize", True)
        with _clipping.training_only(model, self.params):
            inner = clipped_grad(model, scaled if scaler else loss, bound(), **options)

        def clipped(*args: Any, **kwargs: Any) -> ClippedGradients:
            if scaler and (not self._batch.is_begun or self._is_done):
                scaling.scale = scaler.scale(torch.ones((), device=self.params[0].device)).item()
            inner.max_norm = bound()
            with _clipping.training_only(model, self.params):
                result = inner(*args, **kwargs)
            if scaler:
                return dataclasses.replace(result, losses=result.losses / scaling.scale)
            return result

        return clipped

    def accumulate(self, result: ClippedGradients) -> None:
        """Takes the place of `loss.backward()`."""
        if not self._batch.is_begun:
            self._layers.check("accumulate")
        parameters = self.params
        self._batch.add(result, parameters)
        # A GradScaler needs a .grad to look at, and lowers its scale if that is not finite. That
        # comes a step late, so the scale falls once more than it must.
        overflows, smallest = self._scaling.overflows, min(parameters, key=torch.numel)
        lower = overflows.too_many and not (self._draws.skips and self._draws.skips[0])
        smallest.grad = torch.full_like(smallest, math.inf if lower else 0)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """With a scaler, `scaler.step(optimizer)` and `scaler.update()` do the same."""
        if closure is not None:
            with torch.enable_grad():
                closure()
        scaler = self._scaling.scaler
        if scaler and self._batch.results and not self.is_in_scalers_step():
            value = scaler.step(self)
            scaler.update()
            return value
        return self.original_optimizer.step() if self.pre_step() else None

    def pre_step(self, closure: object = None) -> bool:
        """Sets each `.grad` and accounts for it. False if more of the batch is to come."""
        batch = self._batch
        if batch.stepped or not batch.results:
            raise ValueError(
                "step: there is no clipped sum. In place of loss.backward(), call "
                "optimizer.accumulate() with a result of batchrules.clipped_grad."
            )
        batch.stepped = True
        is_managed = bool(self._draws.skips)
        if is_managed and self._draws.skips.popleft():
            batch.in_pieces = True
            return False
        if is_managed and self._sharded is not None:
            _sharded.add_later_parts(self._sharded, self.params)
        norms, overflowed = batch.close()
        scale = self._loss_scale()
        self._compare_bounds(scale)
        if not self._known_equal:
            _ranks.expect_one_model(self.params)
            self._known_equal = True
        self._release(norms, overflowed, scale)
        return True

    def _release(self, norms: Tensor, overflowed: Tensor, scale: float | None) -> None:
        batch, adaptive, parameters = self._batch, self._adaptive, self.params
        multiplier = self.noise_multiplier
        if adaptive:
            multiplier = adaptive.noise_multiplier(multiplier)
        divisor = scale or 1.0
        if self.loss_reduction == "mean":
            divisor *= self.expected_batch_size * self.world_size * batch.results
        source = Randomness(self.generator, self.secure_mode)

        def noised(part: Tensor, deviation: float) -> Tensor:
            """Of a sum over the ranks. Each element gets its noise once, before it is rounded."""
            if isinstance(part, DTensor):
                return _sharded.noised(part, deviation, source, self.generator is not None)
            return source.noised(part, deviation if self.rank == 0 else 0)

        if self.step_hook:
            self.step_hook(self)
        totals = []
        for parameter in parameters:
            parameter.grad = None
            totals.append(noised(batch.sum_of(parameter), multiplier * batch.bound).div_(divisor))

        count = lambda which: which.sum(dtype=torch.float32).to(totals[0].device)
        if adaptive:  # Less a half for each unit, as the accounting assumes.
            excess = count(norms <= batch.bound) - len(norms) / 2
            totals += [noised(excess, adaptive.unclipped_num_std), excess.new_tensor(len(norms))]
        if scale is not None:
            # By layer, a sample that overflows leaves room for the smallest bound at least.
            bounds = list((self._by_layer or {None: 1.0}).values())
            spread = multiplier * math.hypot(*bounds) / min(bounds)
            totals.append(noised(count(overflowed), spread))

        if self._exchanges:
            batch.sent = _ranks.add_up(totals)

        if scale is not None:
            self._scaling.overflows.add(scale, totals.pop().item(), spread)
        if adaptive:
            size, noisy_excess = totals.pop().item(), totals.pop().item()
            if self.secure_mode:  # Opacus divides by the true size, which has no noise.
                size = self.expected_batch_size * self.world_size * batch.results
            if size:
                self.max_grad_norm = adaptive.moved(self.max_grad_norm, 0.5 + noisy_excess / size)
        for parameter in reversed(parameters):
            total = totals.pop()
            alike = total.dtype == parameter.dtype and total.stride() == parameter.stride()
            parameter.grad = total if alike else torch.empty_like(parameter).copy_(total)

    def _loss_scale(self) -> float | None:
        if self._scaling.scaler:
            return self._scaling.scale
        if not self.is_in_scalers_step():
            return None
        if self.grad_scale is None or self.max_grad_norm is None:
            raise ValueError(
                "step: a GradScaler needs a max_grad_norm in make_private, and its unscale_() "
                "cannot reach the clipped sum. Use optimizer.clipped_grad(..., scaler=scaler)."
            )
        return float(self.grad_scale)

    def _compare_bounds(self, scale: float | None) -> None:
        bound = self._batch.bound / (scale or 1.0)
        if self.max_grad_norm is None or math.isclose(bound, self.max_grad_norm, rel_tol=1e-5):
            return
        if (
            self._by_layer
            and bound < self.max_grad_norm
            and (scale is None or self._scaling.scaler)
        ):
            return  # Layers that are frozen count for nothing.
        text = f"step: the gradients were clipped to {bound}, not to {self.max_grad_norm}."
        if scale is not None:
            raise ValueError(
                f"{text} A bound must be scaled with its loss, as "
                "optimizer.clipped_grad(model, loss, scaler=scaler) does."
            )
        if self._adaptive:
            raise ValueError(f"{text} {_FOLLOW}")
        warnings.warn(
            "step: the gradients were clipped to another bound than the optimizer's "
            f"max_grad_norm, which so has no effect. The noise follows their own. {_FOLLOW}",
            stacklevel=4,
        )

    def signal_skip_step(self, do_skip: bool = True) -> None:
        self._draws.skips.append(do_skip)

    def zero_grad(self, set_to_none: bool = False) -> None:
        batch = self._batch
        if batch.in_pieces:
            batch.results, batch.stepped = 0, False
        else:
            batch.clear()
        self.original_optimizer.zero_grad(set_to_none)

    @property
    def _is_done(self) -> bool:
        return self._batch.stepped and not self._batch.in_pieces

    @property
    def accumulated_iterations(self) -> int:
        return self._batch.results

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """Accelerate's name for the one that is wrapped."""
        return self.original_optimizer

    def state_dict(self) -> dict[str, Any]:
        """With the accountant's history, so that any framework's checkpoint keeps epsilon."""
        history = [(float(noise), rate, n) for noise, rate, n in self._engine.accountant.history]
        bound = {"max_grad_norm": float(self.max_grad_norm)} if self._adaptive else {}
        return {**super().state_dict(), "privacy": {"history": history, **bound}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state_dict = dict(state_dict)
        saved = state_dict.pop("privacy", {})
        super().load_state_dict(state_dict)
        self._engine.resume(saved.get("history", ()))
        if self._adaptive:
            self.max_grad_norm = saved.get("max_grad_norm", self.max_grad_norm)
