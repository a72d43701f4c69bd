"""The list operators of optimisers. Most are checked less: they only call the plain operator."""

from . import Pos, S, Sample, T, Table

LIST = [Pos(2, 4), Pos(2)]
BINARY = "sub mul div pow maximum minimum clamp_min clamp_max"


def _forms(names: str, overload: str = "") -> str:
    return " ".join(
        f"_foreach_{name}{end}{overload}" for name in names.split() for end in ("", "_")
    )


def _light(*args: object) -> list[Sample]:
    return [S(*args).only(check=["vmap", "ran", "vmap(grad)", "nested"])]


SAMPLES: Table = {
    _forms("abs neg sign sqrt rsqrt reciprocal"): _light(LIST),
    _forms(BINARY, ".List"): _light(LIST, LIST),
    _forms(BINARY, ".Scalar"): _light(LIST, 1.25),
    _forms(BINARY + " add", ".ScalarList"): _light(LIST, [1.25, 0.75]),
    _forms("mul div", ".Tensor"): _light(LIST, Pos()),
    _forms("lerp", ".List"): _light(LIST, LIST, LIST),
    _forms("lerp", ".Scalar"): _light(LIST, LIST, 0.25),
    _forms("lerp", ".ScalarList"): _light(LIST, LIST, [0.25, 0.5]),
    _forms("addcmul addcdiv", ".Scalar"): _light(LIST, LIST, LIST, 0.25),
    _forms("addcmul addcdiv", ".ScalarList"): _light(LIST, LIST, LIST, [0.25, 0.5]),
    "_foreach_pow.ScalarAndTensor": _light(0.9, LIST),
    "_foreach_norm.Scalar _foreach_max": [
        S([T(2, 4), T(5)]).only(layout=["contiguous", "strided"])
    ],
    "_foreach_zero_": _light(LIST),
    "_foreach_copy_": _light(LIST, LIST),
}
