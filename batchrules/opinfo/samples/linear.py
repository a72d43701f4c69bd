"""Linear layers and matrix products."""

import torch

from . import Index, S, T, Table

NAN = T(2, 5).map(lambda t: t * torch.nan).no_grad()

SAMPLES: Table = {
    "linear": [
        S(T(2, 4), T(5, 4).param(), T(5).param()),
        S(T(4), T(5, 4).param(), T(5).param()),
        S(T(1, 4), T(2, 4).param()),
        S(T(2, 3, 4), T(5, 4).param(), T(5).param()),
        # Smaller products are left to BLAS.
        S(T(5, 17), T(18, 17).param(), T(18).param()).reaches("Product"),
        S(T(2, 4), T(4).param()),
        S(T(2, 4), T(5, 4).param(), T(2, 1).param()),
        S(T(0, 4), T(5, 4).param(), T(5).param()),
        S(T(2, 0), T(5, 0).param(), T(5).param()),
        S(T(2, 4), T(5, 2)).rejected(),
        S(T(2, 4), T(5, 4), T(4)).rejected(),
        S(T(), T(5, 3)).rejected(),
        S(T(2, 4).to(torch.float32), T(5, 4).to(torch.float32), T(5).to(torch.float64)).rejected(),
    ],
    "mm": [
        S(T(2, 4), T(4, 5)),
        S(T(4, 1), T(1, 5)),
        S(T(1, 4), T(4, 1)),
        S(T(2, 0), T(0, 5)),
        S(Index(5, 2, 4), Index(5, 4, 2)),
        S(T(2, 4), T(2, 4)).rejected(),
        S(T(4), T(4, 5)).rejected(),
        S(T(2, 2, 4), T(4, 5)).rejected(),
        S(T(2, 1), T(4, 5)).rejected(),
    ],
    "bmm": [
        S(T(2, 4, 5), T(2, 5, 3)),
        S(T(2, 4, 1), T(2, 1, 5)),
        S(T(1, 1, 4), T(1, 4, 2)),
        S(T(0, 2, 4), T(0, 4, 2)),
        S(T(1, 4, 5), T(2, 5, 3)).rejected(),
        S(T(4, 5), T(3, 5, 2)).rejected(),
        S(T(2, 4, 1), T(2, 5, 3)).rejected(),
    ],
    "baddbmm": [
        S(T(2, 4, 3), T(2, 4, 5), T(2, 5, 3), beta=0.5, alpha=-2),
        S(T(3), T(2, 4, 1), T(2, 1, 3)),
        S(NAN, T(3, 2, 4), T(3, 4, 5), beta=0),
        S(T(2, 4, 3), T(1, 4, 5), T(1, 5, 3)).rejected(),
    ],
    "addbmm": [
        S(T(4, 3), T(2, 4, 5), T(2, 5, 3), beta=0.5, alpha=-2),
        S(T(), T(2, 4, 1), T(2, 1, 3)),
        S(NAN, T(3, 2, 4), T(3, 4, 5), beta=0),
        S(T(2, 4, 3), T(2, 4, 5), T(2, 5, 3)).rejected(),
    ],
    "addr": [
        S(T(2, 4), T(2), T(4), beta=0.5, alpha=-2),
        # PyTorch's meta kernel, unlike its real one, lets no scalar addend promote.
        S(T().param(), T(2), T(4)).unless(check=["meta", "meta(grad)", "fake cuda"], dtype="mixed"),
        S(NAN.map(lambda t: t[0]), T(2), T(5), beta=0),
        S(T(2, 4), T(2, 1), T(4)).rejected(),
        S(T(4, 2), T(2), T(4)).rejected(),
    ],
    "addmv": [
        S(T(2), T(2, 4), T(4), beta=0.5, alpha=-2),
        S(T(), T(2, 4), T(4)),
        S(Index(5, 2), Index(5, 2, 4), Index(5, 4), beta=1.5, alpha=2.5),
        S(NAN.map(lambda t: t[0]), T(5, 4), T(4), beta=0),
        S(T(2), T(2, 4), T(4, 1)).rejected(),
        S(T(4), T(2, 4), T(4)).rejected(),
    ],
    "addmm": [
        S(T(5), T(2, 4), T(4, 5)),
        S(T(2, 5), T(2, 4), T(4, 5), beta=0.5, alpha=-2),
        S(T(2, 1), T(2, 1), T(1, 5), alpha=3),
        S(T(), T(1, 4), T(4, 5)),
        S(NAN, T(2, 4), T(4, 5), beta=0),
        S(T(5), T(2, 0), T(0, 5), beta=2),
        S(T(4), T(2, 4), T(4, 5)).rejected(),
        S(T(2, 2, 5), T(2, 4), T(4, 5)).rejected(),
        S(T(2, 5), T(1, 4), T(4, 5)).rejected(),
        S(T(5), T(4), T(4, 5)).rejected(),
    ],
}
