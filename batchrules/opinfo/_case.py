"""A case: one point in the product of the axes along which a sample is tried."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

POSITIONS = ("first", "middle", "last", "mixed")
LAYOUTS = ("contiguous", "strided", "expanded", "channels_last")
DTYPES = ("float64", "float32", "bfloat16", "float16", "mixed")
PATHS = ("fused", "portable")

Selection = dict[str, tuple[object, ...]]  # name of an axis -> some of its values


@dataclass(frozen=True, repr=False)
class Case:
    """Tensor arguments are numbered from 0 in the order in which the sample lists them."""

    check: str
    batched: tuple[tuple[int, ...], ...]  # for each vmap, outermost first, the tensors it maps
    sizes: tuple[int, ...] = (3,)  # for each vmap, its batch size
    position: str = "first"
    layout: str = "contiguous"
    dtype: str = "float64"
    path: str = "fused"
    grad_mode: bool = True
    wrt: tuple[int, ...] = ()  # the tensors that are differentiated
    vectors_batched: bool = True  # tangents, cotangents and targets of the loss
    randomness: str = "error"
    device: str = "cpu"

    def __repr__(self) -> str:
        return f"Case({self.axes()})"

    def axes(self) -> str:
        """Those that are not at their defaults, as keyword arguments."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return ", ".join(f"{f.name}={v!r}" for f, v in values if v != f.default)

    def within(self, selection: Selection) -> bool:
        return all(getattr(self, axis) in values for axis, values in selection.items())


def select(axes: Mapping[str, object]) -> Selection:
    """Reads keyword arguments such as `dtype="float32"` or `layout=["strided", "expanded"]`."""
    if unknown := set(axes) - {field.name for field in fields(Case)}:
        raise TypeError(f"not an axis of a case: {', '.join(sorted(unknown))}")
    return {axis: tuple(v) if isinstance(v, list) else (v,) for axis, v in axes.items()}
