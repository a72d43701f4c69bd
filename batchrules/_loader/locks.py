"""Keeps builds that share a cache apart, on one machine and across the nodes of a cluster."""

import os
import platform
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from batchrules._loader.build import digest
from batchrules._loader.errors import say


@contextmanager
def _flock(path: Path) -> Iterator[int]:
    import fcntl

    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("waiting for another process that is compiling the rules")
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def locked(path: Path) -> Iterator[int]:
    """Excludes this node's other processes, and other nodes' where the file system does.

    The kernel frees the lock when its holders die, so it is never left stale.
    """
    path.touch()  # Raises if the cache cannot be written.
    with ExitStack() as stack:
        try:
            descriptor = stack.enter_context(_flock(path))
        except OSError:  # Lustre and NFS can be mounted without locks.
            local = f"batchrules-{digest(os.geteuid(), path)}.lock"
            descriptor = stack.enter_context(_flock(Path(tempfile.gettempdir(), local)))
        yield descriptor


@contextmanager
def own_tree(tree: Path) -> Iterator[Path]:
    """`tree`, or one for this build alone if another node is in it. Call it inside `locked`.

    On GPFS, and with some options on Lustre and NFS, a lock holds within one node only. Creating
    a file is atomic across nodes on all of them, so a node claims the tree by a file with its name.
    """
    claim, node = tree.with_name(f"claim-{tree.name}"), platform.node()
    with suppress(FileExistsError), claim.open("x") as file:
        file.write(node)
    try:
        ours = claim.read_text() == node  # Or left by a killed build of this node.
    except FileNotFoundError:
        ours = False
    if ours:
        try:
            yield tree
        finally:
            claim.unlink(missing_ok=True)
    else:
        spare = tree.with_name(f"{tree.name}-{digest(node)}")
        shutil.rmtree(spare, ignore_errors=True)
        yield spare
        shutil.rmtree(spare, ignore_errors=True)  # After a failure it holds the log.
