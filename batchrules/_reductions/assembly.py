"""Makes gradients of terms and of other gradients, and decides which stay factored."""

import bisect
import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from batchrules._reductions import arithmetic, precision, repeats
from batchrules._reductions.deferred import Deferred, concatenated
from batchrules._reductions.gradient import Gradient, Layout, as_shared, is_shared
from batchrules._reductions.terms import Convolution, Formed, Lookup, Outer, Term, table_sums


def _stay_factored(layout: Layout, terms: Sequence[Term]) -> bool:
    """Whether they are smaller than the gradient. Then the norm is cheaper from them too."""
    return _held(layout, terms) < layout.rows * layout.columns


def _held(layout: Layout, terms: Sequence[Term]) -> float:
    held = 0.0
    for term in terms:
        # Where factors are rounded, patches are cut, held and read several times over.
        dear = isinstance(term, Convolution) and precision.rounds(
            layout.device, term.grad.itemsize == 2
        )
        held += term.held * (1.5 if dear else 1)
    return held


class Uses(list[Term]):
    """The terms of one parameter so far. A running count keeps the work linear in their number."""

    _held = 0.0

    def add(self, layout: Layout, size: int, new: Sequence[Term], keep: bool) -> None:
        """Unless they are to be kept, the terms are formed as soon as that takes less memory."""
        self.extend(new)
        self._held += _held(layout, new)
        if not keep and self._held >= layout.rows * layout.columns:
            self[:], self._held = [Formed(formed(layout, size, self), is_own=True)], 0.0


def assemble(
    layout: Layout, size: int, dense: Tensor | None, terms: Sequence[Term], keep: bool = False
) -> Gradient:
    """From [B, R, C] and any terms. With `keep`, factors stay even if they are the larger."""
    if not terms:
        return Gradient(layout, size, dense)
    if dense is None and len(terms) == 1 and isinstance(terms[0], Formed):
        return Gradient(layout, size, terms[0].matrices)
    terms = [*terms, *([] if dense is None else [Formed(dense)])]
    parts = [term.matrices for term in terms if isinstance(term, Formed)]
    small = keep or _stay_factored(layout, terms)
    deferred = [term for term in terms if isinstance(term, Deferred)]
    clash = deferred and any(isinstance(term, Outer | Convolution) for term in terms)
    if not small or clash or not all(map(is_shared, parts)):
        return Gradient(layout, size, formed(layout, size, terms))
    shared = None
    if parts:
        shared = as_shared(sum((part[:1] for part in parts[1:]), parts[0][:1]), size)
    outers = [term for term in terms if isinstance(term, Outer)]
    outers += [block for term in terms if isinstance(term, Convolution) for block in term.blocks()]
    lookup = _lookup(terms)
    lookup = lookup and (
        _by_position(lookup, terms, layout) if keep else lookup.coalesced(layout.wide)
    )
    return Gradient(layout, size, shared, disjoint(outers, layout), lookup, deferred)


def opened(gradient: Gradient) -> Gradient:
    """In the form that squares need: spread, and with a table's rows coalesced."""
    if gradient.lookup and gradient.lookup.positions:
        gradient = replace(gradient, lookup=gradient.lookup.coalesced(gradient.layout.wide))
    return repeats.spread(gradient)


def smallest(gradient: Gradient) -> Gradient:
    """Formed, if it has factors that were kept although they are the larger."""
    if not gradient.blocks or _stay_factored(gradient.layout, gradient.blocks):
        return gradient
    return Gradient(gradient.layout, gradient.size, gradient.formed())


