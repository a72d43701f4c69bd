"""The containers of the tensordict library, which have a batch size of their own.

The library is never imported here. A program that holds one of its objects has done that.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any

Assemble = Callable[[dict[Any, Any], int], Any]  # It takes the entries and their number of rows.


def is_collection(value: Any) -> bool:
    """Whether it is a TensorDict of any kind, a tensorclass, or an entry that is not a tensor."""
    library = sys.modules.get("tensordict")
    return (
        library is not None and not isinstance(value, type) and library.is_tensor_collection(value)
    )


def is_unbatched(value: Any) -> bool:
    """As an entry, all samples share it. Arithmetic passes the class on to tensors with rows."""
    return isinstance(value, getattr(sys.modules.get("tensordict"), "UnbatchedTensor", ()))


def is_shared_value(collection: Any) -> bool:
    """Whether it is one Python object that stands for every row."""
    return isinstance(collection, sys.modules["tensordict"].NonTensorDataBase)


def resized(unbatched: Any, dim: int, rows: int) -> Any:
    """The same shared tensor, as an entry of a batch that has so many rows along `dim`."""
    result, size = unbatched.copy(), list(unbatched.batch_size)
    size[dim] = rows
    result.batch_size = size
    return result


def opened(value: Any) -> tuple[Mapping[Any, Any], Assemble]:
    """A collection's entries, and a function that makes a like collection of other entries.

    The new one is made from nothing, since a copy would refer to the whole batch.
    """
    library = sys.modules["tensordict"]
    size = lambda rows: (rows, *value.batch_size[1:]) if value.batch_size else ()
    if library.is_non_tensor(value):
        data = _common(value.tolist()) if isinstance(value, library.NonTensorStack) else value.data
        return {"data": data}, lambda new, rows: library.NonTensorData(**new, batch_size=size(rows))
    if library.is_tensorclass(value):
        parts = {"fields": value._tensordict, "others": value._non_tensordict}
        return parts, lambda new, _: type(value)._from_tensordict(new["fields"], new["others"])
    members = value.tensordicts if isinstance(value, library.LazyStackedTensorDict) else ()
    if len({_outline(member) for member in members}) > 1:
        raise ValueError("is a lazy stack whose members differ in their keys or shapes. Pad them.")
    kind = type(value) if isinstance(value, library.TensorDict) else library.TensorDict
    options = {"device": value.device, "names": value.names if any(value.names) else None}
    entries = dict(value.items())
    shared = {key: entry for key, entry in entries.items() if is_unbatched(entry)}
    own = {key: None if key in shared else entry for key, entry in entries.items()}
    return own, lambda new, rows: kind._new_unsafe(new | shared, size(rows), **options)


def _common(rows: list[Any]) -> Any:
    """A stack repeats an option for each of its members."""
    same = rows and all(isinstance(row, str | int | float) and row == rows[0] for row in rows)
    return rows[0] if same else rows


def _outline(member: Any) -> frozenset[tuple[Any, Any]]:
    return frozenset((key, entry.shape) for key, entry in member.items(True, True))
