"""python -m batchrules.opinfo [OPERATOR ...] [--exhaustive]"""

import argparse
import fnmatch
import functools
import multiprocessing
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor

import torch
from tqdm import tqdm

from . import _catalog
from ._plan import Depth
from ._run import Report, run_operator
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


def _reports(run: Callable[[str], Report], names: list[str], jobs: int) -> Iterator[Report]:
    if jobs == 1:
        yield from map(run, names)
        return
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs, context, torch.set_num_threads, (1,)) as pool:
        yield from pool.map(run, names)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("no CUDA device is available")
    names = _select(parser, options)
    run = functools.partial(
        run_operator, depth=options.depth, seed=options.seed, device=options.device
    )
    reports = []
    with tqdm(total=len(names), unit="operator", leave=False, disable=None) as progress:
        for report in _reports(run, names, options.jobs):
            reports.append(report)
            if report.failures:
                progress.write(report.summary(options.failures) + "\n")
            progress.update()
    print(table(reports))
    return int(any(report.failures for report in reports))


if __name__ == "__main__":
    sys.exit(main())