def formed(layout: Layout, size: int, terms: Sequence[Term]) -> Tensor:
    """[B, R, C]. Products of bfloat16 are rounded to it, as the plain step's gradient is."""
    parts = [term.matrices for term in terms if isinstance(term, Formed) and not term.is_own]
    total = next((t.matrices for t in terms if isinstance(t, Formed) and t.is_own), None)

    def add(first: int, rows: Tensor) -> None:
        nonlocal total
        if total is None and rows.shape[1] == layout.rows:
            total = rows
            return
        if total is None:
            total = rows.new_zeros(size, layout.rows, layout.columns)
        elif total.dtype != rows.dtype or len(terms) > 2:  # Many roundings would add up.
            total = arithmetic.cast(total, layout.wide)
        total[:, first : first + rows.shape[1]].add_(rows)

    for block in disjoint([term for term in terms if isinstance(term, Outer)], layout):
        left, right = block.operands(layout.wide)
        in_kind = left.dtype == torch.bfloat16
        add(
            block.first,
            (arithmetic.product_in_kind if in_kind else arithmetic.product)(left.mT, right),
        )
    for term in terms:
        if isinstance(term, Convolution):
            add(term.first, term.formed())
    if deferred := [term for term in terms if isinstance(term, Deferred)]:
        add(0, Gradient(layout, size, deferred=deferred).formed())
    if lookup := _lookup(terms):
        if total is None:
            rows = arithmetic.cast(lookup.rows, layout.wide)
            total = table_sums(rows, lookup.indices, None, layout.rows)
        else:
            total, lookup = total.contiguous(), lookup.coalesced(layout.wide)
            starts = torch.arange(size, device=layout.device)[:, None] * layout.rows
            places, rows = lookup.indices.clamp(min=0) + starts, lookup.rows.to(total.dtype)
            total.view(-1, layout.columns).index_add_(0, places.flatten(), rows.flatten(0, 1))
    if total is None:
        return sum(parts[1:], parts[0])
    for part in parts:
        add(0, part)
    return total if total.itemsize <= layout.wide.itemsize else total.to(layout.wide)


def _lookup(terms: Sequence[Term]) -> Lookup | None:
    pairs = [(term.indices, term.rows) for term in terms if isinstance(term, Lookup)]
    if not pairs:
        return None
    indices, rows = map(_joined, zip(*pairs))
    return Lookup(indices, rows)


def _by_position(joined: Lookup, terms: Sequence[Term], layout: Layout) -> Lookup:
    """A copy that keeps a row for each token, if all uses of the table have equally many."""
    positions = _common([term.indices.shape[1] for term in terms if isinstance(term, Lookup)])
    if not positions:
        return joined.coalesced(layout.wide)
    rows = joined.rows.to(layout.wide).where(joined.indices[:, :, None] >= 0, 0)
    return Lookup(joined.indices.clone(), rows, positions)


def _common(positions: Sequence[int]) -> int:
    return positions[0] if len(set(positions)) == 1 else 0


