"""Finds the programs that a build needs, and how many of them this machine can run at once."""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from batchrules._loader.errors import BuildError, say

OLDEST_GCC, OLDEST_CLANG = 11, 16
_MEMORY_PER_JOB = 1.5 * 2**30
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class _Unfit(Exception):
    """Why a compiler cannot be used."""


def tool(name: str) -> str:
    # A virtual environment that is not activated has its programs off the PATH.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    if found := shutil.which(name, path=path):
        return found
    raise BuildError(f"batchrules needs {name} to compile its rules. Run: pip install {name}")


def _output(command: list[str], source: str) -> str | None:
    done = subprocess.run([*command, "-xc++", "-"], input=source.encode(), capture_output=True)
    return None if done.returncode else done.stdout.decode(errors="replace")


def _macros(command: list[str], source: str = "") -> dict[str, str]:
    """Those that the compiler defines for this source. There are none if it fails."""
    listed = _output([*command, "-dM", "-E"], source) or ""
    return dict(re.findall(r"^#define (\w+) (.*)", listed, re.M))


def _require(name: str, version: str, oldest: int) -> None:
    if int(version) < oldest:
        raise _Unfit(f"is too old ({name} {version})")


def _fitted(command: list[str]) -> list[str]:
    """The command, with what it needs to make a binary that runs on every node of a cluster."""
    if not shutil.which(command[0]):
        raise _Unfit("is not installed")
    macros = _macros(command)
    if "__clang_major__" in macros:
        _require("Clang", macros["__clang_major__"], OLDEST_CLANG)
    elif "__GNUC__" in macros:
        _require("GCC", macros["__GNUC__"], OLDEST_GCC)
    else:
        raise _Unfit("does not work")

    # A cluster's compiler may be a wrapper that targets the node on which it runs.
    if "__SSE3__" in macros:
        command = [*command, "-march=x86-64"]
    if not (macros := _macros([*command, "-std=c++20"], "#include <version>\n")):
        raise _Unfit("has no C++20 library")
    if "_GLIBCXX_RELEASE" not in macros:
        raise _Unfit("does not use libstdc++, as torch does")
    _require("the libstdc++ of GCC", macros["_GLIBCXX_RELEASE"], OLDEST_GCC)
    if "__SSE3__" in macros:
        raise _Unfit("has options for instructions that not every processor has")
    if macros.get("__FINITE_MATH_ONLY__") == "1":
        raise _Unfit("has options that assume finite numbers, so NaN would pass the clipping")
    if not _macros([*command, "-fopenmp"], "#include <omp.h>\n"):
        raise _Unfit("has no OpenMP")

    amx = 'asm("tdpbf16ps %tmm2, %tmm1, %tmm0");'
    if "__x86_64__" in macros and _output([*command, "-c", "-o", os.devnull], amx) is None:
        say("the assembler is older than binutils 2.36, so this build will not use AMX")
        command = [*command, "-DBATCHRULES_NO_AMX"]
    return command


def compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    reasons = []
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        try:
            return _fitted(command)
        except _Unfit as reason:
            reasons.append(f"{shlex.join(command)} {reason}")
    raise BuildError(
        f"batchrules needs a C++20 compiler with OpenMP (GCC {OLDEST_GCC}, Clang {OLDEST_CLANG} "
        f"or later), but {'; '.join(reasons)}. "
        "Install one (on Debian and Ubuntu: apt-get install g++), or name one in CXX."
    )


def _memory_limits() -> Iterator[int]:
    """The machine's, and those of this process's cgroup and of the groups above it."""
    yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, group = line.split(":", 2)  # Version 2 names no controller.
        name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller)
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents) if name else ():
            with suppress(OSError, ValueError):  # Hidden by a container, or "max".
                yield int((_CGROUPS / controller / folder / str(name)).read_text())


def jobs() -> str:
    fitting = min(len(os.sched_getaffinity(0)), int(min(_memory_limits()) / _MEMORY_PER_JOB))
    return os.environ.get("MAX_JOBS") or str(max(fitting, 1))
