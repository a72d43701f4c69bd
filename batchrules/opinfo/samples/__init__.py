"""Samples, one file a family. Each file defines `SAMPLES`, and is found by its presence.

A key names one or more operators, and `aten::` may be left out:

    SAMPLES: Table = {
        "relu relu_": [S(T(2, 3)), S(T())],
        "embedding": [S(T(5, 2), Index(5, 3)), S(T(5, 2), OneOf([5], [0])).rejected()],
        "max_pool2d_with_indices_backward": [OpDb("nn.functional.max_pool2d")],
    }

A file may also define `CPU_KERNELS`, from the names of operators that have no CPU kernel to
functions that stand in for one while the file's operators are tested.
"""

import itertools
from collections.abc import Mapping, Sequence

from .._op_db import OpDb
from .._sample import S, Sample
from .._tensors import Distinct, Index, Like, Mask, OneOf, Pos, Prob, Spec, T, Uniform

Table = Mapping[str, Sequence[Sample | OpDb]]
MASKS = [list(mask) for mask in itertools.product([True, False], repeat=3)]

__all__ = [
    "MASKS",
    "Distinct",
    "Index",
    "Like",
    "Mask",
    "OneOf",
    "OpDb",
    "Pos",
    "Prob",
    "S",
    "Sample",
    "Spec",
    "T",
    "Table",
    "Uniform",
]
