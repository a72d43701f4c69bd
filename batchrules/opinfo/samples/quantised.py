"""The 4-bit product of bitsandbytes. These run once that library has been imported."""

import torch

from . import Index, Pos, S, T, Table

# A weight [4, 64] of two codes a byte, and a scale for each 64 of them.
WEIGHT = Index(256, 128, 1).to(torch.uint8).shared(), [4, 64], Pos(4).to(torch.float32).shared(), 64

SAMPLES: Table = {
    "bitsandbytes::gemm_4bit": [
        # Its kernel misreads a strided weight.
        sample.no_grad().only(dtype=["float32", "bfloat16", "float16"]).unless(layout="strided")
        for sample in (
            S(T(2, 3, 64), *WEIGHT, "nf4"),
            S(T(64), *WEIGHT, "fp4", T(4).shared()),
            S(T(2, 32), *WEIGHT, "nf4").rejected(),
        )
    ],
}
