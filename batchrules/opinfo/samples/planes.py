"""The gradients of pooling and padding, whose arguments must have the same planes."""

from . import Distinct, S, Sample, T
from .resampling import _dense

SAMPLES: dict[str, list[Sample]] = {}

for d in (2, 3):
    small, large = [2] * d, [4] * d
    window = (small, small, [0] * d)
    for planes in ((2,), (2, 3)):
        grad, x = T(*planes, *small), T(*planes, *large)
        indices = Distinct(4**d, *planes, *small, spatial=d)
        options = (*window, [1] * d, False)
        for name, sample in {
            f"max_pool{d}d_with_indices_backward": S(grad, x, *options, indices).via(_dense),
            f"adaptive_max_pool{d}d_backward": S(grad, x, indices).via(_dense),
            f"avg_pool{d}d_backward": S(grad, x, *window, False, True, None),
            f"_adaptive_avg_pool{d}d_backward": S(T(*planes, *[3] * d), x),
        }.items():
            SAMPLES[name] = [*SAMPLES.get(name, []), sample]
        if d == 2:  # Without a derivative, this one takes indices of any strides.
            constant = S(grad.no_grad(), x.no_grad(), *options, indices)
            SAMPLES["max_pool2d_with_indices_backward"].append(constant)

# Forward mode calls the eager kernel, which refuses one volume with channels-last strides.
volume, volumes = SAMPLES["max_pool3d_with_indices_backward"]
SAMPLES["max_pool3d_with_indices_backward"] = [
    volume.unless(check="vmap(jvp)", layout="channels_last"),
    volumes,
]

for d in (1, 2, 3):
    for mode in ("reflection", "replication"):
        SAMPLES[f"{mode}_pad{d}d_backward"] = [
            S(T(2, *[4] * d), T(2, *[3] * d), [0, 1] * d),
            S(T(2, 1, *[5] * d), T(2, 1, *[3] * d), [2, 0] * d),
            S(T(2, *[5] * d), T(2, *[3] * d), [0, 1] * d).rejected(),
        ]
