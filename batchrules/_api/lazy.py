"""The result of `lazy_grad` and `lazy_jacobian`: reductions over gradients that are not stored.

Users save these results. The paths and fields of the classes in `_SAVED` are that file format.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal, overload

import torch
from torch import Tensor

from batchrules._api import indexing
from batchrules._api.outline import Outline
from batchrules._compat import _torch
from batchrules._reductions import (
    arithmetic,
    assembly,
    curvature,
    linear,
    norms,
    positions,
    quadratic,
    repeats,
    sketch,
)
from batchrules._reductions.experts import Experts
from batchrules._reductions.gradient import Gradient, Layout, widest
from batchrules._reductions.head import Head
from batchrules._reductions.moving import Mover
from batchrules._reductions.terms import Lookup, Outer, Patches

Maps = Mapping[str, tuple[Tensor | None, Tensor | None]]

_LONGEST_SIDE = 2**14  # Its covariance takes a gigabyte.
_STATE = "_gradients", "_order", "losses", "aux", "_outline"


@_torch.graph_breaks
class LazyGradients:
    """The gradients of one batch. Any number of methods may be called, in any order."""

    losses: Tensor  # [B]. For a Jacobian, B counts the rows, and these are the function's outputs.
    aux: Any  # With `has_aux`, the samples' tensors, stacked. Otherwise None.

    def __init__(
        self,
        gradients: dict[str, Gradient],
        rows: list[int],
        losses: Tensor,
        aux: Any,
        outline: Outline,
    ) -> None:
        """The gradients are those of the samples `rows`, in that order."""
        self._gradients, self._size = gradients, len(rows)
        self._order, self._outline = rows, outline
        layouts = [each.layout for each in gradients.values()]
        self._devices = {layout.device.type for layout in layouts}
        self._dtype = widest(layouts)
        self._like = layouts[0].zeros().to(self._dtype)
        self._rows = None if rows == sorted(rows) else arithmetic.upload(rows, self._like.device)
        self._versions = self._current_versions()
        self.losses, self.aux = losses, aux

    def __getstate__(self) -> dict[str, Any]:
        """A slice is saved without the other rows, whose memory it shares."""
        with self._computing("pickle"):
            trimmed = dict(zip(self._gradients, map(Mover().gradient, self._gradients.values())))
            return {key: vars(self)[key] for key in _STATE} | {"_gradients": trimmed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The tensors tell the devices, since `map_location` may have moved them."""
        gradients, rows, losses, aux, outline = (state[key] for key in _STATE)

        def placed(gradient: Gradient) -> Gradient:
            device = next(iter(gradient.tensors()), losses).device
            return replace(gradient, layout=replace(gradient.layout, device=device))

        gradients = {name: placed(each) for name, each in gradients.items()}
        LazyGradients.__init__(self, gradients, rows, losses, aux, outline)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, rows: int | slice | Sequence[int] | Tensor) -> "LazyGradients":
        """A result of some rows: by a slice, integers or a mask. An integer gives one row.

        A slice shares this result's memory, unless the batch ran in several parts.
        """
        chosen = indexing.chosen(rows, self._size)
        places = chosen
        if self._rows is not None:
            places = torch.tensor(self._order, device="cpu").argsort()[indexing.as_tensor(chosen)]
        samples = indexing.as_tensor(chosen) // self._outline.outputs
        take = lambda index, tensor: tensor[index.to(tensor.device, non_blocking=True)]
        with self._computing("indexing"):
            return LazyGradients(
                {name: repeats.some(each, places) for name, each in self._gradients.items()},
                list(range(len(chosen))),
                take(indexing.as_tensor(chosen), self.losses),
                _torch.pytree.tree_map_only(Tensor, functools.partial(take, samples), self.aux),
                self._outline._replace(outputs=1),
            )

    @property
    def names(self) -> list[str]:
        """Those of its parameters."""
        return list(self._gradients)

    def _current_versions(self) -> list[int]:
        held = (tensor for each in self._gradients.values() for tensor in each.tensors())
        return [0 if tensor.is_inference() else _torch.version_of(tensor) for tensor in held]

    @overload
    def norms(self, per_parameter: Literal[False] = False) -> Tensor: ...
    @overload
    def norms(self, per_parameter: Literal[True]) -> dict[str, Tensor]: ...
    def norms(self, per_parameter: bool = False) -> Tensor | dict[str, Tensor]:
        """`[B]`, or `{name: [B]}`."""
        with self._computing("norms"):
            found = self._like.new_zeros(len(self._gradients) if per_parameter else 1, 0)
            if self._size:
                opened = map(assembly.opened, self._gradients.values())
                numbered = dict(enumerate(map(assembly.smallest, opened)))
                found = norms.norms(
                    [{i: g} for i, g in numbered.items()] if per_parameter else [numbered]
                )
            rows = self._by_sample(found.T).T.to(self._dtype).contiguous()
            return dict(zip(self._gradients, rows)) if per_parameter else rows[0]

    def sum(self, weights: Tensor | Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """`{name: shape}`: the sum of the gradients, times `weights`: `[B]` or `{name: [B]}`.

        Weights of `[B, Q]` give Q sums, `{name: [Q, *shape]}`. They are at least float32, as all
        results but those of `dense` are.
        """
        if weights is not None:
            if not isinstance(weights, Mapping):
                weights = dict.fromkeys(self._gradients, weights)
            self._check_names("sum", "weights", weights)
            for values in weights.values():
                self._check_tensor("sum", "weights", values, None, real=True)
                if values.dim() > 2 or values.shape[:1] != (self._size,):
                    raise ValueError(
                        f"sum: weights must have the shape [{self._size}], or [{self._size}, Q] "
                        f"for Q sums, not {list(values.shape)}"
                    )

        @functools.cache
        def in_order(values: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
            values = values.to(device, dtype)
            return values if self._rows is None else values[self._rows.to(device)]

        def total(name: str, gradient: Gradient) -> Tensor:
            layout = gradient.layout
            own = None if weights is None else in_order(weights[name], layout.device, layout.wide)
            if own is not None and own.dim() == 2:
                return layout.as_sum(linear.weighted_sums(gradient, own))
            if repeats.count(gradient) == 1:
                return layout.as_sum(linear.weighted_sum(gradient, own))
            own = layout.zeros(self._size).add_(1) if own is None else own
            return layout.as_sum(linear.weighted_sums(gradient, own[:, None])[0])

        with self._computing("sum"):
            return {name: total(name, gradient) for name, gradient in self._gradients.items()}

    def sum_of_squares(self) -> dict[str, Tensor]:
        """`{name: shape}`: each element's square, summed over the samples."""

        def total(gradient: Gradient) -> Tensor:
            squares = gradient.layout.as_sum(quadratic.sum_of_squares(gradient))
            return squares.real + squares.imag if squares.is_complex() else squares

        with self._computing("sum_of_squares"):
            return {name: total(gradient) for name, gradient in self._gradients.items()}

    def dot(self, queries: Mapping[str, Tensor], *, by_token: bool = False) -> Tensor:
        """`{name: [Q, *shape]}` -> `[B, Q]`: each gradient's inner product with each query.

        With `by_token` it is `[B, T, Q]`: the share that comes from each position's factors. That
        needs `keep_factors`, and T positions in every parameter, which a bias does not have.
        """
        self._check_names("dot", "queries", queries)
        for name, gradient in self._gradients.items():
            if isinstance(query := queries[name], Tensor) and query.shape == gradient.layout.shape:
                raise ValueError(
                    f"dot: queries[{name!r}] has the shape of its parameter, {list(query.shape)}, "
                    "and lacks the first dimension, which counts the queries. Pass query[None]."
                )
        count = getattr(next(iter(queries.values())), "shape", ())[:1] or (1,)
        for name, gradient in self._gradients.items():
            shape = (*count, *gradient.layout.shape)
            real = not gradient.layout.dtype.is_complex
            self._check_tensor("dot", f"queries[{name!r}]", queries[name], shape, real)
        length = (self._positions(),) if by_token else ()
        with self._computing("dot"):
            total = self._like.new_zeros(self._size, *length, *count)
            for name, gradient in self._gradients.items() if total.numel() else ():
                layout = gradient.layout
                own = queries[name].to(
                    layout.device, torch.promote_types(layout.dtype, layout.wide)
                )
                if by_token:
                    positions.add_dot(total.movedim(2, 0), gradient, layout.as_matrices(own))
                else:
                    total += linear.dot(gradient, layout.as_matrices(own)).to(total.device)
            return self._by_sample(total)

    def _positions(self) -> int:
        """The number of positions, which all parameters that the loss has used must have."""
        self._expect_factors("dot", "by_token")
        counts = {name: positions.of(each) for name, each in self._gradients.items()}
        usual = positions.usual(counts)
        if odd := [
            name for name, count in counts.items() if count == 0 or count not in (None, usual)
        ]:
            has = "has no factors for each position"
            if count := counts[odd[0]]:
                has = f"has {count} position{'s' * (count > 1)}, where others have {usual}"
            others = f" The same goes for {_some(odd[1:])}." * (len(odd) > 1)
            raise ValueError(
                f"dot: by_token cannot split the score of {odd[0]}, which {has}. Use select to "
                f"leave it out.{others}"
            )
        return usual

    def _expect_factors(self, method: str, what: str) -> None:
        if not self._outline.keeps_factors:
            raise ValueError(
                f"{method}: {what} needs every weight's factors. "
                "Pass keep_factors=True to lazy_grad or lazy_jacobian."
            )
        if self._outline.looped:
            raise RuntimeError(
                f"{method}: some samples ran as a loop, which gives no factors. "
                "batchrules.diagnose tells why."
            )

    def gram(self, other: "LazyGradients | None" = None) -> Tensor:
        """`[B, B']`: inner products with the gradients of another batch, or else of this one."""
        other = self if other is None else other
        if not isinstance(other, LazyGradients):
            raise TypeError(
                f"gram: other must be a result of lazy_grad, not {type(other).__name__}"
            )
        layouts = [{k: g.layout for k, g in each._gradients.items()} for each in (self, other)]
        if layouts[0] != layouts[1]:
            raise ValueError(
                "gram: the two results differ in their parameters' names, shapes, dtypes or devices"
            )
        with self._computing("gram"), other._computing("gram"):
            ours = list(self._gradients.values())
            theirs = ours if other is self else [other._gradients[k] for k in self._gradients]
            return other._by_sample(
                self._by_sample(quadratic.gram(ours, theirs, self._dtype)).T
            ).T.contiguous()

    def project(self, dim: int, seed: int = 0) -> Tensor:
        """`[B, dim]`: a random projection that keeps inner products, alike in all releases."""
        if not isinstance(dim, Integral) or dim < 1:
            raise ValueError(f"project: dim must be a positive integer, not {dim!r}")
        if not isinstance(seed, Integral):
            raise TypeError(f"project: seed must be an integer, not {seed!r}")
        with self._computing("project"):
            return self._by_sample(
                sketch.project(self._gradients, int(dim), int(seed), self._dtype)
            )

    def dense(self) -> dict[str, Tensor]:
        """`{name: [B, *shape]}`, as `per_sample_grad` gives."""

        def stored(gradient: Gradient) -> Tensor:
            formed = repeats.spread(gradient).formed()
            if formed is gradient.dense:  # The caller may write to it.
                formed = formed.clone(memory_format=torch.contiguous_format)
            return self._by_sample(gradient.layout.as_parameter(formed))

        with self._computing("dense"):
            return {name: stored(gradient) for name, gradient in self._gradients.items()}

    def select(self, names: str | Iterable[str]) -> "LazyGradients":
        """A result of some parameters alone, given by their names or by their modules' paths.

        It shares this one's memory. A tied weight has the gradient of all its uses.
        """
        chosen = self._outline.chosen(names, self._gradients)
        with self._computing("select"):
            return self._with({name: self._gradients[name] for name in chosen})

    def covariances(self, max_side: int | None = None) -> dict[str, tuple[Tensor, Tensor]]:
        """`{name: (left [R, R], right [C, C])}`, for each weight that has factors.

        They are the sums of g g^T and of a a^T over all samples and tokens, where g is the gradient
        of the layer's output and a is its input. They change places for a weight that is stored
        transposed. A token whose g is zero, as padding's is, adds to neither.

        Biases, embeddings and stacked experts are left out. So are a head over the vocabulary and
        any weight with a side above 16384, unless `max_side` is given: then that is the limit.
        It raises ValueError if that leaves nothing of the parameters that the loss has used.
        """
        self._expect_factors("covariances", "it")
        if max_side is not None and (not isinstance(max_side, Integral) or max_side < 1):
            raise ValueError(f"covariances: max_side must be a positive integer, not {max_side!r}")

        def fits(gradient: Gradient) -> bool:
            sides = gradient.layout.rows, gradient.layout.columns
            if max_side is not None:
                return max(sides) <= max_side
            is_head = gradient.lookup or self._outline.vocabulary in sides
            return not is_head and max(sides) <= _LONGEST_SIDE

        used = {k: g for k, g in self._gradients.items() if g.is_factored or g.dense is not None}
        layers = [name for name, gradient in used.items() if gradient.blocks]
        names = [name for name in layers if fits(used[name])]
        if layers and not names:
            raise ValueError(
                f"covariances: it would leave out every weight ({_some(layers)}), for a side that "
                "is too long or as a head over the vocabulary. Pass a max_side that admits them."
            )
        if used and not names:
            raise ValueError(
                f"covariances: no parameter that the loss has used ({_some(list(used))}) has the "
                "factors of a linear layer, a convolution or a recurrent layer. Biases, norms, "
                "embeddings, stacked experts and a chunked loss's weight have none. "
                "batchrules.diagnose lists the weights that are held densely."
            )
        with self._computing("covariances"):
            return {name: curvature.covariances(repeats.spread(used[name])) for name in names}

    def transformed(self, maps: Maps) -> "LazyGradients":
        """For `{name: (L [R', R], M [C', C])}`, a result whose gradients are L G M^T.

        It multiplies the factors. None leaves a side as it is, and so are parameters not named.
        """
        self._check_maps(maps)
        with self._computing("transformed"):
            gradients = dict(self._gradients)
            for name, pair in maps.items():
                device = gradients[name].layout.device
                left, right = (None if each is None else each.to(device) for each in pair)
                if left is not None or right is not None:
                    old, keep = gradients[name], self._outline.keeps_factors
                    new = curvature.transformed(repeats.spread(old), left, right, keep)
                    gradients[name] = repeats.compact(new, repeats.count(old))
            return self._with(gradients)

    def to(self, device: torch.device | str | int) -> "LazyGradients":
        """The same result on that device, with its losses and its aux."""
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"to: expected a device, not {device!r}")
        mover = Mover(torch.empty(0, device=device).device)  # With its index.
        with self._computing("to"):
            moved = self._with({k: mover.gradient(g) for k, g in self._gradients.items()})
            moved.losses, moved.aux = _torch.pytree.tree_map_only(
                Tensor, mover.tensor, (self.losses, self.aux)
            )
            return moved

    def _with(self, gradients: dict[str, Gradient]) -> "LazyGradients":
        return LazyGradients(gradients, self._order, self.losses, self.aux, self._outline)

    def _by_sample(self, values: Tensor) -> Tensor:
        if self._rows is None:
            return values
        return torch.empty_like(values).index_copy_(0, self._rows.to(values.device), values)

    @contextmanager
    def _computing(self, method: str) -> Iterator[None]:
        if self._current_versions() != self._versions:
            raise RuntimeError(
                f"{method}: a tensor that the loss has used was changed in place since lazy_grad "
                "ran, and the gradients depend on it. Call lazy_grad's function again."
            )
        with arithmetic.plain(*self._devices):
            yield

    def _check_names(self, method: str, what: str, given: object) -> None:
        if not isinstance(given, Mapping):
            raise TypeError(
                f"{method}: {what} must map names to tensors, not be a {type(given).__name__}"
            )
        if odd := sorted(given.keys() ^ self._gradients.keys(), key=str):
            fault = "lacks" if odd[0] in self._gradients else "has the unknown name"
            raise ValueError(
                f"{method}: {what} needs an entry for each trainable parameter, "
                f"but {fault} {odd[0]!r}"
            )

    def _check_maps(self, maps: object) -> None:
        if not isinstance(maps, Mapping):
            raise TypeError(
                f"transformed: maps must map names to pairs, not be a {type(maps).__name__}"
            )
        for name, pair in maps.items():
            if name not in self._gradients:
                raise ValueError(f"transformed: this result has no parameter {name!r}")
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(f"transformed: maps[{name!r}] must be a pair of matrices or None")
            layout = self._gradients[name].layout
            for i, (matrix, side) in enumerate(zip(pair, (layout.rows, layout.columns))):
                if matrix is not None:
                    shape: tuple[int, ...] = getattr(matrix, "shape", ())
                    count = max(shape[0], 1) if len(shape) == 2 else side
                    what = f"maps[{name!r}][{i}]"
                    self._check_tensor("transformed", what, matrix, (count, side), real=True)

    @staticmethod
    def _check_tensor(
        method: str, what: str, given: object, shape: tuple[int, ...] | None, real: bool
    ) -> None:
        if not isinstance(given, Tensor) or (real and given.is_complex()):
            found = given.dtype if isinstance(given, Tensor) else type(given).__name__
            raise TypeError(f"{method}: {what} must be a real tensor, not {found}")
        if shape is not None and given.shape != shape:
            raise ValueError(
                f"{method}: {what} must have the shape {list(shape)}, not {list(given.shape)}"
            )


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


_SAVED = LazyGradients, Outline, Gradient, Layout, Outer, Patches, Lookup, Experts, Head
torch.serialization.add_safe_globals(list(_SAVED))
