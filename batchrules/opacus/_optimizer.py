"""The optimizer that make_private returns: clipped sums in, a noisy and accounted step out."""

import dataclasses
import json
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.distributed.tensor import DTensor

from batchrules import ClippedGradients, clipped_grad
from batchrules.opacus import _clipping, _ranks, _sharded
from batchrules.opacus._batch import OpenBatch
from batchrules.opacus._draws import Draws
from batchrules.opacus._feedback import AdaptiveBound, Overflows
from batchrules.opacus._layers import StatefulLayers
from batchrules.opacus._randomness import Randomness
from batchrules.opacus._secret import Secret
from batchrules.opacus._wrapping import WrappingOptimizer

_SCHEDULED = "noise_multiplier", "max_grad_norm"
_FOLLOW = "optimizer.clipped_grad(model, loss) always clips to the optimizer's bound."


@dataclasses.dataclass
class _Changing:
    """Fields that change in a step. A proxy such as Lightning's cannot set the optimizer's own."""

    has_met_ranks: bool = False
    options: dict[str, Any] = dataclasses.field(default_factory=dict)  # Of the last clipped_grad.
    scaler: GradScaler | None = None  # As given to clipped_grad.
    scale: float = 1.0  # Of the open batch.
    # The loss reads the scale from this tensor. A number would be compiled into its graph.
    factor: Tensor | None = None
    overflows: Overflows = dataclasses.field(default_factory=Overflows)


