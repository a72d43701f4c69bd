"""How the ranks agree on each collective before they start it.

A rank that needs one asks for it at a meeting, which is a small all-reduce. Then every rank takes
part in all that was asked for, in one order. A rank that has finished keeps attending until all
have. So the ranks cannot get out of step, whatever passes each of them runs or abandons.
"""

import enum
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Ask(enum.IntEnum):
    START = 0  # With a checksum of what the ranks must have in common.
    GATHER = 1  # With a unit's number.
    REDUCE = 2  # With a parameter's number.
    WAIT = 3  # With a flag, which all get to know.
    FAIL = 4


class Ended(BaseException):
    """Another rank has failed. It is no Exception, so that nothing retries or catches it."""


# Were Gloo's thread a tensor's last owner, it would need the GIL, which aborts an exiting Python.
_last: list[Tensor] = []


class Meetings:
    def __init__(self, mesh: Any, serve: Callable[[Ask, int, bool], None]) -> None:
        """`serve` runs a collective, and is told whether this rank has asked for it."""
        self._mesh, self._serve = mesh, serve
        self._ranks: list[int] = mesh.mesh.flatten().tolist()
        self._place = self._ranks.index(dist.get_rank())
        self._over: str | None = None  # Why there can be no more meetings.

    def hold(self, ask: Ask, number: int = 0) -> list[tuple[int, int]]:
        """Returns what each rank has asked for."""
        if self._over:
            raise Ended(self._over)
        self._over = "an exchange between the ranks has failed"
        rows = [[0, 0]] * len(self._ranks)
        rows[self._place] = [ask, number]
        table = torch.tensor(rows, dtype=torch.int64, device=self._mesh.device_type)
        _last[:] = [table]
        for group in self._mesh.get_all_groups():
            dist.all_reduce(table, group=group)
        asked = [(kind, which) for kind, which in table.tolist()]
        if failed := [rank for rank, (kind, _) in zip(self._ranks, asked) if kind == Ask.FAIL]:
            self._over = f"rank {failed[0]} has raised an error, which ends the call on all ranks"
            raise Ended(self._over)
        for kind, which in sorted(set(asked)):
            if kind in (Ask.GATHER, Ask.REDUCE):
                self._serve(Ask(kind), which, (kind, which) == (ask, number))
        self._over = None
        return asked

    def wait(self, flag: bool = False) -> bool:
        """Serves the others until all wait. Tells whether any has set the flag."""
        while True:
            asked = self.hold(Ask.WAIT, flag)
            if all(kind == Ask.WAIT for kind, _ in asked):
                return any(flag for _, flag in asked)
