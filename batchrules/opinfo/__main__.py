"""python -m batchrules.opinfo [OPERATOR ...] [--table FILE] [--exhaustive]"""

import argparse
import fnmatch
import math
import sys
from collections.abc import Iterator, Sequence

import torch

from . import _catalog, _lookup, _processes
from ._case import DTYPES
from ._plan import Depth
from ._run import Report, Scope
from ._table import reasons, table


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m batchrules.opinfo", description="Test batching rules against a Python loop."
    )
    add = parser.add_argument
    add("operators", nargs="*", metavar="OPERATOR", help="relu, aten::add.Tensor or '*norm*'")
    add("--table", metavar="FILE[:NAME]", help="a file or a module with a list named `operators`")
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
    add("--skips", type=int, default=10, metavar="N", help="show the N commonest reasons to skip")
    parser.set_defaults(depth=Depth.SLICE)
    return parser


def _select(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[str]:
    try:
        own = list(_lookup.table(options.table)) if options.table else []
    except (OSError, ImportError, AttributeError, LookupError, TypeError, ValueError) as error:
        parser.error(f"cannot read the table {options.table}: {error}")
    known, names = own if options.table else _catalog.operators(), []
    for given in options.operators:
        qualified = _catalog.qualified(given)
        patterns = [given] * bool(own) + [qualified, f"{qualified}.*"]
        matches = next(filter(None, (fnmatch.filter(known, each) for each in patterns)), [])
        try:
            names += matches or [_lookup.find(given, options.table).name]
        except LookupError as error:
            parser.error(str(error))
    for family in options.family:
        try:
            names += _catalog.family(family)
        except KeyError:
            parser.error(f"no file {family}.py in batchrules/opinfo/samples")
    if not (names or known):
        parser.error(f"the table {options.table} is empty")
    return list(dict.fromkeys(names)) or known


def _reports(names: list[str], options: argparse.Namespace) -> Iterator[Report]:
    guarded = options.isolate or options.device != "cpu"
    scope = Scope(options.device, tuple(options.dtype or DTYPES), not options.no_op_db, guarded)
    arguments = options.depth, options.seed, scope
    if options.jobs == 1 and not guarded and options.minutes == math.inf:
        return (_processes.run_named(name, options.table, *arguments) for name in names)
    return _processes.reports(names, *arguments, options.jobs, 60 * options.minutes, options.table)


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
    print(reasons(reports, options.skips) + table(reports))
    return int(any(report.failures for report in reports))


if __name__ == "__main__":
    sys.exit(main())