class PrivateOptimizer(WrappingOptimizer):
    """Opacus's optimizer, with `accumulate` in place of `loss.backward()`.

    The noise has the deviation `noise_multiplier` times the results' own `sensitivity`.
    """

    # Accelerate's prepare() then returns it as it is. Its own wrapper would hide `accumulate`.
    _is_accelerate_prepared = True
    step_was_skipped = False
    # A GradScaler then skips no step, and lends its scale as `grad_scale` while the step runs.
    _step_supports_amp_scaling = True
    grad_scale: Tensor | None  # None after `scaler.unscale_()`.

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        *,
        engine: Any,
        module: nn.Module,
        draws: Draws,
        sample_rate: float,
        terms: dict[str, str],
        secret: Secret,
        layers: StatefulLayers,
        clipping: str,
        adaptive: AdaptiveBound | None,
        exchanges: bool,
        known_equal: bool,
        digests: list[int],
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
        self._exchanges, self._known_equal, self._digests = exchanges, known_equal, digests
        self._module, self._secret = module, secret
        self._sample_rate, self._terms = sample_rate, terms
        self._first = self._settings()
        self._batch, self._changing = OpenBatch(draws), _Changing()
        self.follow_wrapped()

    def clipped_grad(
        self,
        model: nn.Module,
        loss: Callable[..., Any],
        *,
        scaler: GradScaler | None = None,
        **options: Any,
    ) -> Callable[..., ClippedGradients]:
        """`batchrules.clipped_grad` over this optimizer's parameters, at its bound of the moment.

        Dropout and the loss's other random numbers come from secret generators.

        With a `scaler`, the loss and the bound are both scaled, and `step` undoes that. A result's
        `sum`, `norms` and `sensitivity` are then scaled too, and its `losses` are not.
        """
        if self.max_grad_norm is None:
            raise ValueError("optimizer.clipped_grad: make_private was given no max_grad_norm")
        scaling = self._changing
        scaling.scaler = scaler = scaler if scaler is not None and scaler.is_enabled() else None

        def times_scale(value: Tensor) -> Tensor:
            factor: Any = scaling.factor
            return value.float() * factor.to(value.device)

        def scaled(*args: Any, **kwargs: Any) -> Any:
            value = loss(*args, **kwargs)
            if isinstance(value, tuple):
                return times_scale(value[0]), *value[1:]
            return times_scale(value)

        def bound() -> Any:
            _sharded.reshard(model)
            total = float(self.max_grad_norm) * scaling.scale
            return _clipping.max_norm(model, total, self._by_layer)

        if self._normalize:
            options.setdefault("normalize", True)
        scaling.options = {name: options[name] for name in options.keys() - {"group_by"}}
        first = bound()
        with _clipping.training_only(model, self.params):
            inner = clipped_grad(model, scaled if scaler else loss, first, **options)

        @torch.compiler.disable  # A compiled caller must not trace the swap of generators.
        def clipped(*args: Any, **kwargs: Any) -> ClippedGradients:
            parameters = self.params
            if scaler and (not self._batch.is_begun or self._is_done):
                scaling.factor = scaler.scale(torch.ones((), device=parameters[0].device))
                scaling.scale = scaling.factor.item()
            inner.max_norm, inner.loss_scale = bound(), scaling.scale
            with (
                _clipping.training_only(model, parameters),
                self._secret.drawing(each.device for each in model.parameters()),
            ):
                result = inner(*args, **kwargs)
            if scaler:
                return dataclasses.replace(result, losses=result.losses / scaling.scale)
            return result

        return clipped

    @torch.compiler.disable
    def accumulate(self, result: ClippedGradients) -> None:
        """Takes the place of `loss.backward()`."""
        if not self._batch.is_begun:
            self._layers.check("accumulate")
        parameters = self.params
        self._batch.add(result, parameters)
        # A GradScaler needs a .grad to look at, and lowers its scale if that is not finite. That
        # comes a step late, so the scale falls once more than it must.
        overflows, smallest = self._changing.overflows, min(parameters, key=torch.numel)
        lower = overflows.too_many and not (self._draws.skips and self._draws.skips[0])
        smallest.grad = torch.full_like(smallest, math.inf if lower else 0)

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """With a scaler, `scaler.step(optimizer)` and `scaler.update()` do the same."""
        if closure is not None:
            with torch.enable_grad():
                closure()
        if (self._batch.stepped or not self._batch.results) and self.is_priming():
            return self.original_optimizer.step()
        scaler = self._changing.scaler
        if scaler and self._batch.results and not hasattr(self, "grad_scale"):
            value = scaler.step(self)
            scaler.update()
            return value
        return self.original_optimizer.step() if self.pre_step() else None

    def pre_step(self, closure: object = None) -> bool:
        """Sets each `.grad` and accounts for it. False if more of the batch is to come."""
        batch, skips = self._batch, self._draws.skips
        if batch.stepped or not batch.results:
            raise ValueError(
                "step: there is no clipped sum. In place of loss.backward(), call "
                "optimizer.accumulate() with a result of batchrules.clipped_grad."
            )
        batch.stepped = True
        if batch.in_pieces and not skips and self._draws.is_borrowed:
            batch.clear()
            raise ValueError("step: no fresh piece of the batch has been drawn for this step")
        if skips:
            batch.in_pieces |= (has_more := skips.popleft())
            self._await_pieces(has_more)
            if has_more:
                return False
        try:
            norms, overflowed = batch.close()
            scale = self._loss_scale()
            self._compare_bounds(scale)
            self._meet_ranks(scale)
            self._release(norms, overflowed, scale)
        except BaseException:
            batch.clear()
            raise
        return True

    def _await_pieces(self, has_more: bool) -> None:
        """Each call on a sharded model needs all ranks, but their batches differ in pieces."""
        parameters, module = self.params, self._module
        if not any(isinstance(each, DTensor) for each in module.parameters()):
            return
        while _sharded.has_more(has_more, parameters[0].device) and not has_more:
            bound = self._batch.bound
            if self._by_layer:
                bound = float(self.max_grad_norm) * self._changing.scale
            with _clipping.training_only(module, parameters):
                max_norm = _clipping.max_norm(module, bound, self._by_layer)
                self._batch.add_sums(
                    _sharded.joined_call(module, max_norm, **self._changing.options)
                )

    def _meet_ranks(self, scale: float | None) -> None:
        if self._changing.has_met_ranks or self.world_size == 1:
            return
        _sharded.expect_all_ranks(self._module, self.world_size, "step")
        settings = self.noise_multiplier, self._batch.bound / (scale or 1.0)
        _ranks.expect_one_run(self._digests, settings, self.params[0].device)
        if not self._known_equal:
            _ranks.expect_one_model(self.params)
        self._changing.has_met_ranks = True

    def _release(self, norms: Tensor, overflowed: Tensor, scale: float | None) -> None:
        batch, adaptive, parameters = self._batch, self._adaptive, self.params
        multiplier = self.noise_multiplier
        if not 0 <= multiplier < math.inf:
            raise ValueError(
                f"step: noise_multiplier must be finite and not negative: {multiplier}"
            )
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

        # The step hook is the user's to replace, so the accounting does not rest on it.
        rate = min(self._sample_rate * batch.results, 1.0)
        bound = batch.bound / (scale or 1.0)
        self._engine.account(float(self.noise_multiplier), rate, bound, self._terms)
        totals = []
        for parameter in parameters:
            parameter.grad = None
            totals.append(noised(batch.take(parameter), multiplier * batch.bound).div_(divisor))

        count = lambda which: which.sum(dtype=torch.float32).to(totals[0].device)
        if adaptive:  # Less a half for each unit, as the accounting assumes.
            excess = count(norms <= batch.bound) - len(norms) / 2
            totals.append(noised(excess, adaptive.unclipped_num_std))
        if scale is not None:
            # By layer, a sample that overflows leaves room for the smallest bound at least.
            bounds = list((self._by_layer or {None: 1.0}).values())
            spread = multiplier * math.hypot(*bounds) / min(bounds)
            totals.append(noised(count(overflowed), spread))

        if self._exchanges:
            batch.sent = _ranks.add_up(totals)

        if scale is not None:
            self._changing.overflows.add(scale, totals.pop().item(), spread)
        if adaptive:
            # Opacus divides by the batch's true size, which has no noise.
            size = self.expected_batch_size * self.world_size * batch.results
            share = 0.5 + totals.pop().item() / size
            self.max_grad_norm = adaptive.moved(self.max_grad_norm, share)
        for parameter in reversed(parameters):
            total = totals.pop()
            alike = total.dtype == parameter.dtype and total.stride() == parameter.stride()
            parameter.grad = total if alike else torch.empty_like(parameter).copy_(total)
        if self.step_hook:
            self.step_hook(self)

    def _loss_scale(self) -> float | None:
        if self._changing.scaler:
            return self._changing.scale
        if not hasattr(self, "grad_scale"):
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
            and (scale is None or self._changing.scaler)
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
            stacklevel=5,
        )

    def signal_skip_step(self, do_skip: bool = True) -> None:
        self._draws.skips.append(do_skip)

    @torch.compiler.disable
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

    def _settings(self) -> dict[str, float]:
        values = {name: getattr(self, name) for name in _SCHEDULED}
        return {name: float(value) for name, value in values.items() if value is not None}

    def _privacy(self) -> dict[str, Any]:
        return {**self._engine.state_dict(), **self._settings(), "first": self._first}

    def note(self) -> str:
        return json.dumps(self._privacy())

    def take_note(self, note: str) -> None:
        """Noise and bound go on as saved, unless they were constant and this run sets others."""
        saved = json.loads(note)
        self._engine.load_state_dict(saved)
        for name in self._first.keys() & saved.keys():
            first = saved.get("first", {}).get(name)
            if first == self._first[name] or first != saved[name]:
                setattr(self, name, saved[name])

    def state_dict(self) -> dict[str, Any]:
        """With the accountant's history, so that any framework's checkpoint keeps epsilon."""
        return {**super().state_dict(), "privacy": self._privacy()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state_dict = dict(state_dict)
        if saved := state_dict.pop("privacy", None):  # A file of 0.2 has no note beside it.
            self.take_note(json.dumps(saved, default=float))
        super().load_state_dict(state_dict)
