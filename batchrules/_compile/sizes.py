"""The few numbers of rows for which a step is compiled. A batch is cut and filled to fit them."""

import math

_SPARE_GRAPHS = 3  # Beyond the first for each shape of a row.
_PATIENCE = 8  # So many batches may fit badly before another graph is worth its time.
_RUN = 1  # A run costs about as much as so many more rows.


class Budget:
    """All shapes of a row share it, so that ragged text needs few graphs."""

    spare = _SPARE_GRAPHS


class Sizes:
    def __init__(self, budget: Budget) -> None:
        self._budget, self._misfits = budget, 0
        self._sizes: list[int] = []

    def cover(self, rows: int, most: int | None) -> list[int]:
        """The sizes of the runs for so many rows. None is larger than `most`."""
        if not self._sizes:
            self._sizes.append(min(rows, most or rows))
        if rows in self._sizes:
            return [rows]
        runs = self._cheapest(rows)
        waste = _cost(runs) / (rows + _RUN * math.ceil(rows / (most or rows)))
        self._misfits += waste > 1.25
        if self._budget.spare and (waste > 2.5 or (waste > 1.25 and self._misfits >= _PATIENCE)):
            # The next batches will be about as large, some of them a little larger.
            wanted = rows % most or most if most else rows
            size = min(wanted + math.ceil(min(wanted / 8, 2 * wanted**0.5)), most or 2 * rows)
            if size not in self._sizes:
                self._sizes.append(size)
                self._budget.spare, self._misfits = self._budget.spare - 1, 0
                return self._cheapest(rows)
        return runs

    def _cheapest(self, rows: int) -> list[int]:
        """Full runs of one size, and then the rest in runs of one size."""
        covers = (
            [first] * (rows // first) + [last] * math.ceil(rows % first / last)
            for first in self._sizes
            for last in self._sizes
        )
        return min(covers, key=_cost)


def _cost(runs: list[int]) -> int:
    return sum(runs) + _RUN * len(runs)
