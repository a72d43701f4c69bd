"""The operator-by-check table."""

from collections import Counter
from collections.abc import Sequence

from ._checks import CHECKS
from ._run import Report

_LEGEND = "n: cases that passed   Fn: that failed   x: expected failure   -: nothing to compare"


def _cell(report: Report, check: str) -> str:
    if failed := report.counts[check, "failed"]:
        return f"F{failed}"
    mark = "x" if report.counts[check, "xfailed"] else ""
    return f"{report.counts[check, 'passed'] or ''}{mark}" or "-"


def table(reports: Sequence[Report]) -> str:
    counts = sum((report.counts for report in reports), Counter())
    checks = [check for check in CHECKS if any(name == check for name, _ in counts)]
    rows = [[_cell(report, check) for check in checks] for report in reports]
    width = max((len(cell) for row in rows for cell in row), default=0) + 1
    margin = max((len(report.name) for report in reports), default=0) + 1

    # The headings form a staircase, so that the columns stay narrow.
    lines = [" " * margin + "|".ljust(width) * i + check for i, check in enumerate(checks)]
    for report, row in zip(reports, rows, strict=True):
        cells = "".join(cell.ljust(width) for cell in row)
        lines.append(f"{report.name:{margin}}{cells}{'FAILED' if report.failures else 'ok'}")

    totals = ", ".join(
        f"{sum(counts[check, outcome] for check in checks)} {outcome}"
        for outcome in ("passed", "failed", "xfailed", "skipped")
    )
    failing = sum(bool(report.failures) for report in reports)
    lines += ["", _LEGEND, f"{len(reports)} operators, {failing} failing. Cases: {totals}."]
    return "\n".join(lines)


def reasons(reports: Sequence[Report], limit: int) -> str:
    """The commonest reasons to skip, each with its checks and its operators."""
    skipped: dict[str, list[tuple[str, str]]] = {}
    for report in reports:
        for check, reason in report.skips:
            skipped.setdefault(reason, []).append((check, report.name))
    lines = []
    for reason in sorted(skipped, key=lambda reason: -len(skipped[reason]))[:limit]:
        checks, names = (list(dict.fromkeys(each)) for each in zip(*skipped[reason]))
        others = f" and {len(names) - 1} more" * (len(names) > 1)
        lines.append(f"Skipped in {', '.join(checks)} of {names[0]}{others}:\n  {reason}\n")
    if len(skipped) > limit:
        lines.append(f"--skips {len(skipped)} shows all reasons to skip.\n")
    return "".join(lines) + "\n" * bool(lines)
