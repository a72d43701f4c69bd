"""The data file: a line for each method of each row, with the machine that measured it."""

import csv
import re
import subprocess
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import torch

PROJECT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Machine:
    processor: str
    threads: str  # Empty on a GPU.
    torch: str
    commit: str

    @property
    def hardware(self) -> str:
        return f"{self.processor}, {self.threads} threads" if self.threads else self.processor

    def __str__(self) -> str:
        return f"{self.hardware}, torch {self.torch}, commit {self.commit}"


@dataclass(frozen=True)
class Row:
    """By method, the base first. One that could not run at all has only the base's error."""

    machine: Machine
    batch: str
    time: dict[str, float]  # Seconds.
    memory: dict[str, float]  # Bytes.
    errors: dict[str, str]

    def ratio(self, method: str, kind: str) -> float | None:
        values: dict[str, float] = getattr(self, kind)
        return values[method] / next(iter(values.values())) if method in values else None


Rows = dict[str, Row]
Data = dict[str, Rows]  # By table.
_OF_MACHINE = [each.name for each in fields(Machine)]
_COLUMNS = ["table", "row", "batch", "method", "seconds", "bytes", "error", *_OF_MACHINE]


def default_path(device: str) -> Path:
    return PROJECT / "benchmarks" / f"measurements-{device}.csv"


def _processor() -> str:
    """A virtual machine often hides the model, so the units that matter are named too."""
    about = Path("/proc/cpuinfo").read_text()
    name = re.search(r"^model name\s*: (.*)", about, re.M)
    flags = set(about.split())
    unit = "a" if flags & {"amx_bf16", "avx512_bf16", "bf16"} else "no"
    units = [torch.backends.cpu.get_cpu_capability(), *["AMX"] * ("amx_bf16" in flags)]
    plain = re.sub(r"\((R|TM)\)", "", name[1]) if name else "A processor"
    return f"{plain} ({', '.join(units)}, {unit} bfloat16 unit)"


def _commit() -> str:
    """With a + if the code that is measured has been edited since."""

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=PROJECT, text=True).strip()

    try:
        edits = git("status", "--porcelain", "batchrules", "CMakeLists.txt", "benchmarks/*.py")
        return git("rev-parse", "--short", "HEAD") + "+" * bool(edits)
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def this_machine(device: str) -> Machine:
    if device == "cuda":
        return Machine(torch.cuda.get_device_name(), "", str(torch.__version__), _commit())
    return Machine(_processor(), str(torch.get_num_threads()), str(torch.__version__), _commit())


def read(path: Path) -> Data:
    data: Data = {}
    for line in csv.DictReader(path.read_text().splitlines() if path.exists() else ()):
        new = Row(Machine(*(line[name] for name in _OF_MACHINE)), line["batch"], {}, {}, {})
        row, method = (
            data.setdefault(line["table"], {}).setdefault(line["row"], new),
            line["method"],
        )
        if line["error"]:
            row.errors[method] = line["error"]
        else:
            row.time[method], row.memory[method] = float(line["seconds"]), float(line["bytes"])
    return data


def update(path: Path, table: str, label: str, new: Row) -> None:
    """Replaces one row. What could not run here leaves an earlier measurement as it is."""
    data = read(path)
    rows = data.setdefault(table, {})
    if new.time or label not in rows or not rows[label].time:
        rows[label] = new
    lines: list[list[object]] = [list(_COLUMNS)]
    for table, rows in data.items():
        for label, row in rows.items():
            results = [[m, f"{row.time[m]:.5g}", int(row.memory[m]), ""] for m in row.time]
            results += [[method, "", "", error] for method, error in row.errors.items()]
            machine = asdict(row.machine).values()
            lines += [[table, label, row.batch, *result, *machine] for result in results]
    partial = path.with_suffix(".partial")
    with partial.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(lines)
    partial.replace(path)
