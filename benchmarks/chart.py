"""The README's chart."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from .methods import Suite

_COLOURS = ("#c2410c", "#0e7490", "#475569", "#7c9a3d", "#b8c0cc")
_BOTTOM = 0.25

Ratios = Mapping[str, Mapping[str, Mapping[str, float]]]  # By task, measure and method.


def draw(suite: Suite, ratios: Ratios, path: Path, device: str) -> None:
    """Bars of each method's time and memory over the base's, for each task."""
    figure = Figure(figsize=(11, 5.5), layout="constrained")
    names = [next(iter(suite.ours)), *suite.peers]
    width = 0.85 / len(names)
    for axes, kind in zip(figure.subplots(2, sharex=True), ("time", "memory")):
        for slot, (name, colour) in enumerate(zip(names, _COLOURS)):
            places = [i + (slot - (len(names) - 1) / 2) * width for i in range(len(ratios))]
            heights = [row[kind].get(name, 0) for row in ratios.values()]
            bars = axes.bar(places, heights, width, color=colour, label=name * (kind == "time"))
            axes.bar_label(bars, [f"{h:.1f}" if h else "" for h in heights], fontsize=8)
            for place, height in zip(places, heights):
                if not height:
                    axes.text(place, 1.1 * _BOTTOM, "x", color=colour, ha="center")
        axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
        axes.set_yscale("log")
        axes.set_ylim(_BOTTOM, 1.3 * axes.get_ylim()[1])
        ticks = [tick for tick in (0.5, 1, 2, 5, 10, 20, 50) if tick < axes.get_ylim()[1]]
        axes.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.minorticks_off()
        axes.set_xticks(range(len(ratios)), list(ratios))
        axes.set_ylabel(f"{kind} / {suite.base_name}")
        axes.spines[["top", "right"]].set_visible(False)
    where = "CPU" if device == "cpu" else "GPU"
    figure.suptitle(f"{suite.title} on the {where}. Lower is better, and x is a method that fails.")
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False)
    figure.savefig(path, dpi=110)
