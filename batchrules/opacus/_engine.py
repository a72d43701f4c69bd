"""`PrivacyEngine`: Opacus's interface and accountants, with no hooks on the model."""

import dataclasses
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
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

import batchrules
from batchrules.opacus import _history, _loader, _ranks, _sharded
from batchrules.opacus._draws import Draws
from batchrules.opacus._feedback import AdaptiveBound
from batchrules.opacus._layers import StatefulLayers
from batchrules.opacus._optimizer import PrivateOptimizer
from batchrules.opacus._secret import Secret, unwrapped

_PARALLEL = nn.parallel.DistributedDataParallel, DifferentiallyPrivateDistributedDataParallel
_CALIBRATION = "epsilon_tolerance", "alphas", "eps_error", "delta_error"
_TERMS = "unit", "sampling", "randomness"
_SCHEDULES = {"noise_scheduler": "noise_multiplier", "grad_clip_scheduler": "max_grad_norm"}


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
        self._joined: list[_history.History] = []  # Those that `resume` has taken steps from.
        self._terms: dict[str, str] = {}  # The unit, sampling and randomness of all steps so far.
        self._bound: float | None = None  # Of the last step.

    @property
    def accountant(self) -> Any:
        return self._accountant

    @accountant.setter
    def accountant(self, accountant: Any) -> None:
        """One that the user puts in takes over the history."""
        spent = getattr(vars(self).get("_accountant"), "history", [])
        self._accountant, own = accountant, accountant.history
        if spent:
            accountant.history = _history.parsed(spent)
            self.resume(own)
        # Opacus's checkpoints go through these two, and its own loading replaces the history.
        accountant.state_dict = self._accountant_state
        accountant.load_state_dict = self.load_state_dict

    def __deepcopy__(self, memo: dict[int, Any]) -> "PrivacyEngine":
        """The steps of a copied optimizer count here too."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A pickled engine or optimizer holds no records."""
        return {**vars(self), "dataset": None}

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

        inner = next(module.children()) if isinstance(module, _Wrapper) else module
        is_parallel = isinstance(inner, _PARALLEL)
        if distributed is None:
            distributed = is_parallel or (dist.is_initialized() and dist.get_world_size() > 1)
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
        _sharded.expect_all_ranks(module, ranks, "make_private")
        layers = _checked(module, optimizer)
        poisson_sampling = poisson_sampling or _loader.is_poisson(data_loader)
        draws = Draws(poisson_sampling, user_ids is not None, rank, ranks)
        if poisson_sampling:
            sampling = _loader.poisson(data_loader, draws, self.secure_mode, sample_rate, user_ids)
        elif sample_rate is None and user_ids is None:
            sampling = _loader.fixed(data_loader, draws, self.secure_mode)
        else:
            raise ValueError("make_private: sample_rate and user_ids need poisson_sampling=True")

        seed = None if self.secure_mode else noise_generator or data_loader.generator
        terms = {
            "unit": "record" if user_ids is None else "user",
            "sampling": "poisson" if poisson_sampling else "fixed batches",
            "randomness": "secure" if self.secure_mode else "seeded" if seed else "system",
        }
        private = PrivateOptimizer(
            optimizer.original_optimizer if isinstance(optimizer, DPOptimizer) else optimizer,
            engine=self,
            module=module,
            draws=draws,
            sample_rate=sampling.rate,
            terms=terms,
            secret=Secret(seed, rank),
            layers=layers,
            clipping=clipping,
            adaptive=adaptive,
            exchanges=distributed,
            known_equal=is_parallel,
            digests=_ranks.digests(sampling) if ranks > 1 else [],
            noise_multiplier=noise_multiplier,
            max_grad_norm=max_grad_norm,
            expected_batch_size=sampling.expected_size / ranks,
            loss_reduction=loss_reduction,
            generator=noise_generator,
            secure_mode=self.secure_mode,
        )
        self._note_dataset(unwrapped(data_loader.dataset))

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
        ids = options.get("user_ids")
        units = len(data_loader.dataset) if ids is None else len(set(map(int, ids)))  # type: ignore[arg-type]
        if target_delta * units >= 1:
            warnings.warn(
                f"make_private_with_epsilon: a delta of {target_delta} would allow publishing one "
                f"of the {units} records or users outright. Choose one well below 1 / {units}.",
                stacklevel=2,
            )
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
        history = tuple(_history.parsed(self.accountant.history))
        return _history.epsilon(history, self.accountant.mechanism(), delta)

    def report(self, delta: float) -> dict[str, Any]:
        """The guarantee and its terms, as JSON can hold them. Nothing in it tells of the records.

        Epsilon is None after a step without noise. The rate, the noise and the bound are those of
        the last step, and `history` has the noise, the rate and the count of all.
        """
        history, epsilon = _history.parsed(self.accountant.history), self.get_epsilon(delta)
        noise, rate, _ = history[-1] if history else (None, None, 0)
        return {
            "epsilon": epsilon if math.isfinite(epsilon) else None,
            "delta": delta,
            "unit": self._terms.get("unit"),
            "adjacency": "add or remove one",
            "sampling": self._terms.get("sampling"),
            "sample_rate": rate,
            "steps": _history.steps(history),
            "noise_multiplier": noise,
            "max_norm": self._bound,
            "accountant": self.accountant.mechanism(),
            "randomness": self._terms.get("randomness"),
            "batchrules": batchrules.__version__,
            "history": history,
        }

    def account(self, noise: float, rate: float, bound: float, terms: Mapping[str, str]) -> None:
        """The optimizer calls this for each step."""
        self.accountant.step(noise_multiplier=noise, sample_rate=rate)
        self._terms, self._bound = _history.weakest(self._terms, terms), bound

    def resume(self, history: Iterable[Sequence[Any]]) -> None:
        """Adds the steps of a saved history, but for those that it shares from the start.

        So nothing that is loaded takes back epsilon, and nothing counts twice if loaded twice.
        """
        own, saved = _history.parsed(self.accountant.history), _history.parsed(history)
        rests = [_history.beyond(saved, known) for known in (own, *self._joined)]
        if rest := min(rests, key=_history.steps):
            self.accountant.history = _history.parsed(own + rest)
            self._joined.append(saved)

    def state_dict(self) -> dict[str, Any]:
        """What has been spent, and on which terms."""
        history = _history.parsed(self.accountant.history)
        return {"history": history, "max_norm": self._bound, **self._terms}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resumes from a `state_dict` or a `report`, or from an accountant's `state_dict`."""
        if "history" not in state_dict:
            raise ValueError("load_state_dict: the state has no history")
        before = _history.parsed(self.accountant.history)
        self.resume(state_dict["history"])
        terms = {name: state_dict[name] for name in _TERMS if state_dict.get(name)}
        if _history.parsed(self.accountant.history) != before:
            terms, self._bound = {"randomness": "unknown"} | terms, state_dict.get("max_norm")
        if len(state_dict["history"]):  # Steps that look like our own may be on weaker terms.
            self._terms = _history.weakest(self._terms, terms)

    def _accountant_state(self, destination: Any = None) -> dict[str, Any]:
        state = {} if destination is None else destination
        state.update(self.state_dict(), mechanism=self.accountant.mechanism())
        return state

    def load_checkpoint(self, *, module: nn.Module, **options: Any) -> Any:
        """As Opacus's. Each rank of a sharded model loads the file that it has saved."""
        schedules = [
            (schedule, name, getattr(schedule.optimizer, name), schedule.last_epoch)
            for key, name in _SCHEDULES.items()
            if (schedule := options.get(key)) is not None
        ]
        with _sharded.own_shards_only(module):
            checkpoint = super().load_checkpoint(module=module, **options)
        for schedule, name, value, epoch in schedules:
            if getattr(schedule.optimizer, name) == value:  # The file lacks it, as Opacus's do.
                saved, schedule.last_epoch = schedule.last_epoch, min(schedule.last_epoch, epoch)
                while schedule.last_epoch < saved:
                    schedule.step()
        return checkpoint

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
