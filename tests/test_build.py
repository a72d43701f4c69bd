"""The builder and the cache, on a stand-in project that compiles in a moment."""

import ctypes
import os
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from batchrules._loader import build, cache
from batchrules._loader.build import BuildError

CMAKE = """
cmake_minimum_required(VERSION 3.18)
project(stand_in LANGUAGES CXX)
add_library(batchrules MODULE batchrules/answer.cpp batchrules/other.cpp)
"""

# The same call in a new process, without the seconds that importing torch takes.
CHILD = """
import pathlib, sys, types
package = sys.modules["batchrules"] = types.ModuleType("batchrules")
package.__path__ = [sys.argv[1]]
from batchrules._loader import build, cache
build.Torch.installed = lambda: build.Torch("2.14.0", "abc", True, pathlib.Path("/"))
print(cache.binary(pathlib.Path(sys.argv[2])))
"""


def write_answer(project, value):
    (project / "batchrules/answer.cpp").write_text(f'extern "C" int answer() {{ return {value}; }}')


def answer(binary):
    return ctypes.CDLL(str(binary)).answer()


def child(project):
    command = [sys.executable, "-c", CHILD, str(Path(cache.__file__).parent.parent), str(project)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, start_new_session=True, **pipes)


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHRULES_CACHE_DIR", str(tmp_path / "the cache"))
    monkeypatch.setattr(cache, "SHIPPED", tmp_path / "shipped")
    project = tmp_path / "the project"
    (project / "batchrules").mkdir(parents=True)
    (project / "CMakeLists.txt").write_text(CMAKE)
    (project / "batchrules/other.cpp").write_text("int other;")
    write_answer(project, 42)
    return project


def test_builds_once_says_so_and_keeps_the_cache_private(project, capsys):
    binary = cache.binary(project)
    assert answer(binary) == 42 and binary.is_relative_to(cache.location())
    assert stat.S_IMODE(binary.parent.stat().st_mode) == 0o700
    said = capsys.readouterr()
    assert "compiling the rules" in said.err and "compiled 3 of 3" in said.err and not said.out
    assert cache.binary(project) == binary and capsys.readouterr() == ("", "")


def test_an_edit_recompiles_one_file(project, capsys):
    cache.binary(project)
    write_answer(project, 43)
    assert answer(cache.binary(project)) == 43
    assert "compiled 2 of 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch, "__version__", "2.13.9"),
        (torch.version, "git_version", "another commit"),
        (torch, "compiled_with_cxx11_abi", lambda: False),
    ],
)
def test_a_binary_for_another_torch_is_not_used(project, monkeypatch, owner, name, value):
    cached, shipped = cache.binary(project), cache.ship(project)
    assert cache.binary(project) == shipped
    monkeypatch.setattr(owner, name, value)
    assert cache.binary(project) not in (cached, shipped)


def test_a_damaged_cache_is_rebuilt(project):
    folder = cache.binary(project).parent
    for file in filter(Path.is_file, list(folder.rglob("*"))):
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    assert answer(cache.binary(project)) == 42


def test_a_killed_build_is_taken_up_again(project):
    with child(project) as first:
        while "compiled" not in (line := first.stderr.readline()):
            assert line
        os.killpg(first.pid, signal.SIGKILL)
    assert answer(child(project).communicate()[0].strip()) == 42


def test_four_processes_share_one_build(project):
    outputs = [process.communicate() for process in [child(project) for _ in range(4)]]
    (binary,) = {out.strip() for out, _ in outputs}
    assert answer(binary) == 42
    assert sum("compiling the rules for" in err for _, err in outputs) == 1


def test_a_read_only_cache_serves_what_it_has(project, monkeypatch):
    binary = cache.binary(project)

    def read_only(_):  # Permissions would not stop root.
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(cache, "_locked", read_only)
    assert cache.binary(project) == binary
    write_answer(project, 43)
    with pytest.raises(BuildError, match=r"Read-only.*Set BATCHRULES_CACHE_DIR"):
        cache.binary(project)


def test_a_cache_that_is_a_file(project):
    cache.location().write_text("")
    with pytest.raises(BuildError, match="Set BATCHRULES_CACHE_DIR"):
        cache.binary(project)


def test_a_cache_that_others_can_write_to_is_refused(project):
    folder = cache.location() / build.Torch.installed().name
    folder.mkdir(parents=True)
    folder.chmod(0o777)
    with pytest.raises(BuildError, match="another user can write"):
        cache.binary(project)


def test_the_default_place_of_the_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("BATCHRULES_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.location() == tmp_path / "batchrules"


def test_a_wheel_built_beside_torch_carries_its_binary_and_its_sources(project, tmp_path):
    checkout = Path(__file__).parent.parent
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(checkout / name, project)
    (project / "batchrules/_loader").mkdir()
    for name in ("__init__.py", "_loader/__init__.py", "_loader/build.py", "py.typed"):
        shutil.copy(checkout / "batchrules" / name, project / "batchrules" / name)
    program = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", program], cwd=project, check=True)

    (wheel,) = project.glob("dist/*-py3-none-linux_*.whl")
    shutil.unpack_archive(wheel, tmp_path / "installed", "zip")
    package = tmp_path / "installed/batchrules"
    key = build.binary_key(package / "_source", build.Torch.installed())
    assert answer(build.find_binary(package / "_binary", key)) == 42
    assert (package / "py.typed").exists()
    assert answer(cache.binary(package / "_source")) == 42  # As after a change of torch.
    assert not list(cache.location().glob("*/tree-*"))


def test_a_compiler_error_is_shown(project):
    write_answer(project, "undeclared_name")
    with pytest.raises(BuildError, match=r"answer\.cpp.*undeclared_name"):
        cache.binary(project)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_a_missing_compiler(project, monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(BuildError, match=rf"needs a C\+\+20 compiler.*{compiler}.*Install one"):
        cache.binary(project)


@pytest.mark.parametrize("version", ["1.13.1", "2.1.3", "2.10.0+cpu"])
def test_a_torch_that_is_too_old(project, monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(BuildError, match=r"needs torch 2.11 or later.*pip install") as raised:
        cache.binary(project)
    assert version in str(raised.value)


@pytest.mark.parametrize("version", ["2.17.0a0+git1234", "2.100.0", "3.0.0"])
def test_a_failed_build_on_an_untested_torch_says_what_to_do(project, monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    write_answer(project, "undeclared_name")
    with pytest.raises(BuildError, match=r"did not compile.*Update batchrules, or run") as raised:
        cache.binary(project)
    (log,) = cache.location().glob("*/tree-*/errors.txt")
    assert "undeclared_name" in log.read_text()
    assert str(log) in str(raised.value) and "\n" not in str(raised.value)
