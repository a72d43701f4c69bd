"""Writes one wheel to dist/, with a binary for each release of torch. `make wheel` runs it."""

import argparse
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from batchrules._loader import build, cache, toolchain
from batchrules._loader.build import Torch
from batchrules._loader.errors import BuildError

PROJECT = Path(__file__).resolve().parent.parent
RELEASES = ("2.11.0", "2.12.0", "2.12.1", "2.13.0", "2.14.0", "2.14.1", "2.15.0", "2.16.0")
_FROM_TORCH = ("libtorch_cpu.so", "libc10.so", "libgomp.so.1")  # Importing torch loads them.


def _python(*arguments: object, **variables: str) -> None:
    command = [sys.executable, *map(str, arguments)]
    subprocess.run(command, env=os.environ | variables, check=True)


def find_torch(release: str, project: Path) -> Torch:
    """The installed torch, or else a copy under build/ without the libraries that it runs on."""
    if (installed := Torch.installed()).release == release:
        return installed
    folder = project / "build" / f"torch-{release}"
    if not folder.exists():
        partial = folder.with_name(f"{folder.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        _python("-m", "pip", "install", "-q", "--no-deps", "--target", partial, f"torch=={release}")
        partial.rename(folder)
    about = runpy.run_path(str(folder / "torch/version.py"))
    # Every published wheel that we support has the C++11 ABI.
    return Torch(about["__version__"], about["git_version"], True, folder / "torch")


def write_wheel(project: Path, torches: list[Torch]) -> Path:
    patchelf = toolchain.tool("patchelf")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for torch in torches:
            binary = shutil.copyfile(cache.cached(project, torch), scratch / "binary.so")
            subprocess.run([patchelf, "--remove-rpath", binary], check=True)  # The builder's torch.
            build.store_binary(binary, scratch / "binaries", build.release_key(project, torch))
        options = "--quiet", "--wheel", "--no-isolation", "--outdir", scratch
        # -P, since a project has a folder named build.
        arguments = "-P", "-m", "build", *options, project
        _python(*arguments, BATCHRULES_WHEEL_BINARIES=str(scratch / "binaries"))

        excluded = [f"--exclude={library}" for library in _FROM_TORCH]
        path = os.pathsep.join([str(Path(patchelf).parent), os.environ.get("PATH", "")])
        repair = "repair", *excluded, "--only-plat", "--wheel-dir", scratch / "tagged"
        _python("-m", "auditwheel", *repair, *scratch.glob("*.whl"), PATH=path)
        (wheel,) = scratch.glob("tagged/*.whl")

        # A library that auditwheel grafts changes the binaries, which then fail their checksums.
        shutil.unpack_archive(wheel, scratch / "unpacked", "zip")
        for torch in torches:
            key = build.release_key(project, torch)
            if not build.find_binary(scratch / "unpacked/batchrules/_binary", key):
                raise BuildError(
                    f"The binary for torch {torch.release} needs a library that neither torch nor "
                    "every Linux has, such as Clang's OpenMP. Build it with GCC, in a new cache."
                )
        (project / "dist").mkdir(exist_ok=True)
        for earlier in project.glob("dist/*.whl"):
            earlier.unlink()
        return Path(shutil.move(wheel, project / "dist"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="make wheel", description=__doc__)
    parser.add_argument("releases", nargs="*", metavar="RELEASE", default=RELEASES)
    releases = dict.fromkeys(parser.parse_args().releases)
    if unknown := [release for release in releases if release not in RELEASES]:
        parser.error(f"torch {', '.join(unknown)} is not among {', '.join(RELEASES)}")
    if build.flag("BATCHRULES_SANITIZE"):
        parser.error("BATCHRULES_SANITIZE is set")
    try:
        print(write_wheel(PROJECT, [find_torch(release, PROJECT) for release in releases]))
    except (BuildError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
