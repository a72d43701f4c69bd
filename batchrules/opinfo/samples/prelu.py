"""PReLU."""

from . import S, T, Table

SAMPLES: Table = {
    "prelu": [
        S(T(2, 4, 5), T(4).param()).reaches("Prelu", "PreluBackward"),
        S(T(2, 3, 2, 2), T(1).param()),
        S(T(4, 19), T(19).param()),
        S(T(5), T().param()),
        S(T(), T(1).param()),
        S(T(0, 2), T(2).param()),
        S(T(2, 4, 5), T(5)).rejected(),
        S(T(4), T(4)).rejected(),
        S(T(2, 4), T(1, 4)).rejected(),
    ],
    "_prelu_kernel": [
        S(T(2, 4, 5), T(1, 4, 1).param()),
        S(T(2, 5), T().param()),
        S(T(2, 4), T(2, 1).param()),
        S(T(2, 4), T(5)).rejected(),
    ],
    "_prelu_kernel_backward": [
        S(T(2, 4, 5), T(2, 4, 5), T(1, 4, 1).param()),
        S(T(2, 5), T(2, 5), T(1).param()),
        S(T(), T(), T().param()),
        S(T(2, 4), T(2, 4), T(5)).rejected(),
    ],
}
