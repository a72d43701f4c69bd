"""Compiles the C++ sources against a build of torch, for setup.py and for the first import."""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from batchrules._loader import toolchain
from batchrules._loader.errors import BuildError, say

OLDEST_TORCH, NEWEST_TORCH = "2.11", "2.16"  # Later releases get a trial first.


def unsuited(version: str, cause: str) -> BuildError:
    """The error for a release of torch that has changed under us."""
    return BuildError(
        f"batchrules does not work with torch {version}, and has registered nothing: {cause}. "
        f"Update batchrules, or run: pip install 'torch=={NEWEST_TORCH}.*'"
    )


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def flag(name: str) -> bool:
    """Whether an environment variable is set to something that means yes."""
    return os.environ.get(name, "").lower() not in ("", "0", "false", "no", "off")


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


@dataclass(frozen=True)
class Torch:
    """The torch that a binary is for. Another one would load it without complaint, and misread."""

    version: str
    commit: str
    cxx11_abi: bool
    root: Path

    @classmethod
    def installed(cls) -> "Torch":
        import torch

        version = str(torch.__version__)
        if _release(version) < _release(OLDEST_TORCH):
            raise BuildError(
                f"batchrules needs torch {OLDEST_TORCH} or later, but torch {version} is "
                f"installed. Run: pip install 'torch>={OLDEST_TORCH}'"
            )
        root = Path(torch.__file__).parent
        return cls(version, torch.version.git_version, torch.compiled_with_cxx11_abi(), root)

    @property
    def is_tested(self) -> bool:
        return _release(self.version) <= _release(NEWEST_TORCH)

    @property
    def name(self) -> str:
        identity = digest(self.commit, self.cxx11_abi, platform.machine(), platform.libc_ver())
        return f"torch-{self.version}-{identity[:8]}"

    @property
    def release(self) -> str:
        """The version, without the label that tells a CPU wheel from a CUDA wheel."""
        return re.sub(r"\+(cpu|cu\d+)$", "", self.version)


def sources(project: Path) -> list[Path]:
    """Every file that goes into the binary."""
    suffixes = ("cpp", "h", "hpp")
    found = (path for suffix in suffixes for path in project.glob(f"batchrules/**/*.{suffix}"))
    return [project / "CMakeLists.txt", *sorted(found)]


def _key(project: Path, target: object) -> str:
    contents = [
        (path.relative_to(project).as_posix(), _checksum(path)) for path in sources(project)
    ]
    return digest(target, contents, flag("BATCHRULES_SANITIZE"))


def binary_key(project: Path, torch: Torch) -> str:
    """Names a binary for this very build of torch, and this C library."""
    return _key(project, torch.name)


def release_key(project: Path, torch: Torch) -> str:
    """Names a binary of `make wheel`, whose tag answers for the C library.

    The CPU and CUDA wheels of a release agree in every header and symbol that the binary uses.
    """
    return _key(project, (torch.release, torch.commit, torch.cxx11_abi, platform.machine()))


def find_binary(folder: Path, key: str) -> Path | None:
    """The intact binary for this key. Loading a truncated one would kill the process."""
    try:
        candidates = folder.glob(f"libbatchrules-{key}-*.so")
        return next((path for path in candidates if path.stem.endswith(_checksum(path))), None)
    except OSError:
        return None


def store_binary(binary: Path, folder: Path, key: str) -> Path:
    """Copies a binary into a folder in one step, named by its key and its checksum."""
    folder.mkdir(parents=True, exist_ok=True)
    target = folder / f"libbatchrules-{key}-{_checksum(binary)}.so"
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        copy = Path(shutil.copyfile(binary, Path(scratch, target.name)))
        copy.chmod(0o755)
        copy.replace(target)
    return target


def configure_command(project: Path, torch: Torch) -> list[str]:
    """The CMake call that sets up a build tree. Raises if a tool is missing."""
    if sys.platform != "linux":
        raise BuildError(f"batchrules runs on Linux only, and this is {sys.platform}.")
    variables = {
        "CMAKE_CXX_COMPILER": ";".join(toolchain.compiler()),
        "CMAKE_MAKE_PROGRAM": toolchain.tool("ninja"),
        "TORCH_ROOT": torch.root,
        "TORCH_CXX11_ABI": int(torch.cxx11_abi),
        "BATCHRULES_WERROR": int(flag("BATCHRULES_WERROR")),
        "BATCHRULES_SANITIZE": int(flag("BATCHRULES_SANITIZE")),
    }
    definitions = (f"-D{name}={value}" for name, value in variables.items())
    return [toolchain.tool("cmake"), "-GNinja", f"-S{project}", *definitions]


def _run(command: Sequence[str], on_step: Callable[[int, int], None], held: Sequence[int]) -> None:
    output = []
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        env={**os.environ, "NINJA_STATUS": "[%f/%t] "},
        pass_fds=held,
    ) as process:
        try:
            for line in process.stdout or ():
                if step := re.match(r"\[(\d+)/(\d+)\] ", line):
                    if "Re-checking" not in line and "Re-running" not in line:
                        on_step(int(step[1]), int(step[2]))
                else:
                    output.append(line)
        except BaseException:
            process.terminate()
            process.wait()
            raise
    if process.returncode != 0:
        raise BuildError(
            f"batchrules did not compile.\n$ {shlex.join(command)}\n{''.join(output)}\n"
            "If the compiler was killed, memory ran out: set MAX_JOBS=1. "
            "To try another compiler, name it in CXX."
        )


def _show_progress(done: int, total: int) -> None:
    if sys.stderr.isatty():
        end = "\n" if done == total else ""
        print(f"\rbatchrules: compiled {done} of {total}", end=end, file=sys.stderr, flush=True)
    elif 10 * done // total != 10 * (done - 1) // total:
        say(f"compiled {done} of {total}")


def compile_library(
    torch: Torch, configure: Sequence[str], tree: Path, held: Sequence[int] = ()
) -> Path:
    """Brings a build tree up to date and returns its binary.

    The tools inherit the file descriptors in `held`, so a lock lasts as long as any of them runs.
    """
    # CMake would take these from the environment, where -march=native is common on a cluster.
    setup = [*configure, "-DCMAKE_CXX_FLAGS=", "-DCMAKE_BUILD_TYPE=", f"-B{tree}"]
    try:
        _run(setup, _show_progress, held)
    except BuildError:  # The tree may be damaged.
        shutil.rmtree(tree, ignore_errors=True)
        _run(setup, _show_progress, held)
    binary = tree / "libbatchrules.so"
    binary.unlink(missing_ok=True)
    try:
        _run(
            [toolchain.tool("ninja"), "-C", str(tree), "-j", toolchain.jobs()], _show_progress, held
        )
    except BuildError as error:
        if torch.is_tested:
            raise
        log = tree / "errors.txt"
        log.write_text(str(error))
        raise unsuited(torch.version, f"its rules did not compile (see {log})") from None
    return binary
