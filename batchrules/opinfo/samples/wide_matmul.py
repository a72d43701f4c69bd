"""Matrix products with `out_dtype`. The CPU has no kernel for them, so these stand in."""

from typing import Any

import torch
from torch import Tensor

from . import S, T, Table

WIDE = torch.float32


def _stand_in(plain: Any) -> Any:
    def kernel(*args: Any, **scales: float) -> Tensor:
        *tensors, dtype = args
        return plain(*(tensor.to(dtype) for tensor in tensors), **scales)

    return kernel


CPU_KERNELS = {
    f"{name}.dtype": _stand_in(getattr(torch, name)) for name in ("mm", "bmm", "addmm", "baddbmm")
}

_SAMPLES = {
    "mm.dtype": [
        S(T(2, 4), T(4, 5), WIDE),
        S(T(1, 4), T(4, 1), WIDE),
        S(T(2, 0), T(0, 5), WIDE),
        S(T(2, 4), T(2, 4), WIDE).rejected(),
        S(T(4), T(4, 5), WIDE).rejected(),
    ],
    "bmm.dtype": [
        S(T(2, 4, 5), T(2, 5, 3), WIDE),
        S(T(1, 1, 4), T(1, 4, 2), WIDE),
        S(T(1, 4, 5), T(2, 5, 3), WIDE).rejected(),
        S(T(4, 5), T(3, 5, 2), WIDE).rejected(),
    ],
    "addmm.dtype": [
        S(T(2, 5).to(WIDE), T(2, 4), T(4, 5), WIDE, beta=0.5, alpha=-2),
        S(T(5), T(2, 4), T(4, 5), WIDE),
        S(T(2, 1), T(2, 4), T(4, 5), WIDE),
        S(T(2, 2, 5), T(2, 4), T(4, 5), WIDE).rejected(),
    ],
    "baddbmm.dtype": [
        S(T(2, 4, 3).to(WIDE), T(2, 4, 5), T(2, 5, 3), WIDE, beta=0.5, alpha=-2),
        S(T(3), T(2, 4, 1), T(2, 1, 3), WIDE),
        S(T(2, 4, 3), T(1, 4, 5), T(1, 5, 3), WIDE).rejected(),
    ],
}

SAMPLES: Table = {
    name: [sample.only(dtype=["bfloat16", "float16", "float32"]) for sample in samples]
    for name, samples in _SAMPLES.items()
}
