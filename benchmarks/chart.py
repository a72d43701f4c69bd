"""The README's chart."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

_COLOURS = {
    "batchrules": "#c2410c",
    "PyTorch": "#475569",
    "Opacus": "#0e7490",
    "ExpandedWeights": "#7c9a3d",
    "Loop": "#b8c0cc",
}


def draw(ratios: Mapping[str, Mapping[str, float]], path: Path, device: str) -> None:
    """Bars of each method's time over the floor's, for each task."""
    figure = Figure(figsize=(11, 4), layout="constrained")
    axes = figure.subplots()
    width = 0.85 / len(_COLOURS)
    for slot, (method, colour) in enumerate(_COLOURS.items()):
        places = [i + (slot - (len(_COLOURS) - 1) / 2) * width for i in range(len(ratios))]
        heights = [row.get(method, 0) for row in ratios.values()]
        bars = axes.bar(places, heights, width, color=colour, label=method)
        axes.bar_label(bars, [f"{h:.1f}" if h else "" for h in heights], fontsize=7)
        for place, height in zip(places, heights, strict=True):
            if not height:
                axes.text(place, 0.165, "x", color=colour, ha="center")
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_yscale("log")
    axes.set_ylim(bottom=0.15)
    ticks = [0.5, 1, 2, 5, 10, 20]
    axes.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.set_xticks(range(len(ratios)), list(ratios))
    axes.set_ylabel("time / floor (lower is better)")
    axes.set_title(
        f"Per-sample gradients on the {'CPU' if device == 'cpu' else 'GPU'}. The floor is one "
        "backward pass and one write of the result; x is a method that fails.",
        fontsize=10,
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(_COLOURS), frameon=False)
    figure.savefig(path, dpi=110)
