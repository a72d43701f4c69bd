"""The command line: python -m batchrules {info,build,rules}."""

import argparse
import platform
import sys

import torch

import batchrules
from batchrules._loader import build, cache, library


def _info() -> None:
    def show(label: str, value: object) -> None:
        print(f"{label:13}{value}", flush=True)

    show("batchrules", batchrules.__version__)
    show("torch", f"{torch.__version__} (commit {torch.version.git_version[:10]})")
    show("python", f"{platform.python_version()} on {platform.platform()}")
    show("cache", cache.location())
    show("binary", cache.binary())
    show("vector path", library.vector_path())
    show("AMX", "yes" if library.allow_amx(True) else "no")
    show("threads", torch.get_num_threads())
    show("operators", len(batchrules.rules()))
    show("on import", "off (BATCHRULES_DISABLE)" if build.flag("BATCHRULES_DISABLE") else "on")


def _main() -> None:
    parser = argparse.ArgumentParser("python -m batchrules", description=batchrules.__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the versions, the build and the vector path in use")
    build = commands.add_parser("build", help="compile now, rather than at the first import")
    build.add_argument(
        "--for-all-users",
        action="store_true",
        help="also put the binary into the package's folder, where it needs no cache",
    )
    commands.add_parser("rules", help="list the operators that batchrules handles")
    arguments = parser.parse_args()

    if arguments.command == "info":
        _info()
    elif arguments.command == "rules":
        print(*batchrules.rules(), sep="\n")
    else:
        library.load()
        print(cache.ship() if arguments.for_all_users else cache.binary())


if __name__ == "__main__":
    try:
        _main()
    except build.BuildError as error:
        sys.exit(str(error))
    except BrokenPipeError:  # As in `rules | head`.
        sys.stderr.close()
    except KeyboardInterrupt:
        sys.exit(130)
