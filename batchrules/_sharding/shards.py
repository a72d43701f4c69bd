"""One call on a sharded model, from the first meeting of its ranks to the last."""

import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from batchrules._compat import _torch
from batchrules._isolation.watch import unwatched
from batchrules._loader import library
from batchrules._reductions import arithmetic, precision
from batchrules._sharding import units
from batchrules._sharding.meetings import Ask, Ended, Meetings
from batchrules._sharding.weights import Weights

_KEY = "TESTING_ONLY_GenericWrapper"
_local = threading.local()


class Shards:
    """A parameter's number is its place among the trainable ones, as everywhere in the runner."""

    def __init__(self, model: nn.Module, found: list[_torch.ShardedUnit]) -> None:
        self.weights = Weights(model, found, lambda unit: self.meet(Ask.GATHER, unit))
        # The model's own trainable parameters, and by number the stand-ins of the sharded ones.
        self.parameters: list[Any] = [each for each in model.parameters() if each.requires_grad]
        wholes = {id(weight.shard): weight.whole for weight in self.weights.all}
        self.wholes = {i: wholes[id(p)] for i, p in enumerate(self.parameters) if id(p) in wholes}
        self.mesh = self.weights.all[0].shard.device_mesh
        self.sums: dict[int, Tensor] = {}  # This rank's shards of what all have sent.
        self._meetings = Meetings(self.mesh, self._serve)
        self._sending: Tensor | None = None

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """For our own work, in the middle of any run."""
        with (
            unwatched(),
            _torch.without_key(_KEY),
            _torch.without_levels(),
            _torch.without_dispatch_modes(),
            arithmetic.plain(self.mesh.device_type),
        ):
            yield

    def meet(self, ask: Ask, number: int = 0) -> list[tuple[int, int]]:
        with self._aside():
            return self._meetings.hold(ask, number)

    def wait(self, flag: bool = False) -> bool:
        """For all ranks. Tells whether any has set the flag."""
        with self._aside():
            return self._meetings.wait(flag)

    def send(self, number: int, total: Tensor) -> None:
        """Adds a whole tensor to the ranks' `sums`."""
        self._sending = total.contiguous()
        try:
            self.meet(Ask.REDUCE, number)
        finally:
            self._sending = None

    def _serve(self, ask: Ask, number: int, is_own: bool) -> None:
        if ask is Ask.GATHER:
            self.weights.gather(number, is_own)
        else:
            self._reduce(number, self._sending if is_own else None)

    def _reduce(self, number: int, total: Tensor | None) -> None:
        from torch.distributed.tensor import DTensor, Partial

        whole, placements = self.wholes[number], self.parameters[number].placements
        if total is None:
            total = torch.zeros(whole.shape, dtype=precision.wide(whole.dtype), device=whole.device)
        terms = DTensor.from_local(total, self.mesh, [Partial()] * self.mesh.ndim)
        shard = terms.redistribute(placements=placements).to_local()
        self.sums[number] = self.sums[number].add_(shard) if number in self.sums else shard.clone()

    def total(self, number: int, rest: Tensor | None) -> Tensor:
        """As a DTensor. All ranks call this together. One that has been sent has no `rest`."""
        from torch.distributed.tensor import DTensor

        like = self.parameters[number]
        with self._aside():
            if rest is not None or number not in self.sums:
                self._reduce(number, rest)
            layout = {"shape": like.shape, "stride": like.stride()}
            return DTensor.from_local(self.sums.pop(number), self.mesh, like.placements, **layout)


def current() -> Shards | None:
    return getattr(_local, "shards", None)


@contextmanager
def changed(parameters: list[Tensor], change: Callable[[Tensor], Tensor]) -> Iterator[list[Tensor]]:
    """This rank alone sees other values of the sharded parameters. Gives the remaining ones."""
    if not (shards := current()):
        yield parameters
        return
    try:
        shards.weights.changing(change)
        yield [each for i, each in enumerate(parameters) if i not in shards.wholes]
    finally:
        shards.weights.changing(None)


@contextmanager
def entered(model: nn.Module, caller: str, terms: object) -> Iterator[Shards | None]:
    """Inside, the model has whole parameters. All ranks enter, and they must have equal `terms`."""
    if not (found := units.checked(model, caller)):
        yield None
        return
    sizes = [(p.shape, p.dtype, p.requires_grad) for p in model.parameters()]
    with torch.inference_mode(False):
        shards = Shards(model, found)
    try:
        checksum = zlib.crc32(repr((caller, terms, sizes)).encode())
        if len(set(shards.meet(Ask.START, checksum))) > 1:
            raise ValueError(
                f"{caller}: the ranks of a sharded model must make the same call, with the same "
                "max_norm and the same trainable parameters"
            )
        try:
            with _installed(shards), units.casting_only(found):
                yield shards
        except BaseException:
            with suppress(Ended):
                shards.meet(Ask.FAIL)
            raise
        shards.wait()
    except Ended as ended:
        raise RuntimeError(f"{caller}: {ended}") from None
    finally:
        shards.sums.clear()


@contextmanager
def _installed(shards: Shards) -> Iterator[None]:
    with ExitStack() as stack:
        for weight in shards.weights.all:
            stack.callback(weight.close)
            weight.put(weight.whole)
            for handle in weight.guards(_refuse_other_threads):
                stack.callback(handle.remove)
        stack.callback(setattr, _local, "shards", current())
        _local.shards = shards
        with _torch.with_key(_KEY):
            yield


def _refuse_other_threads(*_: object) -> None:
    """No operator is seen there, so it would read freed memory."""
    if not current():
        raise RuntimeError("a layer of a sharded model must run on the thread of the call")


def _fetch(tensors: list[Tensor]) -> None:
    if any(map(units.is_shard, tensors)):
        raise ValueError(
            "the loss uses a DTensor, such as a sharded parameter that it has captured. Reach "
            "parameters through the model that the loss is given."
        )
    if shards := current():
        with _torch.without_function_modes():
            addresses = list(map(_torch.storage_id, tensors))
        shards.weights.fetch(addresses)


library.define("_fetch(Tensor[] tensors) -> ()", _fetch, "CPU")  # Called by that key alone.
_torch.teach_higher_order_operators(_KEY)
