"""Sampling images and volumes at the points of a grid."""

from . import S, T, Table, Uniform

IMAGE, GRID = T(2, 2, 3, 2), Uniform(-1.1, 1.1, 2, 2, 1, 2)
VOLUME, SPACE = T(2, 2, 2, 2, 2), Uniform(-1.1, 1.1, 2, 2, 1, 1, 3)
FULL = ["float64", "float32"]  # the CPU's narrow kernels round their coordinates

SAMPLES: Table = {
    "grid_sampler_2d": [
        S(IMAGE, GRID, 0, 0, False).only(dtype=FULL),
        S(T(1, 2, 3, 2), GRID, 0, 0, False).rejected(),
        S(T(2, 3, 2), T(2, 2, 2), 0, 0, False).rejected(),
    ],
    "grid_sampler_3d": [S(VOLUME, SPACE, 0, 1, True).only(dtype=FULL)],
    "grid_sampler_2d_backward": [
        S(T(2, 2, 2, 1), IMAGE, GRID, 0, 0, False, [wanted, True]).only(dtype=FULL)
        for wanted in (True, False)
    ],
    "grid_sampler_3d_backward": [
        S(T(2, 2, 2, 1, 1), VOLUME, SPACE, 0, 1, True, [wanted, True]).only(dtype=FULL)
        for wanted in (True, False)
    ],
}
