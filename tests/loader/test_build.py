"""The builder and the cache, on a stand-in project that compiles in a moment."""

import ctypes
import errno
import fcntl
import os
import platform
import re
import shutil
import signal
import stat
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from batchrules._loader import build, cache, locks, toolchain
from batchrules._loader.errors import BuildError
from scripts import build_wheel

ON_X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="not x86")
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

    monkeypatch.setattr(locks, "locked", read_only)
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


@pytest.fixture
def packaged(project):
    """With what setup.py needs."""
    checkout = Path(__file__).parents[2]
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(checkout / name, project)
    shutil.copytree(checkout / "batchrules/_loader", project / "batchrules/_loader")
    for name in ("__init__.py", "py.typed"):
        shutil.copy(checkout / "batchrules" / name, project / "batchrules" / name)


@pytest.mark.usefixtures("packaged")
def test_one_wheel_serves_several_releases_without_a_compiler(project, tmp_path, monkeypatch):
    torches = [build.Torch(f"2.{n}.0+cu130", f"commit {n}", True, Path("/")) for n in (11, 16)]
    with (project / "CMakeLists.txt").open("a") as file:
        file.write("set_target_properties(batchrules PROPERTIES BUILD_RPATH /of/the/builder)")
    (project / "batchrules/other.cpp").write_text(
        "#include <math.h>\nfloat other(float x) { return logf(x); }"  # Of glibc 2.27.
    )
    wheel = build_wheel.write_wheel(project, torches)
    assert list(project.glob("dist/*")) == [wheel]
    assert re.search(r"-py3-none-manylinux_2_27_\w+\.whl$", wheel.name)

    shutil.unpack_archive(wheel, tmp_path / "installed", "zip")
    package = tmp_path / "installed/batchrules"
    monkeypatch.setattr(cache, "SHIPPED", package / "_binary")
    monkeypatch.setenv("BATCHRULES_CACHE_DIR", str(tmp_path / "no cache"))
    monkeypatch.setenv("CXX", "/bin/false")

    def chosen(torch, **changes):
        monkeypatch.setattr(build.Torch, "installed", lambda: replace(torch, **changes))
        return cache.binary(package / "_source")

    old, new = map(chosen, torches)
    assert old != new and answer(old) == answer(new) == 42
    assert not subprocess.check_output([toolchain.tool("patchelf"), "--print-rpath", old]).strip()
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.99"))
    assert chosen(torches[0], version="2.11.0+cpu") == old == cache.ship(package / "_source")
    assert not cache.location().exists()
    for changes in ({"version": "2.11.1"}, {"version": "2.11.0+rocm7.2"}, {"commit": "another"}):
        with pytest.raises(BuildError, match="/bin/false does not work"):
            chosen(torches[0], **changes)


@pytest.mark.usefixtures("packaged")
def test_a_wheel_built_beside_torch_carries_its_binary_and_its_sources(project, tmp_path):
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


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("-U__clang_major__ -U__GNUC__ -D__GNUC__=10", r"is too old \(GCC 10\)"),
        ("-U__clang_major__ -D__clang_major__=14", r"is too old \(Clang 14\)"),
        ("-ffast-math", "has options that assume finite numbers"),
        pytest.param("-mavx2", "has options for instructions", marks=ON_X86),
    ],
)
def test_an_unfit_compiler_is_refused_at_once(project, monkeypatch, options, reason):
    monkeypatch.setenv("CXX", f"c++ {options}")
    with pytest.raises(BuildError, match=rf"GCC \d+, Clang \d+ or later.* {reason}"):
        cache.binary(project)
    assert not list(cache.location().glob("*/tree-*"))


@ON_X86
@pytest.mark.parametrize(("name", "value"), [("CXXFLAGS", "-mavx2"), ("CXX", "c++ -march=haswell")])
def test_the_binary_suits_older_nodes_than_the_one_that_builds(project, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    (project / "batchrules/other.cpp").write_text("#ifdef __AVX__\n#error\n#endif\n")
    assert answer(cache.binary(project)) == 42


@ON_X86
def test_an_old_assembler_costs_amx_and_says_so(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "g++")
    assert "-DBATCHRULES_NO_AMX" not in toolchain.compiler()
    monkeypatch.setenv("CXX", "g++ -Wa,-march=corei7")
    assert "-DBATCHRULES_NO_AMX" in toolchain.compiler()
    assert capsys.readouterr().err.count("will not use AMX") == 1


@pytest.mark.parametrize(
    ("own", "limit"),
    [
        ("0::/job/step", "job/memory.max"),
        ("0::/", "memory.max"),
        ("5:cpu:/\n4:memory:/job/step\n0::/", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_the_jobs_fit_the_memory_of_the_cgroup(tmp_path, monkeypatch, own, limit):
    files = {"own": own, "job/step/memory.max": "max", limit: str(3 * 2**30)}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(toolchain, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(toolchain, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.delenv("MAX_JOBS", raising=False)
    assert toolchain.jobs() == "2"


def test_nodes_whose_locks_are_local_build_apart(project, monkeypatch):
    """A second node does a whole build after the first has compiled, and before it has stored."""
    installed = project.rename(project.with_name("_source"))
    compile_library, trees = build.compile_library, []

    def interleaved(torch, configure, tree, held):
        trees.append(tree)
        built = compile_library(torch, configure, tree, held)
        if len(trees) == 1:
            monkeypatch.setattr(platform, "node", lambda: "second node")
            assert answer(cache.binary(installed)) == 42
        return built

    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(build, "compile_library", interleaved)
    assert answer(cache.binary(installed)) == 42
    assert len(set(trees)) == 2 and not list(cache.location().glob("*/*tree-*"))


def test_a_file_system_without_locks(tmp_path, monkeypatch):
    shared, flock = tmp_path / "shared.lock", fcntl.flock

    def refusing(descriptor, operation):
        if os.path.samestat(os.fstat(descriptor), shared.stat()):
            raise OSError(errno.ENOSYS, "Function not implemented")
        flock(descriptor, operation | fcntl.LOCK_NB)

    monkeypatch.setattr(fcntl, "flock", refusing)
    monkeypatch.setattr(locks.tempfile, "tempdir", str(tmp_path))
    with locks.locked(shared), pytest.raises(BlockingIOError), locks.locked(shared):
        pass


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
