"""Checks batchrules on a GPU and writes one report. It installs and downloads nothing."""

import argparse
import importlib.util
import os
import platform
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch

PROJECT = Path(__file__).resolve().parent.parent
STAGES = ("harness", "models", "training", "benchmark")
_MAX_JOBS = 16  # Each holds a CUDA context.
_WINDING_DOWN = 0.15  # The share of the time in which the harness starts no more operators.


def _arguments(stage: str, options: argparse.Namespace, seconds: float) -> list[str]:
    if stage == "models":
        return ["benchmarks.agreement", *options.task, "--device", options.device]
    if stage == "training":
        return ["scripts.check_training", "--device", options.device]
    if stage == "benchmark":
        data = options.report.resolve().with_suffix(".csv")
        return ["benchmarks", *options.task, "--device", options.device, "--data", str(data)]
    has_op_db = all(map(importlib.util.find_spec, ("expecttest", "numpy")))
    return [
        *("batchrules.opinfo", *options.operator, "--device", options.device, "--isolate"),
        *(f"--dtype={dtype}" for dtype in ("float32", "float16", "bfloat16")),
        f"--jobs={min(len(os.sched_getaffinity(0)), _MAX_JOBS)}",
        f"--minutes={seconds * (1 - _WINDING_DOWN) / 60:.2f}",
        *([] if has_op_db else ["--no-op-db"]),
    ]


def _run(arguments: list[str], seconds: float) -> tuple[str, str]:
    """Runs a module. -> the outcome, and all that it printed."""
    # The Trainer would spread its batch over all cards that it sees.
    first_card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    with subprocess.Popen(
        [sys.executable, "-u", "-m", *arguments],
        cwd=PROJECT,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": first_card},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=max(seconds, 0))[0]
            return "FAILED" if process.returncode else "passed", output
        except subprocess.TimeoutExpired:
            pass
        finally:
            with suppress(ProcessLookupError):  # Its workers are in its process group.
                os.killpg(process.pid, signal.SIGKILL)
        return "OUT OF TIME", process.communicate()[0]


def _stage(stage: str, options: argparse.Namespace, start: float) -> tuple[bool, str]:
    """Whether the stage passed, and its section of the report."""
    left = lambda: start + 60 * options.minutes - time.monotonic()
    arguments = ["batchrules", "build"]
    # Any stage's import would build, but the harness must know how much time that leaves it.
    outcome, output = _run(arguments, left()) if stage == "harness" else ("passed", "")
    if outcome == "passed":
        arguments = _arguments(stage, options, left())
        outcome, output = _run(arguments, left())
    if stage == "harness" or outcome != "passed":
        output = f"```\n{output.rstrip()}\n```"
    title = f"## {stage}: {outcome}, in {time.monotonic() - start:.0f} s"
    return outcome == "passed", f"{title}\n\n`python -m {shlex.join(arguments)}`\n\n{output}\n"


def _write(report: Path, heading: str, stage: str, section: str) -> None:
    """Keeps the sections of the other stages, if they are for the same device and versions."""
    earlier = report.read_text() if report.exists() else ""
    parts = re.split(r"^(?=## )", earlier, flags=re.M)
    sections = {part[3:].partition(":")[0]: part for part in parts[1:] if parts[0] == heading}
    sections[stage] = section + "\n"
    report.parent.mkdir(parents=True, exist_ok=True)
    report.write_text(heading + "".join(sections.get(name, "") for name in STAGES))


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"of: {', '.join(STAGES)}. The default is all")
    add("--report", type=Path, default=PROJECT / "gpu-report.md")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--minutes", type=float, default=7.75, help="the limit of each stage, with the build")
    add("--operator", action="append", default=[], help="only these, in the harness")
    add("--task", action="append", default=[], help="only these models")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"unknown stages: {', '.join(sorted(unknown))}")
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"check-gpu: torch {torch.__version__} finds no GPU, so nothing was checked.")

    device = torch.cuda.get_device_name() if options.device == "cuda" else "the CPU"
    versions = f"torch {torch.__version__}, Python {platform.python_version()}"
    heading = f"# batchrules on {device}\n\n{versions}\n\n"
    all_passed = True
    for stage in options.stages or STAGES:
        print(f"Running the {stage} stage", flush=True)
        passed, section = _stage(stage, options, start)
        _write(options.report, heading, stage, section)
        print(section.partition("\n")[0].removeprefix("## "), flush=True)
        all_passed, start = all_passed and passed, time.monotonic()
    print(f"The report is {options.report}")
    return int(not all_passed)


if __name__ == "__main__":
    sys.exit(main())
