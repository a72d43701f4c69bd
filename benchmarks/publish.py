"""Write the committed measurements into the docs, and draw the README's chart from them.

A page takes a table by the lines <!-- figures: NAME --> and <!-- end of figures -->.
"""

import argparse
import re
import sys
import textwrap
from pathlib import Path

from . import markdown, records
from .clipping import CLIPPED
from .records import PROJECT, Data, Rows
from .tables import TABLES

_BLOCK = re.compile(r"(<!-- figures: ([\w-]+) -->\n)(.*?)(<!-- end of figures -->)", re.S)
_OURS = "clipped_grad"


def _rows(data: Data, name: str) -> Rows:
    """In the table's order, and without those that it no longer has."""
    return {label: data[name][label] for label in TABLES[name].rows if label in data.get(name, {})}


def _headline(rows: Rows) -> str:
    if missing := [label for label in TABLES["clipped"].rows if label not in rows]:
        raise ValueError(f"The headline needs every clipped sum, and lacks: {'; '.join(missing)}")
    time, memory = (markdown.spread(rows, _OURS, kind) for kind in ("time", "memory"))
    if not time or not memory:
        raise ValueError("The headline needs clipped sums that all ran, and on one machine.")
    hardware = next(iter(rows.values())).machine.hardware
    return textwrap.fill(
        f"A clipped sum takes **{time[0]:.2f} times the time and {memory[0]:.2f} times the memory "
        f"of a plain training step**, as geometric means over {len(rows)} tasks that include "
        "pretrained language models on English text, LoRA and bfloat16. From task to task the time "
        f"ranges from {time[1]:.2f} to {time[2]:.2f}, and the memory from {memory[1]:.2f} to "
        f"{memory[2]:.2f}. Measured on {hardware}.",
        100,
    )


def pages(project: Path, data: Data) -> dict[Path, str]:
    """The new text of each page that has to change. A block without measurements is left as is."""

    def filled(block: re.Match[str]) -> str:
        start, name, _, end = block.groups()
        rows = _rows(data, "clipped" if name == "headline" else name)
        if not rows:
            return block[0]
        if name == "headline":
            return f"{start}{_headline(markdown.measured(rows))}\n{end}"
        return f"{start}{markdown.whole(TABLES[name], rows)}\n{end}"

    texts = {
        page: page.read_text() for page in (*project.glob("*.md"), *project.glob("docs/**/*.md"))
    }
    return {page: new for page, old in texts.items() if (new := _BLOCK.sub(filled, old)) != old}


def publish(project: Path, data: Data) -> None:
    from . import chart  # It needs matplotlib.

    changed = pages(project, data)
    if rows := markdown.measured(_rows(data, "clipped")):
        title = f"Clipped sums on {next(iter(rows.values())).machine.hardware}"
        chart.draw(rows, [_OURS, *CLIPPED.peers], title, project / "docs/speed.png")
    for page, text in changed.items():
        page.write_text(text)


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__).parse_args()
    try:
        publish(PROJECT, records.read(records.default_path("cpu")))
    except ValueError as error:
        sys.exit(str(error))
