"""The README's chart."""

from pathlib import Path

from matplotlib.figure import Figure

from .records import Rows

_COLOURS = ("#c2410c", "#0e7490", "#475569", "#7c9a3d", "#b8c0cc")
_BOTTOM = 0.25


def draw(rows: Rows, names: list[str], title: str, path: Path) -> None:
    """Bars of each method's time and memory over a plain step's, for each task."""
    figure = Figure(figsize=(13, 5.5), layout="constrained")
    width = 0.85 / len(names)
    for axes, kind in zip(figure.subplots(2, sharex=True), ("time", "memory")):
        for slot, (name, colour) in enumerate(zip(names, _COLOURS)):
            places = [i + (slot - (len(names) - 1) / 2) * width for i in range(len(rows))]
            heights = [row.ratio(name, kind) or 0 for row in rows.values()]
            bars = axes.bar(places, heights, width, color=colour, label=name * (kind == "time"))
            axes.bar_label(bars, [f"{h:.1f}" if h else "" for h in heights], fontsize=8)
            for place, row in zip(places, rows.values()):
                if name in row.errors:
                    axes.text(place, 1.1 * _BOTTOM, "x", color=colour, ha="center")
        axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
        axes.set_yscale("log")
        axes.set_ylim(_BOTTOM, 1.3 * axes.get_ylim()[1])
        ticks = [tick for tick in (0.5, 1, 2, 5, 10, 20, 50) if tick < axes.get_ylim()[1]]
        axes.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.minorticks_off()
        axes.set_xticks(
            range(len(rows)), [label.replace(", ", ",\n") for label in rows], fontsize=9
        )
        axes.set_ylabel(f"{kind} / plain step")
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(
        f"{title}\nLower is better. x is a method that fails, and a gap one not run.", fontsize=11
    )
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False)
    figure.savefig(path, dpi=110)
