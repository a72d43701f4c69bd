"""What the ranks exchange, and what they have to agree on."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from batchrules.opacus._loader import Sampling
from batchrules.opacus._secret import fetched, seeded, unwrapped
from batchrules.opacus._trees import copied, leaves

_RECORDS = 256  # So many are compared, spread over the data set.
_FIELDS = 16  # A record's fields are digested apart, so that a random one hides no other.
_VARIES = 2**60  # Above every digest.


def add_up(tensors: list[Tensor]) -> list[Tensor]:
    """Replaces each entry by its sum over the ranks, in one exchange for each device.

    A DTensor is that already.

    Returns what was sent, for the caller to keep. Were Gloo's thread its last owner, that thread
    would need the GIL to free it, which aborts a Python that is exiting.
    """
    sent = []
    whole = {i: each for i, each in enumerate(tensors) if not isinstance(each, DTensor)}
    kinds = {i: (each.device, each.is_complex()) for i, each in whole.items()}
    for kind in dict.fromkeys(kinds.values()):
        places = [i for i in kinds if kinds[i] == kind]
        flat = torch.cat([tensors[i].flatten() for i in places])
        dist.all_reduce(flat)
        for i, total in zip(places, flat.split([tensors[i].numel() for i in places])):
            tensors[i] = total.view_as(tensors[i])
        sent.append(flat)
    return sent


def expect_one_model(parameters: list[Tensor]) -> None:
    """Where no wrapper has made the ranks' weights equal."""
    parameters = [each for each in parameters if not isinstance(each, DTensor)]
    if not parameters:
        return
    device = parameters[0].device
    total = sum(each.detach().flatten()[:64].abs().float().sum().to(device) for each in parameters)
    extremes = torch.stack([total, -total])  # type: ignore[list-item]
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    most, least = extremes.abs().tolist()
    if most > least * (1 + 1e-6):
        raise ValueError(
            "step: the ranks hold different weights. Wrap the model in DistributedDataParallel, "
            "or give make_private distributed=False if each rank trains a model of its own."
        )


def _digest(value: Any) -> int:
    if isinstance(value, Tensor):
        content = value.cpu().resolve_conj().flatten().contiguous().view(torch.uint8).numpy()
        value = value.shape, hashlib.sha256(content.data).digest()
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:7])


def digests(sampling: Sampling) -> list[int]:
    """Of what a record's number means on this rank: how rows are numbered, and then some records.

    A field that differs between two readings under one seed has a generator of its own.
    """
    loader: Any = sampling.loader
    rows = sampling.rows
    dataset, collate = unwrapped(loader.dataset), loader.collate_fn.collate
    some = sorted({i * (len(rows) - 1) // (_RECORDS - 1) for i in range(_RECORDS)})

    def read() -> list[int]:
        fields: list[list[int]] = [[] for _ in range(_FIELDS)]
        with seeded(b""):
            for i in some:
                record = dict(leaves(collate(copied(fetched(dataset, [rows[i]])))))
                for path, leaf in sorted(record.items()):
                    if isinstance(leaf, Tensor | str | bytes | int | float):
                        fields[_digest(path) % _FIELDS].append(_digest(leaf))
        return list(map(_digest, fields))

    steady = [first if first == second else _VARIES for first, second in zip(read(), read())]
    return [_digest((rows, sampling.numbering, sampling.rate)), *steady]


def expect_one_run(own: Sequence[int], settings: Sequence[float], device: torch.device) -> None:
    """Each record's number belongs to one rank, and rank 0 adds the noise for all."""
    values = torch.tensor([_digest([f"{each:.5g}" for each in settings]), *own], device=device)
    extremes = torch.stack([values, -values])
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    differ = [most not in (least, _VARIES) for most, least in zip(*extremes.abs().tolist())]
    if any(differ[1:]):
        raise ValueError(
            "step: the ranks list the records differently, so one could count once for each rank. "
            "Give every rank the whole data set in the same order, and the same batch size. Look "
            "for a set, a directory listing, or a shuffle or split whose seed depends on the rank."
        )
    if differ[0]:
        raise ValueError("step: all ranks must have the same noise multiplier and the same bound")
