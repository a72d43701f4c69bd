"""The option `compile` of `clipped_grad`: which calls are compiled, and which run eagerly."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from batchrules._api.clippers import Clipper
from batchrules._api.runner import Call
from batchrules._compat import _torch, hugging_face
from batchrules._compile.refusal import Refusal, SwitchedOff
from batchrules._isolation.random_state import TorchRandomState
from batchrules._plan import causes
from batchrules._reductions import arithmetic
from batchrules._reductions.clipped_sum import Clipped, Totals
from batchrules._reductions.clipping import Bound
from batchrules._reductions.doubts import AtOnce
from batchrules._sharding import shards
from batchrules._step.batch import Rows

_TRIED_ROWS = 8
_GROUPS = "With group_by, the shapes of the step depend on each batch."
_SHARDED = "The model is sharded, and gathers its weights as the step goes."


class Compiling:
    def __init__(self, wanted: bool | None, strict: bool) -> None:
        """If `wanted` is None, a call is compiled if the model is."""
        self._wanted, self._raises = wanted, bool(wanted and strict)
        self._compiled: Any = None
        self._has_refused = False  # Since the last call that was compiled.

    def is_wanted(self, call: Call) -> bool:
        problem = call.problem
        wanted = problem.model.is_compiled if self._wanted is None else self._wanted
        return wanted and problem.batch.size > 0

    def run(
        self,
        call: Call,
        bound: Bound,
        owners: list[int],
        chunk_size: int | None,
        has_groups: bool,
        eagerly: Callable[[Rows], Clipper],
    ) -> Callable[[], Clipped]:
        """`eagerly` runs some rows. The result comes last, once all ranks have sent their sums."""
        size = call.problem.batch.size
        cause = _GROUPS if has_groups else _SHARDED if shards.current() else None
        if not cause and call.is_unchecked and not self._has_refused:
            # The checks and the warnings of a first call, and the errors of the loss itself.
            noise = TorchRandomState()
            eagerly(range(min(size, chunk_size or size, _TRIED_ROWS)))
            noise.rewind()
        cause = cause or call.lasting_obstacle
        found = None
        if not cause:
            if hugging_face.keep_output_hooks(call.problem.model.modules.values()):
                call.snapshot.take()
            found, cause = self._compiled_run(call, bound, owners, chunk_size)
        if found:
            (clipped, left_out), self._has_refused = found, False
            if left_out:
                clipped = _joined(clipped, eagerly(left_out).finish(), left_out)
            return lambda: clipped
        clipper = eagerly(range(size))  # An error of the loss comes first.
        if cause and self._raises:
            raise RuntimeError(f"clipped_grad cannot compile this loss, and is strict: {cause}")
        if cause and not self._has_refused:  # Each shape of a row may word it differently.
            self._has_refused = True
            call.notice(f"the step cannot be compiled, and runs eagerly: {cause}")
        return clipper.finish

    def _compiled_run(
        self, call: Call, bound: Bound, owners: list[int], chunk_size: int | None
    ) -> tuple[tuple[Clipped, list[int]] | None, str | None]:
        """Its result, or else the cause if there is one to tell."""
        if not self._compiled:
            from batchrules._compile import batches  # It imports the compiler, which takes seconds.

            self._compiled = batches.Compiled(_clipper)
        try:
            return self._compiled.run(call.problem, call.snapshot, bound, owners, chunk_size), None
        except SwitchedOff:
            return None, None
        except Refusal as error:
            return None, str(error)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError) as error:  # The data's fault, as an index out of range.
            return None, causes.first_line(error)


def _clipper(
    parameters: Sequence[Tensor], size: int, owners: list[int], bound: Bound, looks: AtOnce
) -> Clipper:
    return Clipper(parameters, size, size, owners, bound, Totals(), looks)


def _joined(clipped: Clipped, rest: Clipped, rows: list[int]) -> Clipped:
    """With the rows that the compiled step has left out, whose results are in `rest`."""

    def patched(whole: Tensor | None, other: Tensor) -> Tensor | None:
        if whole is None:
            return None
        places = arithmetic.upload(rows, whole.device)
        return whole.index_copy(0, places, other.index_select(0, places).to(whole.dtype))

    torch._foreach_add_(clipped.sums, rest.sums)
    return Clipped(clipped.sums, *_torch.pytree.tree_map(patched, clipped[1:], rest[1:]))
