"""Scales each sample's gradient to a bound, group by group, and adds it to a sum."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from batchrules._reductions import arithmetic, linear, norms, precision, scaling
from batchrules._reductions.gradient import Gradient, Layout, is_shared

Sums = dict[int, Tensor]  # [R, C] by the parameter's number. One that is missing is zero.

# Under a smaller bound, a scaled factor may be subnormal, and so be rounded up by a large share.
_SMALLEST_BOUND, _SMALLEST_SCALE = 1e-15, 1e-36


@dataclass(frozen=True)
class Bound:
    """A gradient of norm n is scaled by limit / (n + offset), or by `most` if that is less."""

    limits: Tensor  # [G, B], or [G, 1] if all samples have the same.
    most: Tensor  # Likewise.
    offset: float
    smallest: float  # The least bound that was asked for.
    rounds: bool  # Whether the run's factors may be rounded when they are scaled.

    def scales(self, norms: Tensor) -> Tensor:
        """`rounds` decides alone, so a sample gets one scale whether it has factors or not."""
        limits = self.limits * (1 - scaling.SLACK) if self.rounds else self.limits
        scales = torch.minimum(limits / (norms + self.offset if self.offset else norms), self.most)
        return scaling.rounded_down(scales) if self.rounds else scales

    def of(self, groups: Sequence[int]) -> "Bound":
        if list(groups) == list(range(len(self.limits))):
            return self
        rows = arithmetic.upload(groups, self.limits.device)
        return replace(self, limits=self.limits[rows], most=self.most[rows])

    def exact_scale(self, group: int, sample: int, norm: Tensor) -> float:
        limit, most = (
            t[group, sample % t.shape[1]].double().cpu() for t in (self.limits, self.most)
        )
        return float(replace(self, limits=limit, most=most).scales(norm))


def add_clipped(sums: Sums, groups: list[dict[int, Gradient]], bound: Bound) -> Tensor:
    """Returns the norms, [G, B]. It empties the groups, to free each gradient as it goes."""
    tensors = (t for group in groups for each in group.values() for t in each.tensors())
    if not bound.rounds and any(
        t.itemsize == 2 and precision.rounds(t.device, True) for t in tensors
    ):
        bound = replace(bound, rounds=True)
    packs = _pack(groups)
    for group in groups if bound.rounds else ():
        for number in group:
            group[number] = scaling.opened(group[number])
    found = norms.Squares(groups, scaled=bound.rounds)
    result = found.values.clamp(min=0).sqrt()
    # The margin errs on the safe side: a norm that came out too small would break the bound.
    scales = bound.scales((found.values + found.margins).sqrt())
    negligible = min(bound.smallest, norms.NEGLIGIBLE)
    scaled = None
    if bound.rounds:
        scaled = scaling.Scaling(groups, found, scales, bound.limits, negligible)
    doubts = scaled.doubts if scaled else found.doubts(negligible)
    doubts |= scales < (_SMALLEST_SCALE if bound.smallest >= _SMALLEST_BOUND else torch.inf)

    doubted: dict[int, set[int]] = {}
    for owner, sample in norms.places_of(doubts):
        one = {i: each.of(slice(sample, sample + 1)) for i, each in groups[owner].items()}
        if scaled:
            weight = float(scaled.weights[owner, sample])
            one = {i: scaled.unscaled(each, weight) for i, each in one.items()}
        one, norm = norms.settle(one)
        if norm.isfinite() and (scale := bound.exact_scale(owner, sample, norm)) > 0:
            _add_settled(sums, one, scale)
        result = result.double()
        result[owner, sample] = norm
        doubted.setdefault(owner, set()).add(sample)

    for owner, group in enumerate(groups):
        weights, places = (scaled.weights if scaled else scales)[owner], None
        if owner in doubted:  # They are taken out, as a weight of zero would leave a NaN a NaN.
            others = [sample for sample in range(len(weights)) if sample not in doubted[owner]]
            places = arithmetic.upload(others, weights.device)
            weights = weights[places]
        if len(weights):
            _add_weighted(sums, group, weights, scaled, places)
        group.clear()
    _unpack(sums, packs)
    return result


def _add_settled(sums: Sums, one: dict[int, Gradient], scale: float) -> None:
    root = scale**0.5  # In two steps, since the scale of a huge gradient is below float32's range.
    for number, gradient in one.items():
        if gradient.lookup:
            lookup = replace(gradient.lookup, rows=gradient.lookup.rows * root * root)
            sums[number] = linear.weighted_sum(
                replace(gradient, lookup=lookup), None, sums.get(number)
            )
        elif gradient.dense is not None:
            add(sums, {number: (gradient.dense[0].to(gradient.layout.wide) * root).mul_(root)})


def _add_weighted(
    sums: Sums,
    group: dict[int, Gradient],
    weights: Tensor,
    scaled: scaling.Scaling | None,
    samples: Tensor | None,
) -> None:
    copies: dict[tuple[torch.device, torch.dtype], Tensor] = {}
    # Those that free the most beyond their own sum go first.
    for number in sorted(group, key=lambda number: _growth(group[number])):
        gradient = group.pop(number)
        if gradient.deferred:
            scales = weights if not scaled or scaled.gain is None else weights / scaled.gain
            scales = scales.to(gradient.layout.device, gradient.layout.wide)
            some = None if samples is None else samples.to(scales.device)
            sums[number] = linear.deferred_sum(gradient, scales, sums.get(number), some)
            continue
        gradient = gradient if samples is None else gradient.of(samples)
        layout, dense = gradient.layout, gradient.dense
        own = scaled and dense is not None and not is_shared(dense) and dense.itemsize == 2
        kind = layout.device, dense.dtype if own and dense is not None else layout.wide
        if kind not in copies:
            copies[kind] = weights.to(*kind)
        if not scaled:
            sums[number] = linear.weighted_sum(gradient, copies[kind], sums.get(number))
            continue
        total = linear.sum_of_blocks(
            gradient, None, None if scaled.gain is not None else sums.get(number)
        )
        total = linear.weighted_sum(replace(gradient, blocks=()), copies[kind], total)
        if scaled.gain is None:
            sums[number] = total
        else:
            add(sums, {number: total.div_(scaled.gain.to(total.device))})


def _growth(gradient: Gradient) -> int:
    layout = gradient.layout
    return layout.rows * layout.columns * layout.wide.itemsize - gradient.nbytes


def add(sums: Sums, more: Sums) -> None:
    """It may keep the tensors of `more`."""
    if both := [number for number in more if number in sums]:
        torch._foreach_add_([sums[number] for number in both], [more[number] for number in both])
    for number in [number for number in more if number not in sums]:
        sums[number] = more[number]


def _pack(groups: list[dict[int, Gradient]]) -> dict[int, dict[int, Layout]]:
    """Joins each group's small dense gradients, such as biases, into one with a negative number.

    Returns what each of those is made of.
    """
    packs: dict[int, dict[int, Layout]] = {}
    for group in groups:
        small: dict[object, dict[int, Tensor]] = {}
        for number, gradient in group.items():
            layout, dense = gradient.layout, gradient.dense
            if dense is None or gradient.is_factored or is_shared(dense):
                continue
            # A copy must cost less than the calls that it saves.
            if dense.numel() <= (2**17 if dense.is_cpu else 2**21):
                small.setdefault((dense.dtype, layout.wide, layout.device), {})[number] = dense
        for members in (each for each in small.values() if len(each) > 3):
            layouts = packs[-1 - len(packs)] = {i: group.pop(i).layout for i in members}
            rows = torch.cat([dense.flatten(1) for dense in members.values()], 1)
            layout = replace(next(iter(layouts.values())), shape=rows.shape[1:])
            layout = replace(layout, dtype=layout.wide)
            group[-len(packs)] = Gradient(layout, len(rows), rows[:, None])
    return packs


def _unpack(sums: Sums, packs: dict[int, dict[int, Layout]]) -> None:
    for number, layouts in packs.items():
        if number in sums:
            parts = sums.pop(number)[0].split(
                [each.rows * each.columns for each in layouts.values()]
            )
            views = (
                part.view(each.rows, each.columns) for part, each in zip(parts, layouts.values())
            )
            add(sums, dict(zip(layouts, views)))
