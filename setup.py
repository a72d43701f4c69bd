"""Ships the C++ sources, and a binary too where torch can be seen.

Without a binary for the installed torch, the first import compiles one.
"""

import functools
import importlib.util
import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

PROJECT = Path(__file__).resolve().parent
builder = SimpleNamespace(**runpy.run_path(str(PROJECT / "batchrules" / "_loader" / "build.py")))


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
        if configure := configure_command():
            torch = builder.Torch.installed()
            key = builder.binary_key(PROJECT, torch)
            tree = PROJECT / "build" / f"tree-{builder.digest(key, configure)}"
            binary = builder.compile_library(torch, configure, tree)
            builder.store_binary(binary, package / "_binary", key)


class Package(Distribution):
    def has_ext_modules(self) -> bool:
        return configure_command() is not None


class BuildWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        """The binary is loaded with ctypes, so it suits every Python release."""
        return "py3", "none", super().get_tag()[2]


setup(distclass=Package, cmdclass={"build_py": BuildPackage, "bdist_wheel": BuildWheel})
