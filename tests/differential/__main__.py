"""The long mode: one seed after another, until the time is up."""

import argparse
import faulthandler
import itertools
import sys
import time

from .judge import judge


def main():
    parser = argparse.ArgumentParser("python -m differential", description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--first", type=int, default=10_000, help="the first seed")
    parser.add_argument("--failures", type=int, default=10, help="stop after so many")
    args = parser.parse_args()
    faulthandler.enable()

    start, compared, failures = time.monotonic(), 0, 0
    for seed in itertools.count(args.first):
        verdict = judge(seed)
        compared += verdict.compared
        if verdict.harm:
            failures += 1
            print(f"batchrules {verdict.harm}\n", flush=True)
        seconds = time.monotonic() - start
        if seconds >= args.seconds or failures >= args.failures:
            break
    print(
        f"seeds {args.first} to {seed} in {seconds:.0f} s: {compared} compared, {failures} failed"
    )
    sys.exit(failures > 0)


main()
