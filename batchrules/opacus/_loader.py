"""From the user's loader to one that samples as the accountant assumes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
from opacus.data_loader import DPDataLoader
from opacus.utils.uniform_sampler import (
    DistributedUniformWithReplacementSampler,
    UniformWithReplacementSampler,
)
from torch import Tensor
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

from batchrules.opacus._collate import BatchedReading, Collate
from batchrules.opacus._draws import Draws
from batchrules.opacus._samplers import FixedBatches, PoissonBatches, Shuffled
from batchrules.opacus._secret import ReadInSecret, Secret, unwrapped

_OPACUS_POISSON = UniformWithReplacementSampler, DistributedUniformWithReplacementSampler
_KEPT = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)


@dataclass(frozen=True)
class Sampling:
    loader: DataLoader
    rate: float
    expected_size: float  # Over all ranks.
    rows: Sequence[Any]  # The indices that it draws from.
    numbering: object  # All else that decides which records a rank takes.


class _Loader(DataLoader):
    """It notes each batch when the user gets it."""

    draws: Draws
    # Accelerate's prepare() then leaves it alone. It would skip some batches and repeat others.
    _is_accelerate_prepared = True

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        with self.draws.opening() as sizes:
            batches = super().__iter__()
        return self.draws.handed(batches, sizes)


class _PoissonLoader(_Loader, DPDataLoader):  # type: ignore[misc]
    """Opacus's type, around another sampler."""

    def __init__(self, dataset: Any, **options: Any) -> None:
        DataLoader.__init__(self, dataset, **options)
        self.sample_rate = options["batch_sampler"].sample_rate


def is_poisson(loader: DataLoader) -> bool:
    return isinstance(loader.batch_sampler, _OPACUS_POISSON)


def rate_and_steps(loader: DataLoader, rate: float | None) -> tuple[float, int]:
    """The chance of a unit to be in a batch, and the batches of an epoch."""
    if rate is not None:
        if not 0 < rate <= 1:
            raise ValueError(f"make_private: sample_rate must be in (0, 1], not {rate!r}")
        return float(rate), math.ceil(round(1 / rate, 6))
    try:
        steps = len(loader)
    except TypeError:
        raise ValueError(
            "make_private: the data set has no length, so the rate of sampling is unknown. "
            "Use one that has __len__ and __getitem__."
        ) from None
    if not steps:
        raise ValueError("make_private: the loader has no batch")
    return getattr(loader.batch_sampler, "sample_rate", 1 / steps), steps


