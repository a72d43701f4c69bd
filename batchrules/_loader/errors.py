"""The error of a failed import, and the loader's messages."""

import sys


class BuildError(ImportError):
    """The library cannot be built or loaded. The message says what to do."""


def say(message: str) -> None:
    print(f"batchrules: {message}", file=sys.stderr, flush=True)