def _uses_alike(counts: Sequence[tuple[int, int]]) -> tuple[int, int]:
    """For each part's positions and tokens: the runs to pad apart, and the positions after that.

    Where all parts have equally many uses, each use is padded by itself, so that positions line up.
    """
    uses = _common([tokens // positions if positions else 0 for positions, tokens in counts])
    return (uses, max(counts)[0]) if uses else (1, _common([each for each, _ in counts]))


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(tensors), 1) if len(tensors) > 1 else tensors[0]


def _sides(blocks: Sequence[Outer]) -> int:
    return functools.reduce(operator.or_, (block.sides for block in blocks), 0)


def disjoint(terms: list[Outer], layout: Layout) -> list[Outer]:
    """Uses of the same rows are joined along T."""
    if len(terms) < 2:
        return terms
    edges = sorted({edge for term in terms for edge in (term.first, term.end)})
    by_first: dict[int, list[Outer]] = {edge: [] for edge in edges}
    for term in terms:
        own = edges[bisect.bisect_left(edges, term.first) : bisect.bisect_right(edges, term.end)]
        for first, end in itertools.pairwise(own):
            by_first[first].append(term if len(own) == 2 else term.between(first, end))
    blocks = []
    for first, uses in by_first.items():
        if len(uses) > 1:
            lefts, rights = zip(*(use.operands(layout.wide) for use in uses))
            length = _common([use.positions for use in uses])
            uses = [Outer(first, _joined(lefts), _joined(rights), _sides(uses), length)]
        blocks += uses
    return blocks


def concatenate(parts: Sequence[Gradient]) -> Gradient:
    """The samples of all parts, which may have used the parameter in different ways."""
    layout, size = parts[0].layout, sum(part.size for part in parts)
    if len(parts) == 1:
        return parts[0]
    deferred = concatenated([part.deferred for part in parts], [part.size for part in parts])
    if deferred is None or any(p.dense is not None or (deferred and p.blocks) for p in parts):
        return Gradient(layout, size, torch.cat([part.formed() for part in parts]))

    starts = [0, *itertools.accumulate(part.size for part in parts)]

    def padded(pieces: dict[int, Tensor], runs: int, fill: int = 0) -> Tensor:
        """By the part's number -> [B, longest T, *]. Each run of a piece's tokens is padded."""
        like, longest = next(iter(pieces.values())), max(p.shape[1] for p in pieces.values())
        if len(pieces) == len(parts) and all(p.shape[1] == longest for p in pieces.values()):
            return torch.cat(list(pieces.values()))
        whole = like.new_full((size, runs, longest // runs, *like.shape[2:]), fill)
        for i, piece in pieces.items():
            length = piece.shape[1] // runs
            whole[starts[i] : starts[i + 1], :, :length] = piece.unflatten(1, (runs, length))
        return whole.flatten(1, 2)

    by_rows: dict[tuple[int, int], dict[int, Outer]] = {}
    for i, part in enumerate(parts):
        for block in part.blocks:
            by_rows.setdefault((block.first, block.end), {})[i] = block
    blocks, sides = [], _sides([block for part in parts for block in part.blocks])
    for (first, _), alike in by_rows.items():
        pairs = {i: block.operands(layout.wide) for i, block in alike.items()}
        runs, length = _uses_alike([(block.positions, block.tokens) for block in alike.values()])
        left, right = (
            padded({i: pair[side] for i, pair in pairs.items()}, runs) for side in (0, 1)
        )
        blocks.append(Outer(first, left, right, sides, length))
    lookup = None
    if lookups := {i: part.lookup for i, part in enumerate(parts) if part.lookup}:
        runs, length = _uses_alike([(e.positions, e.indices.shape[1]) for e in lookups.values()])
        indices = padded({i: each.indices for i, each in lookups.items()}, runs, -1)
        lookup = Lookup(indices, padded({i: e.rows for i, e in lookups.items()}, runs), length)
        if not length and any(each.positions for each in lookups.values()):
            lookup = lookup.coalesced(layout.wide)
    return Gradient(layout, size, None, disjoint(blocks, layout), lookup, deferred)


def summed(parts: Sequence[Gradient], size: int) -> Gradient:
    """Each part is cut into `size` equal runs of samples. Sample i is the sum of all runs i."""
    if len(parts) == 1 and parts[0].size == size:
        return parts[0]
    layout, terms = parts[0].layout, list[Term]()
    merge = lambda tensor: tensor.reshape(size, -1, *tensor.shape[2:])
    for part in parts:
        terms += [Outer(b.first, *map(merge, b.operands(layout.wide))) for b in part.blocks]
        if part.lookup:
            terms.append(Lookup(merge(part.lookup.indices), merge(part.lookup.rows)))
        terms += [term.merged(size) for term in part.deferred]
        dense, count = part.dense, part.size // size
        if dense is not None and is_shared(dense):
            terms.append(Formed(as_shared(dense[:1].to(layout.wide) * count, size)))
        elif dense is not None:
            terms.append(Formed(dense.unflatten(0, (size, count)).sum(1, dtype=layout.wide)))
    return assemble(layout, size, None, terms)