def poisson(
    loader: DataLoader, draws: Draws, secure: bool, sample_rate: float | None, user_ids: Any
) -> Sampling:
    if isinstance(loader.dataset, data.IterableDataset):
        raise ValueError(
            "make_private: Poisson sampling cannot draw from an IterableDataset. "
            "Use a data set that has __len__ and __getitem__."
        )
    rate, steps = rate_and_steps(loader, sample_rate)
    batches: Any = loader.batch_sampler
    sampler = batches.sampler if type(batches) is BatchSampler else batches
    if (rows := _rows(sampler)) is None:
        raise ValueError(
            f"make_private: Poisson sampling replaces the loader's sampler, and cannot follow a "
            f"{type(sampler).__name__}. Pass a plain DataLoader with a batch_size, before another "
            "library has prepared it. Choose rows with torch.utils.data.Subset, and weight them "
            "in the loss."
        )
    users = None if user_ids is None else _users(user_ids, rows, loader.dataset)
    # A sampler's own generator is not taken over, since Accelerate gives it a public seed.
    drawn = PoissonBatches(
        rows, users, draws, secure, sample_rate=rate, steps=steps, generator=loader.generator
    )
    private = _rebuilt(_PoissonLoader, loader, draws, secure, drawn, rows[0])
    private.distributed = draws.ranks > 1
    as_opacus = users is None and rate == 1 / steps and sample_rate is None  # It rounds down.
    size = max(len(rows) // steps, 1) if as_opacus else drawn.num_samples * rate
    return Sampling(private, rate, size, rows, users)


def fixed(loader: DataLoader, draws: Draws, secure: bool) -> Sampling:
    """The loader's own batches. As in Opacus, they are accounted as if they were Poisson's."""
    rate, steps = rate_and_steps(loader, None)
    batches: Any = loader.batch_sampler
    sampler = getattr(batches, "sampler", None)
    rows = _rows(sampler)
    size = max(len(rows or loader.dataset) // steps, 1)  # type: ignore[arg-type]
    if batches is None or isinstance(loader.dataset, data.IterableDataset):
        if draws.ranks > 1:
            raise ValueError(
                "make_private: the ranks cannot share out this loader's rows. Use a data set that "
                "has __len__ and __getitem__, and a batch_size."
            )
        return Sampling(_rebuilt(_Loader, loader, draws, secure), rate, size, (), None)

    shared_out = isinstance(sampler, DistributedSampler)
    repeats = shared_out and getattr(sampler, "total_size", 0) > len(rows or ())
    if repeats or hasattr(sampler, "weights") or getattr(sampler, "replacement", False):
        remedy = "Give it drop_last=True" if repeats else "Use shuffle=True"
        raise ValueError(
            f"make_private: the loader's sampler, a {type(sampler).__name__}, takes some rows "
            f"more often than is accounted. {remedy}."
        )
    shuffles = isinstance(sampler, RandomSampler | data.SubsetRandomSampler)
    shuffles = shuffles and type(batches) is BatchSampler
    unseeded = secure or loader.generator is None
    if shuffles and unseeded and rows and len(batches.sampler) == len(rows):
        batches = BatchSampler(Shuffled(rows, secure), batches.batch_size, batches.drop_last)
    share = draws.ranks > 1 and not shared_out
    first = (rows or [0])[0] if share else None
    private = _rebuilt(_Loader, loader, draws, secure, FixedBatches(batches, draws, share), first)
    if shared_out:  # For loader.sampler.set_epoch(). A DataLoader refuses the assignment.
        vars(private)["sampler"] = sampler
    rows = rows or range(len(loader.dataset))  # type: ignore[arg-type]
    return Sampling(private, rate, size, rows, getattr(sampler, "seed", 0) if shared_out else None)


def _rows(sampler: Any) -> Sequence[Any] | None:
    """The indices that it draws from, all equally often. None if that is not known."""
    if isinstance(sampler, PoissonBatches):
        return sampler.rows
    if isinstance(sampler, _OPACUS_POISSON):
        return range(getattr(sampler, "total_size", sampler.num_samples))
    if isinstance(sampler, data.SequentialSampler | RandomSampler):
        return range(len(sampler.data_source))
    if isinstance(sampler, DistributedSampler):
        return range(len(sampler.dataset))  # type: ignore[arg-type]
    rows = sampler.indices if isinstance(sampler, data.SubsetRandomSampler) else sampler
    if not isinstance(rows, Sequence | Tensor | numpy.ndarray):
        return None
    if len(rows) and numpy.ndim(rows[0]):  # Whole batches.
        return None
    indices = numpy.asarray(rows)
    if len(numpy.unique(indices)) < len(indices):
        raise ValueError("make_private: the loader's sampler lists a row twice. List each once.")
    return indices.tolist()


def _users(user_ids: Any, rows: Sequence[Any], dataset: Any) -> list[list[Any]]:
    """The rows of each user."""
    ids = user_ids.tolist() if hasattr(user_ids, "tolist") else list(user_ids)
    if len(ids) != len(dataset):
        raise ValueError(
            f"make_private: user_ids must have one id for each of the data set's {len(dataset)} "
            f"rows, but has {len(ids)}"
        )
    users: dict[int, list[Any]] = {}
    for row in rows:
        if not hasattr(ids[row], "__index__"):
            raise TypeError(f"make_private: user_ids must be integers, not {ids[row]!r}")
        users.setdefault(int(ids[row]), []).append(row)
    return list(users.values())


def _rebuilt(
    kind: type[_Loader],
    loader: DataLoader,
    draws: Draws,
    secure: bool,
    batches: Any = None,
    first: Any = None,
) -> Any:
    """`first` is the index of any record, where a batch may be empty."""
    secret = Secret(None if secure else loader.generator, draws.rank)
    dataset = unwrapped(loader.dataset)
    options = {name: getattr(loader, name) for name in _KEPT}
    options["collate_fn"] = loader.collate_fn
    if loader.batch_sampler is not None:
        options["collate_fn"] = Collate(loader.collate_fn, secret, dataset, first)
    if isinstance(dataset, data.IterableDataset):
        options |= {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    else:
        collate = getattr(options["collate_fn"], "collate", loader.collate_fn)
        dataset = ReadInSecret(dataset, secret, BatchedReading(dataset, collate))
        own = {"batch_size": None, "sampler": loader.sampler}  # The data set makes the batches.
        options |= own if batches is None else {"batch_sampler": batches}
    private = kind(dataset, **options)
    private.draws = draws
    return private
