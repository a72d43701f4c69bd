"""The device of device.cpp, and a way to run tests on it that were written for the CPU."""

import contextlib
import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import sys
import types
from pathlib import Path

import torch
from torch.utils._device import _device_constructors

from stand_in import kernels

NAME = "standin"
SOURCE = Path(__file__).with_name("device.cpp")
# Tensors that are made in these folders go to the device. The package has to ask for it.
MOVED = str(SOURCE.parent.parent), str(Path(torch.nn.modules.__file__).parent)

library = None


def waits():
    """How often the host has waited for the device."""
    return library.stand_in_waits()


def install(folder):
    """Before the process's first backward pass, which starts a thread for each device."""
    global library
    library = ctypes.CDLL(str(compiled(folder)))
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, device_module())
    kernels.register()
    # Forward mode scripts some functions at its first use, and cannot script our wrappers.
    torch.func.jvp(torch.sin, (torch.ones(1),), (torch.ones(1),))
    move_new_tensors()


def compiled(folder):
    key = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    binary, root = folder / f"{key}.so", Path(torch.__file__).parent
    if not binary.exists():
        command = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++20", "-shared", "-fPIC"]
        command += ["-O1", f"-isystem{root}/include", SOURCE, "-o", folder / "partial"]
        subprocess.run([*command, f"-L{root}/lib", "-ltorch_cpu", "-lc10"], check=True)
        (folder / "partial").rename(binary)
    return binary


def with_own_generator(function, *args):
    library.stand_in_swap_generators()
    try:
        return function(*args)
    finally:
        library.stand_in_swap_generators()


def device_module():
    module, generator = types.ModuleType(NAME), torch.default_generator
    module.is_available, module._is_in_bad_fork = lambda: True, lambda: False
    module.device_count, module.current_device = lambda: 1, lambda: 0
    module._initialized, module.device = True, contextlib.nullcontext
    module.initial_seed = lambda: with_own_generator(generator.initial_seed)
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    module.manual_seed_all = lambda seed: with_own_generator(generator.manual_seed, seed)
    module.get_rng_state = lambda device=0: with_own_generator(generator.get_state)
    module.set_rng_state = lambda state, device=0: with_own_generator(generator.set_state, state)
    return module


def move_new_tensors():
    """Unlike torch.set_default_device, this cannot hide a tensor that we make without a device."""
    is_moved = lambda: sys._getframe(2).f_code.co_filename.startswith(MOVED)

    def on_device(make):
        @functools.wraps(make)
        def made(*args, **kwargs):
            if kwargs.get("device") is None and is_moved():
                kwargs["device"] = NAME
            return make(*args, **kwargs)

        return made

    for make in _device_constructors():
        if getattr(torch, make.__name__, None) is make:
            setattr(torch, make.__name__, on_device(make))
    from_numpy, numpy = torch.from_numpy, torch.Tensor.numpy
    torch.from_numpy = lambda array: from_numpy(array).to(NAME if is_moved() else "cpu")
    torch.Tensor.numpy = lambda self, **options: numpy(
        self.cpu() if is_moved() else self, **options
    )
