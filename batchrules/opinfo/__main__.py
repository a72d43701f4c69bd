"""python -m batchrules.opinfo [OPERATOR ...] [--exhaustive]"""

import argparse
import fnmatch
import math
import sys
from collections.abc import Iterator, Sequence

import torch

from . import _catalog, _processes
from ._case import DTYPES
from ._plan import Depth
from ._run import Report, Scope, run_operator
from ._table import table


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m batchrules.opinfo", description="Test batching rules against a Python loop."
    )
    add = parser.add_argument
    add("operators", nargs="*", metavar="OPERATOR", help="relu, aten::add.Tensor or '*norm*'")
    add("--family", action="append", default=[], help="the operators of one file of samples")
    depths = parser.add_mutually_exclusive_group()
    for depth in (Depth.EXHAUSTIVE, Depth.PRODUCT):
        flag = f"--{depth.name.lower()}"
        depths.add_argument(flag, dest="depth", action="store_const", const=depth, help=depth.value)
    add("--jobs", type=int, default=1, metavar="N", help="run in N processes")
    add("--seed", type=int, default=0, help="choose other combinations of the axes")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--dtype", action="append", choices=DTYPES, help="only these dtypes")
    add("--isolate", action="store_true", help="treat bad values as on a GPU, where it is implied")
    add("--no-op-db", action="store_true", help="leave out the samples that need expecttest")
    add("--minutes", type=float, default=math.inf, help="fail the operators not started by then")
    add("--failures", type=int, default=3, metavar="N", help="show N failures of each operator")
    parser.set_defaults(depth=Depth.SLICE)
    return parser


def _select(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[str]:
    known, names = _catalog.operators(), []
    for pattern in map(_catalog.qualified, options.operators):
        matches = fnmatch.filter(known, pattern) or fnmatch.filter(known, f"{pattern}.*")
        if not matches:
            parser.error(f"no rule and no sample for {pattern}")
        names += matches
    for family in options.family:
        try:
            names += _catalog.family(family)
        except KeyError:
            parser.error(f"no file {family}.py in batchrules/opinfo/samples")
    return list(dict.fromkeys(names)) or known


def _reports(names: list[str], options: argparse.Namespace) -> Iterator[Report]:
    guarded = options.isolate or options.device != "cpu"
    scope = Scope(options.device, options.dtype or DTYPES, not options.no_op_db, guarded)
    arguments = options.depth, options.seed, scope
    if options.jobs == 1 and not guarded and options.minutes == math.inf:
        return (run_operator(name, *arguments) for name in names)
    return _processes.reports(names, *arguments, options.jobs, 60 * options.minutes)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("no CUDA device is available")
    names = _select(parser, options)
    reports = []
    for report in _reports(names, options):
        reports.append(report)
        if report.failures:
            print(report.summary(options.failures) + "\n", flush=True)
        if sys.stderr.isatty():
            print(f"{len(reports)} of {len(names)} operators", end="\r", file=sys.stderr)
    print(table(reports))
    return int(any(report.failures for report in reports))


if __name__ == "__main__":
    sys.exit(main())
