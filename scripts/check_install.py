"""Installs batchrules as a user would, into a new environment outside the checkout, and runs it.

`make check-install` runs it, after writing the wheel to dist/. That wheel gets no compiler.
It goes through the releases of torch in one environment, so each but the first also checks a
change of torch under an installed batchrules. The git case installs HEAD.
"""

import argparse
import os
import shutil
import subprocess
import tempfile
import venv
from functools import cached_property
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
SOURCES = ("wheel", "sdist", "git", "compiled")

PROGRAM = """
import sys, pathlib, torch, batchrules
from batchrules._loader import cache, library

package = pathlib.Path(batchrules.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists()
assert list(package.parent.glob("batchrules-*.dist-info/licenses/LICENSE"))
assert torch.__version__.startswith(sys.argv[1]), torch.__version__
binary = cache.binary()
assert binary.is_relative_to(package) == (sys.argv[2] == "shipped"), binary
assert sys.argv[2] == "shipped" or torch.__version__ in binary.parent.name, binary

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.LayerNorm(4), torch.nn.Softmax(-1))
x = torch.randn(5, 3)
loss = lambda model, x: model(x)[0, 0]
gradients = batchrules.per_sample_grad(model, loss, strict=True)(x)
for i in range(5):
    expected = torch.autograd.grad(loss(model, x[i : i + 1]), list(model.parameters()))
    torch.testing.assert_close([g[i] for g in gradients.values()], list(expected))

flat = torch.cat([g.flatten(1) for g in gradients.values()], 1)
clipped = batchrules.clipped_grad(model, loss, max_norm=1e-3, strict=True)(x).sum
expected = (1e-3 / flat.norm(dim=1)).clamp(max=1) @ flat
found = torch.cat([clipped[name].flatten() for name in gradients])
assert (found - expected).norm() < 1e-2 * expected.norm()
assert sum(map(library.calls, batchrules.rules())) > 0
"""


class Environment:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        venv.create(folder / "venv", with_pip=True)
        self._variables = {
            name: value for name, value in os.environ.items() if name != "PYTHONPATH"
        }
        self._variables["BATCHRULES_CACHE_DIR"] = str(folder / "cache")

    def python(self, *arguments: object, **variables: str) -> None:
        command = list(map(str, [self.folder / "venv/bin/python", *arguments]))
        subprocess.run(command, cwd=self.folder, env=self._variables | variables, check=True)

    def pip(self, *arguments: object) -> None:
        self.python("-m", "pip", "--quiet", *arguments)

    def check(self, label: str, torch: str, shipped: bool, compiler: bool = True) -> None:
        variables = {} if compiler else {"CXX": "/bin/false"}
        self.python("-c", PROGRAM, torch, "shipped" if shipped else "cached", **variables)
        print(f"ok: torch {torch}, {label}", flush=True)

    @cached_property
    def sdist(self) -> Path:
        self.pip("install", "build")
        self.python("-m", "build", "--quiet", "--sdist", "--outdir", self.folder, PROJECT)
        shutil.rmtree(PROJECT / "batchrules.egg-info", ignore_errors=True)
        return next(self.folder.glob("*.tar.gz"))

    def install(self, source: str) -> None:
        if source == "wheel":
            self.pip("install", *PROJECT.glob("dist/*.whl"))
        elif source == "compiled":
            self.pip("install", "cmake", "ninja", "setuptools>=77")
            self.pip("install", "--no-build-isolation", self.sdist)
        else:
            self.pip("install", self.sdist if source == "sdist" else f"git+{PROJECT.as_uri()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", nargs="+", required=True)
    parser.add_argument(
        "--from",
        dest="sources",
        nargs="+",
        choices=SOURCES,
        default=SOURCES,
        help="'compiled' is the sdist without build isolation, so that setup.py compiles",
    )
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        environment, installed = Environment(Path(scratch)), None
        for torch in arguments.torch:
            environment.pip("install", f"torch=={torch}")
            if installed:
                wheel = installed == "wheel"
                environment.check(f"changed under {installed}", torch, wheel, not wheel)
            for source in arguments.sources:
                if installed:
                    environment.pip("uninstall", "--yes", "batchrules")
                environment.install(source)
                environment.check(source, torch, source in ("wheel", "compiled"), source != "wheel")
                installed = source


if __name__ == "__main__":
    main()
