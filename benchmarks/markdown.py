"""Measurements as Markdown, for the terminal and for the docs."""

from statistics import geometric_mean

from . import command
from .records import Row, Rows
from .tables import Table

_KINDS = ("time", "memory")
NEEDS = "needs "  # How the error of a row begins that this machine cannot run.


def header(table: Table) -> str:
    title = f"{table.title}: time, memory / {table.base.lower()}"
    return command.header(title, "Batch", f"{table.base}: ms, MB", *table.methods)


def _cell(row: Row, method: str) -> str:
    if method in row.time:
        return ", ".join(f"{row.ratio(method, kind):.2f}" for kind in _KINDS)
    if error := row.errors.get(method):
        if error.startswith(NEEDS):
            return error
        return "absent" if error.startswith("ModuleNotFoundError") else "fails"
    return ""


def line(table: Table, label: str, row: Row) -> str:
    base = table.base
    own = f"{row.time[base] * 1e3:.1f}, {row.memory[base] / 1e6:.1f}" if row.time else None
    cells = (_cell(row, method) for method in table.methods)
    return command.row([label, row.batch, own or _cell(row, base), *cells])


def measured(rows: Rows) -> Rows:
    return {label: row for label, row in rows.items() if row.time}


def spread(rows: Rows, method: str, kind: str) -> tuple[float, float, float] | None:
    """The geometric mean, the least and the most, if every row has it, and from one machine."""
    rows = measured(rows)
    ratios = [ratio for row in rows.values() if (ratio := row.ratio(method, kind))]
    if len(ratios) < len(rows) or len({row.machine.hardware for row in rows.values()}) != 1:
        return None
    return geometric_mean(ratios), min(ratios), max(ratios)


def summary(table: Table, rows: Rows) -> list[str]:
    means, ranges = [], []
    for method in table.methods:
        found = [each for kind in _KINDS if (each := spread(rows, method, kind))]
        means.append(", ".join(f"{mean:.2f}" for mean, _, _ in found))
        ranges.append(", ".join(f"{least:.2f} to {most:.2f}" for _, least, most in found))
    if not table.summed_up or not any(means):
        return []
    return [
        command.row(["Geometric mean", "", "", *means]),
        command.row(["Range", "", "", *ranges]),
    ]


def machines(rows: Rows) -> str:
    """That of the most rows, and then the others with their rows."""
    labels: dict[str, list[str]] = {}
    for label, row in (measured(rows) or rows).items():
        labels.setdefault(str(row.machine), []).append(label)
    most, *others = sorted(labels, key=lambda machine: -len(labels[machine]))
    return " ".join([f"Measured on {most}.", *(f"{'; '.join(labels[m])}: {m}." for m in others)])


def whole(table: Table, rows: Rows) -> str:
    lines = [line(table, label, row) for label, row in rows.items()]
    return "\n".join([header(table), *lines, *summary(table, rows), "", machines(rows)])
