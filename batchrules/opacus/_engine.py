"""`PrivacyEngine`: Opacus's interface and accountants, with no hooks on the model."""

import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import opacus
import torch
import torch.distributed as dist
from opacus.accountants.utils import get_noise_multiplier
from opacus.distributed import DifferentiallyPrivateDistributedDataParallel
from opacus.grad_sample.gsm_no_op import GradSampleHooksNoOp, GradSampleModuleNoOp
from opacus.optimizers import DPOptimizer
from torch import Tensor, nn
from torch.utils.data import DataLoader

from batchrules.opacus import _loader, _sharded
from batchrules.opacus._feedback import AdaptiveBound
from batchrules.opacus._layers import StatefulLayers
from batchrules.opacus._optimizer import PrivateOptimizer
from batchrules.opacus._samplers import Draws

_PARALLEL = nn.parallel.DistributedDataParallel, DifferentiallyPrivateDistributedDataParallel
_CALIBRATION = "epsilon_tolerance", "alphas", "eps_error", "delta_error"


class _Wrapper(GradSampleModuleNoOp):
    """It adds no hooks, and gives checkpoints the names that Opacus gives them."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._module(*args, **kwargs)


class PrivacyEngine(opacus.PrivacyEngine):
    """As Opacus's, but for any model. Its optimizer takes results of `clipped_grad`.

    With `secure_mode`, batches and noise come from OpenSSL's cryptographic generator.
    """

    def __init__(self, *, accountant: str = "prv", secure_mode: bool = False) -> None:
        with warnings.catch_warnings():
            if secure_mode:  # Opacus's own needs torchcsprng.
                warnings.filterwarnings("ignore", "Secure RNG turned off")
            super().__init__(accountant=accountant)
        self.secure_mode = secure_mode

    def make_private(
        self,
        *,
        module: nn.Module,
        optimizer: torch.optim.Optimizer,
        criterion: Any = nn.CrossEntropyLoss(),  # noqa: B008
        data_loader: DataLoader,
        noise_multiplier: float,
        max_grad_norm: float | Sequence[float] | Mapping[str, float] | None = None,
        batch_first: bool = True,
        loss_reduction: Literal["mean", "sum"] = "mean",
        poisson_sampling: bool = True,
        clipping: Literal["flat", "per_layer", "adaptive", "automatic"] = "flat",
        noise_generator: torch.Generator | None = None,
        grad_sample_mode: str = "hooks",
        wrap_model: bool = True,
        rand_on_empty: bool = False,
        sample_rate: float | None = None,
        user_ids: Sequence[int] | Tensor | None = None,
        distributed: bool | None = None,
        **kwargs: float,
    ) -> tuple[Any, ...]:
        """Returns the module, a `PrivateOptimizer` and the loader, as Opacus does.

        Args:
            max_grad_norm: The bound of `optimizer.clipped_grad`. Leave it out to state the bound
                in `batchrules.clipped_grad` alone.
            grad_sample_mode: It has no effect, but that "ghost" returns `criterion` too.
            wrap_model: If False, the first result only has `cleanup()`. Go on with `module`.
            sample_rate: The chance of each record or user to be in a batch. By default it is one
                over the loader's length.
            user_ids: An integer for each row of the data set. Users are then sampled and
                accounted, and results must be clipped with `group_by`.
            distributed: Whether the ranks train one model. By default, if there are several.
            kwargs: The settings of adaptive clipping, by Opacus's names.
        """
        if not batch_first:
            raise ValueError("make_private: with batchrules, batch_first must be True")
        if rand_on_empty:  # A made-up sample would be added where the batch has none.
            raise ValueError("make_private: with batchrules, rand_on_empty must be False")
        if noise_generator is not None and self.secure_mode:
            raise ValueError("make_private: secure_mode takes no noise_generator")
        if not 0 <= noise_multiplier < math.inf:
            raise ValueError("make_private: noise_multiplier must be finite and not negative")
        adaptive = _adaptive(clipping, kwargs)
        sharded = module if _sharded.is_sharded(module, distributed) else None
        layers = _checked(module, optimizer)

        inner = next(module.children()) if isinstance(module, _Wrapper) else module
        is_parallel = isinstance(inner, _PARALLEL)
        if distributed is None:
            distributed = is_parallel or (dist.is_initialized() and dist.get_world_size() > 1)
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
        poisson_sampling = poisson_sampling or _loader.is_poisson(data_loader)
        draws = Draws(poisson_sampling, user_ids is not None, rank, ranks)
        if poisson_sampling:
            sampling = _loader.poisson(data_loader, draws, self.secure_mode, sample_rate, user_ids)
        elif sample_rate is None and user_ids is None:
            sampling = _loader.fixed(data_loader, draws, self.secure_mode)
        else:
            raise ValueError("make_private: sample_rate and user_ids need poisson_sampling=True")

        private = PrivateOptimizer(
            optimizer.original_optimizer if isinstance(optimizer, DPOptimizer) else optimizer,
            engine=self,
            draws=draws,
            layers=layers,
            clipping=clipping,
            adaptive=adaptive,
            exchanges=distributed,
            known_equal=is_parallel,
            sharded=sharded,
            noise_multiplier=noise_multiplier,
            max_grad_norm=max_grad_norm,
            expected_batch_size=sampling.expected_size / ranks,
            loss_reduction=loss_reduction,
            generator=noise_generator,
            secure_mode=self.secure_mode,
        )
        private.attach_step_hook(self.accountant.get_optimizer_hook_fn(sampling.rate))
        self._note_dataset(data_loader.dataset)

        if not wrap_model:
            module = GradSampleHooksNoOp(module, loss_reduction=loss_reduction)
        elif not isinstance(module, _Wrapper):
            module = _Wrapper(module, loss_reduction=loss_reduction)
        if "ghost" in grad_sample_mode:
            return module, private, criterion, sampling.loader
        return module, private, sampling.loader

    def make_private_with_epsilon(
        self,
        *,
        data_loader: DataLoader,
        target_epsilon: float,
        target_delta: float,
        epochs: float,
        **options: Any,
    ) -> tuple[Any, ...]:
        """`make_private`, with the noise that spends `target_epsilon` in so many epochs."""
        if len(self.accountant):
            warnings.warn(
                "make_private_with_epsilon: what this engine has spent so far comes on top of "
                "target_epsilon",
                stacklevel=2,
            )
        rate, steps = _loader.rate_and_steps(data_loader, options.get("sample_rate"))
        noise = get_noise_multiplier(
            target_epsilon=target_epsilon,
            target_delta=target_delta,
            sample_rate=rate,
            steps=math.ceil(epochs * steps),
            accountant=self.accountant.mechanism(),
            **{name: options.pop(name) for name in _CALIBRATION if name in options},
        )
        return self.make_private(data_loader=data_loader, noise_multiplier=noise, **options)

    def get_epsilon(self, delta: float) -> float:
        """Zero before the first step, and infinite after one without noise."""
        if not self.accountant.history:
            return 0.0
        if any(noise == 0 for noise, *_ in self.accountant.history):
            return math.inf
        return float(super().get_epsilon(delta))

    def load_checkpoint(self, *, module: nn.Module, **options: Any) -> Any:
        """As Opacus's. Each rank of a sharded model loads the file that it has saved."""
        with _sharded.own_shards_only(module):
            return super().load_checkpoint(module=module, **options)

    def resume(self, history: Sequence[tuple[float, float, int]]) -> None:
        """Takes over a saved `accountant.history`, unless its own has more steps.

        Going back to an earlier checkpoint takes back none of the epsilon that has been spent.
        """
        histories = self.accountant.history, [tuple(entry) for entry in history]
        self.accountant.history = max(histories, key=lambda each: sum(n for *_, n in each))

    def _note_dataset(self, dataset: Any) -> None:
        if self.dataset is None:  # type: ignore[has-type]
            self.dataset = dataset
        elif self.dataset is not dataset:
            warnings.warn(
                "make_private: this engine has accounted for another data set, and adds the two up",
                stacklevel=3,
            )


def _adaptive(clipping: str, settings: dict[str, float]) -> AdaptiveBound | None:
    names = {field.name for field in dataclasses.fields(AdaptiveBound)}
    if unknown := settings.keys() - names:
        raise TypeError(f"make_private: unexpected keyword arguments {sorted(unknown)}")
    if clipping != "adaptive":
        return None
    if missing := names - settings.keys():
        raise TypeError(f"make_private: adaptive clipping needs {sorted(missing)}")
    return AdaptiveBound(**settings)


def _checked(module: nn.Module, optimizer: torch.optim.Optimizer) -> StatefulLayers:
    if any(vars(layer).get("autograd_grad_sample_hooks") for layer in module.modules()):
        raise ValueError(
            "make_private: the model carries Opacus's hooks. Pass it as it was before, as "
            "to_standard_module() gives it."
        )
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if not held <= set(module.parameters()):
        raise ValueError("make_private: the optimizer has parameters that are not the module's")
    if not any(parameter.requires_grad for parameter in held):
        raise ValueError("make_private: none of the optimizer's parameters requires grad")
    layers = StatefulLayers(module)
    layers.check("make_private")
    return layers
