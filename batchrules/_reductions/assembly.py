"""Makes gradients of terms and of other gradients, and decides which stay factored."""

import functools
import itertools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from batchrules._reductions import arithmetic, precision
from batchrules._reductions.deferred import Deferred, concatenated
from batchrules._reductions.gradient import Gradient, Layout, is_shared
from batchrules._reductions.terms import Convolution, Formed, Lookup, Outer, Term, table_sums


def _stay_factored(layout: Layout, terms: Sequence[Term]) -> bool:
    """Whether they are smaller than the gradient. Then the norm is cheaper from them too."""
    held = 0.0
    for term in terms:
        # Where factors are rounded, patches are cut, held and read several times over.
        dear = isinstance(term, Convolution) and precision.rounds(
            layout.device, term.grad.itemsize == 2
        )
        held += term.held * (1.5 if dear else 1)
    return held < layout.rows * layout.columns


def condensed(layout: Layout, size: int, terms: Sequence[Term]) -> list[Term]:
    """The same sum in no more memory than the gradients take, while more uses may follow."""
    if _stay_factored(layout, terms):
        return list(terms)
    return [Formed(formed(layout, size, terms), is_own=True)]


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
        shared = sum((part[:1] for part in parts[1:]), parts[0][:1]).expand(size, -1, -1)
    outers = [term for term in terms if isinstance(term, Outer)]
    outers += [block for term in terms if isinstance(term, Convolution) for block in term.blocks()]
    lookup = _lookup(terms)
    lookup = lookup and lookup.coalesced(layout.wide)
    return Gradient(layout, size, shared, disjoint(outers, layout), lookup, deferred)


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
    return Lookup(*map(_joined, zip(*pairs))) if pairs else None


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(tensors), 1) if len(tensors) > 1 else tensors[0]


def _sides(blocks: Sequence[Outer]) -> int:
    return functools.reduce(operator.or_, (block.sides for block in blocks), 0)


def disjoint(terms: list[Outer], layout: Layout) -> list[Outer]:
    """Uses of the same rows are joined along T."""
    if len(terms) < 2:
        return terms
    edges = sorted({edge for term in terms for edge in (term.first, term.end)})
    blocks = []
    for first, end in itertools.pairwise(edges):
        uses = [term.between(first, end) for term in terms if term.first <= first < term.end]
        if len(uses) > 1:
            lefts, rights = zip(*(use.operands(layout.wide) for use in uses))
            uses = [Outer(first, _joined(lefts), _joined(rights), _sides(uses))]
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

    def padded(pieces: dict[int, Tensor], fill: int = 0) -> Tensor:
        """By the part's number -> [B, longest T, *]"""
        like, longest = next(iter(pieces.values())), max(p.shape[1] for p in pieces.values())
        if len(pieces) == len(parts) and all(p.shape[1] == longest for p in pieces.values()):
            return torch.cat(list(pieces.values()))
        whole = like.new_full((size, longest, *like.shape[2:]), fill)
        for i, piece in pieces.items():
            whole[starts[i] : starts[i + 1], : piece.shape[1]] = piece
        return whole

    by_rows: dict[tuple[int, int], dict[int, tuple[Tensor, Tensor]]] = {}
    for i, part in enumerate(parts):
        for block in part.blocks:
            by_rows.setdefault((block.first, block.end), {})[i] = block.operands(layout.wide)
    blocks, sides = [], _sides([block for part in parts for block in part.blocks])
    for (first, _), pairs in by_rows.items():
        left, right = (padded({i: pair[side] for i, pair in pairs.items()}) for side in (0, 1))
        blocks.append(Outer(first, left, right, sides))
    lookup = None
    if lookups := {i: part.lookup for i, part in enumerate(parts) if part.lookup}:
        indices = padded({i: each.indices for i, each in lookups.items()}, -1)
        lookup = Lookup(indices, padded({i: each.rows for i, each in lookups.items()}))
    return Gradient(layout, size, None, disjoint(blocks, layout), lookup, deferred)


def summed(gradient: Gradient, count: int) -> Gradient:
    """Each run of `count` samples as one."""
    if count == 1:
        return gradient
    layout, size = gradient.layout, gradient.size // count
    merge = lambda tensor: tensor.reshape(size, -1, *tensor.shape[2:])
    terms: list[Term] = [
        Outer(b.first, *map(merge, b.operands(layout.wide))) for b in gradient.blocks
    ]
    if gradient.lookup:
        terms.append(Lookup(merge(gradient.lookup.indices), merge(gradient.lookup.rows)))
    terms += [term.merged(size) for term in gradient.deferred]
    dense = gradient.dense
    if dense is not None and is_shared(dense):
        dense = (dense[:1].to(layout.wide) * count).expand(size, -1, -1)
    elif dense is not None:
        dense = dense.unflatten(0, (size, count)).sum(1, dtype=layout.wide)
    return assemble(layout, size, dense, terms)
