"""When the host learns which samples are in doubt. To learn it is to wait for the device.

A sample is in doubt if its norm cannot be trusted: its terms cancel, or it is not finite.
"""

import torch
from torch import Tensor

_CAREFUL_CALLS = 64  # After a sample in doubt, so many calls look at once.


class AtOnce:
    """Waits at each clipping, so that samples in doubt are settled from their factors."""

    real: Tensor | None = None  # [B], if samples in doubt and fillers are to get no weight.

    def __init__(self) -> None:
        self.clippings = 0
        self.found = False  # Whether the host has learnt of a sample in doubt.

    def places(self, doubts: Tensor, spoilers: Tensor | None = None) -> list[list[int]]:
        """[G, B] -> the group and the sample of each that is to be settled now."""
        flags = [] if doubts.is_meta else doubts.tolist()
        places = [
            [g, b] for g, row in enumerate(flags) if any(row) for b, on in enumerate(row) if on
        ]
        self.clippings += 1
        self.found |= bool(places)
        return places

    def has_missed(self) -> bool:
        """After the last clipping: whether the sum must be discarded."""
        return False


class AtTheEnd(AtOnce):
    """Goes on as if no sample were in doubt, and waits once, to see whether that was true."""

    def __init__(self) -> None:
        super().__init__()
        self._doubts: list[Tensor] = []

    def places(self, doubts: Tensor, spoilers: Tensor | None = None) -> list[list[int]]:
        self.clippings += 1
        self._doubts.append(doubts.flatten())
        return []

    def has_missed(self) -> bool:
        if self._doubts and not self._doubts[0].is_meta:
            device = self._doubts[0].device
            self.found = bool(torch.cat([each.to(device) for each in self._doubts]).any())
        return self.found


class Pace:
    """Chooses between those two from call to call. A miss at the end costs a whole call again."""

    def __init__(self) -> None:
        self._clippings = self._careful = 0

    @property
    def may_look_late(self) -> bool:
        """With one clipping in a call, to look at once is one wait too."""
        return self._clippings > 1 and not self._careful

    def note(self, looks: AtOnce) -> bool:
        """After a call. Returns whether it has missed a sample in doubt."""
        missed = looks.has_missed()
        self._clippings = max(self._clippings, looks.clippings)
        self._careful = _CAREFUL_CALLS if looks.found else max(self._careful - 1, 0)
        return missed


class Never(AtOnce):
    """For a traced step, whose caller gets the flags. Samples in doubt get a weight of zero."""

    def __init__(self, real: Tensor) -> None:
        super().__init__()
        self.real = real
        self._doubts: list[Tensor] = []
        self._spoilers: Tensor | None = None

    def places(self, doubts: Tensor, spoilers: Tensor | None = None) -> list[list[int]]:
        """`spoilers` are those that no weight keeps out of the sum, as one that is not finite."""
        self._doubts.append(doubts)
        self._spoilers = spoilers
        return []

    def flags(self) -> Tensor:
        """[B + 1]: the samples in doubt, and then whether any of them has got into the sum."""
        doubts = torch.cat(self._doubts).any(0)
        # Of several clippings, the others have added what one of them has left out.
        spoilers = doubts if len(self._doubts) > 1 or self._spoilers is None else self._spoilers
        return torch.cat([doubts, spoilers.any()[None]])
