"""Installs batchrules as a user would, into a new environment outside the checkout, and runs it.

It goes through the releases of torch in one environment, so each but the first also checks that
changing torch under an installed batchrules leads to a rebuild. The git case installs HEAD.
"""

import argparse
import os
import shutil
import subprocess
import tempfile
import venv
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
SOURCES = ("wheel", "sdist", "git", "compiled")
RELEASES = [
    (PROJECT / f"requirements-{which}.txt").read_text().strip().removeprefix("torch==")
    for which in ("oldest", "newest")
]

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
assert sum(map(library.calls, batchrules.rules())) > 0
"""


class Environment:
    def __init__(self, folder: Path, cache: Path) -> None:
        self.folder = folder
        venv.create(folder / "venv", with_pip=True)
        self._variables = {
            name: value for name, value in os.environ.items() if name != "PYTHONPATH"
        }
        self._variables["BATCHRULES_CACHE_DIR"] = str(cache)

    def python(self, *arguments: object) -> None:
        command = [self.folder / "venv/bin/python", *arguments]
        subprocess.run(list(map(str, command)), cwd=self.folder, env=self._variables, check=True)

    def pip(self, *arguments: object) -> None:
        self.python("-m", "pip", "--quiet", *arguments)

    def check(self, label: str, torch: str, binary: str) -> None:
        self.python("-c", PROGRAM, torch, binary)
        print(f"ok: torch {torch}, {label}", flush=True)


def build_archives(environment: Environment) -> dict[str, object]:
    """What to hand to pip for each source. The wheel is made from the sdist."""
    dist = environment.folder / "dist"
    environment.pip("install", "build")
    environment.python("-m", "build", "--quiet", "--outdir", dist, PROJECT)
    shutil.rmtree(PROJECT / "batchrules.egg-info", ignore_errors=True)
    (wheel,), (sdist,) = dist.glob("*.whl"), dist.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{PROJECT.as_uri()}", "compiled": sdist}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", nargs="+", default=RELEASES)
    parser.add_argument(
        "--from",
        dest="sources",
        nargs="+",
        choices=SOURCES,
        default=SOURCES,
        help="'compiled' is the sdist without build isolation, so that setup.py compiles",
    )
    parser.add_argument("--cache", type=Path, help="keep the binaries here")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        environment = Environment(
            Path(scratch), (arguments.cache or Path(scratch, "cache")).resolve()
        )
        archives = build_archives(environment)
        installed = False
        for torch in arguments.torch:
            environment.pip("install", f"torch=={torch}")
            if installed:
                environment.check("changed under an installed batchrules", torch, "cached")
            for source in arguments.sources:
                if installed:
                    environment.pip("uninstall", "--yes", "batchrules")
                if source == "compiled":
                    environment.pip("install", "cmake", "ninja", "setuptools>=77")
                    environment.pip("install", "--no-build-isolation", archives[source])
                else:
                    environment.pip("install", archives[source])
                environment.check(source, torch, "shipped" if source == "compiled" else "cached")
                installed = True


if __name__ == "__main__":
    main()
