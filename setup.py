"""Ships the C++ sources, and binaries too: those of `make wheel`, or one where torch can be seen.

Without a binary for the installed torch, the first import compiles one.
"""

import functools
import importlib.util
import os
import shutil
import sys
from pathlib import Path
from types import ModuleType

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

PROJECT = Path(__file__).resolve().parent
BINARIES = os.environ.get("BATCHRULES_WHEEL_BINARIES")  # A folder, from scripts/build_wheel.py.

# The package's own __init__ needs torch, so the builder is imported under an empty one.
sys.modules["batchrules"] = ModuleType("batchrules")
sys.modules["batchrules"].__path__ = [str(PROJECT / "batchrules")]
builder = importlib.import_module("batchrules._loader.build")
del sys.modules["batchrules"]


@functools.cache
def configure_command() -> list[str] | None:
    """How to compile here, if that is possible."""
    if importlib.util.find_spec("torch") is None:
        return None
    try:
        return builder.configure_command(PROJECT, builder.Torch.installed())
    except ImportError as error:  # pip may be about to install what is missing.
        print(f"Compiling is left to the first import: {error}", file=sys.stderr)
        return None


class BuildPackage(build_py):
    def run(self) -> None:
        package = Path(self.build_lib, "batchrules")
        shutil.rmtree(package, ignore_errors=True)
        super().run()
        if self.editable_mode:
            return
        for source in builder.sources(PROJECT):
            target = package / "_source" / source.relative_to(PROJECT)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
        if BINARIES:
            shutil.copytree(BINARIES, package / "_binary")
        elif configure := configure_command():
            torch = builder.Torch.installed()
            key = builder.binary_key(PROJECT, torch)
            tree = PROJECT / "build" / f"tree-{builder.digest(key, configure)}"
            binary = builder.compile_library(torch, configure, tree)
            builder.store_binary(binary, package / "_binary", key)


class Package(Distribution):
    def has_ext_modules(self) -> bool:
        return bool(BINARIES or configure_command())


class BuildWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        """The binary is loaded with ctypes, so it suits every Python release."""
        return "py3", "none", super().get_tag()[2]


setup(distclass=Package, cmdclass={"build_py": BuildPackage, "bdist_wheel": BuildWheel})
