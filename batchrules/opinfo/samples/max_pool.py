"""Max pooling in two and three dimensions."""

from . import S, T, Table

SAMPLES: Table = {
    "max_pool2d_with_indices": [
        S(T(2, 3, 4, 6), [2]).reaches("MaxPool"),
        S(T(19, 7, 5), [3, 2], [2, 1], [1], [1], True),
        S(T(1, 2, 7, 8), [2, 3], [1, 2], [1, 0], [3, 2]),
        S(T(0, 2, 4, 4), [2]),
        S(T(4, 4), [2]).rejected(),
        S(T(2, 4, 4), [2], [2], [2]).rejected(),
        S(T(2, 2, 2), [3]).rejected(),
    ],
    "max_pool3d_with_indices": [
        S(T(2, 3, 2, 4, 4), [2]),
        S(T(1, 5, 5, 4, 3), [3, 2, 2], [2, 1, 2], [1], [1, 2, 1], True),
        # The eager kernel refuses one volume with channels-last strides.
        S(T(3, 2, 4, 4), [2]).only(layout=["contiguous", "strided", "expanded"]),
        S(T(4, 4, 4), [2]).rejected(),
    ],
}
