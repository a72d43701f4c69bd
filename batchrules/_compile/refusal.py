"""Why a call cannot be compiled."""

import re
from collections.abc import Iterable

from batchrules._compat import _torch
from batchrules._plan.causes import IN_THE_MODEL, Place

_FRAME = re.compile(r'File "(.+)", line (\d+)')


class Refusal(Exception):
    """It reads as the cause and its place."""

    def __init__(self, cause: str, place: Place | None = IN_THE_MODEL) -> None:
        super().__init__(f"{cause} ({place})" if place else cause)


class BadData(RuntimeError):
    """The graph has raised on this batch, as for an index out of range. The next may pass."""


class SwitchedOff(Exception):
    """The user has told PyTorch to run compiled code eagerly."""


def innermost(frames: Iterable[tuple[str, int | None]]) -> Place:
    """Of files and lines from the outermost: the last that is not PyTorch's or ours."""
    own = [(file, line) for file, line in frames if not file.startswith(_torch.INTERNAL)]
    return Place(None, own[-1][0], own[-1][1] or 0) if own else IN_THE_MODEL


def place_in(trace: str | None) -> Place:
    """The same for the stack trace of a graph's node."""
    return innermost((file, int(line)) for file, line in _FRAME.findall(trace or ""))
