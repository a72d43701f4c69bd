"""Scales each sample's gradient to a bound, group by group, and adds it to a sum."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from batchrules._reductions import arithmetic, bundles, linear, norms, precision, scaling
from batchrules._reductions.bundles import Key
from batchrules._reductions.doubts import AtOnce
from batchrules._reductions.gradient import Gradient, is_shared

Sums = dict[Key, Tensor]  # Each [R, C]. One that is missing is zero.

# Under a smaller bound, a scaled factor may be subnormal, and so be rounded up by a large share.
_SMALLEST_BOUND, _SMALLEST_SCALE = 1e-15, 1e-36
_OFFSET = 0.01  # Of automatic clipping.


class Bound(NamedTuple):
    """A gradient of norm n is scaled by limit / (n + offset), or by `most` if that is less."""

    limits: Tensor  # [G, B], or [G, 1] if all samples have the same.
    most: Tensor  # Likewise.
    offset: Tensor | None
    negligible: float  # A smaller norm need not be exact. It is at most the least limit.
    gain: Tensor  # The power of two by which float16 factors are raised while they are scaled.
    rounds: bool = False  # Whether the run's factors may be rounded when they are scaled.

    @staticmethod
    @functools.lru_cache(maxsize=16)
    def of_limits(
        limits: tuple[float, ...], normalize: float, device: torch.device, dtype: torch.dtype
    ) -> "Bound":
        """With a limit for each group. `normalize` is zero to clip, or else the loss scale."""
        dtype = precision.wide(dtype)
        ordinary = min(limits) > _SMALLEST_BOUND and max(limits) < 1 / _SMALLEST_BOUND
        kind = device, dtype if ordinary else torch.float64
        return Bound(
            arithmetic.constant(tuple((limit,) for limit in limits), *kind),
            arithmetic.constant(((math.inf if normalize else 1.0,),) * len(limits), *kind),
            arithmetic.constant((_OFFSET * normalize,), *kind) if normalize else None,
            min(*limits, norms.NEGLIGIBLE),
            arithmetic.constant((scaling.gain_for(min(limits)),), device, dtype),
        )

    def scales(self, norms: Tensor) -> Tensor:
        """`rounds` decides alone, so a sample gets one scale whether it has factors or not."""
        limits = self.limits * (1 - scaling.SLACK) if self.rounds else self.limits
        scales = torch.minimum(limits / self.with_offset(norms), self.most)
        return scaling.rounded_down(scales) if self.rounds else scales

    def with_offset(self, norms: Tensor) -> Tensor:
        return norms if self.offset is None else norms + self.offset.to(norms.device)

    def of(self, groups: Sequence[int]) -> "Bound":
        if list(groups) == list(range(self.limits.shape[0])):
            return self
        rows = arithmetic.upload(groups, self.limits.device)
        return self._replace(limits=self.limits[rows], most=self.most[rows])

    def exact_scale(self, group: int, sample: int, norm: Tensor) -> float:
        limit, most = (
            t[group, sample % t.shape[1]].double().cpu() for t in (self.limits, self.most)
        )
        return float(self._replace(limits=limit, most=most).scales(norm))


def add_clipped(
    sums: Sums, groups: list[dict[Key, Gradient]], bound: Bound, looks: AtOnce
) -> Tensor:
    """Returns the norms, [G, B]. It empties the groups, to free each gradient as it goes."""
    if not bound.rounds and scaling.has_narrow_operands(groups):
        bound = bound._replace(rounds=True)
    for group in groups:
        if len(group) > 3:
            bundles.pack_small(group)
        for key in group if bound.rounds else ():
            group[key] = scaling.opened(group[key])

    found = norms.Squares(groups, bound.rounds, bound.limits.device)
    result = found.values.clamp(min=0).sqrt_()
    # The margin errs on the safe side: a norm that came out too small would break the bound.
    uppers = (found.values + found.margins).sqrt_()
    weights = bound.scales(uppers)
    doubts = weights < (_SMALLEST_SCALE if bound.negligible >= _SMALLEST_BOUND else math.inf)
    scaled = scaling.Scaling(groups, found, weights, bound.gain) if bound.rounds else None
    doubts |= (scaled or found).doubts(bound.negligible)
    weights = scaled.weights if scaled else weights

    spoilers = None
    if looks.real is not None:
        left_out = doubts.any(0) | ~looks.real
        weights, spoilers = weights.masked_fill(left_out, 0), ~uppers.isfinite()
        if scaled:
            spoilers |= scaled.apply(weights, bound.limits) & ~left_out
        doubts |= spoilers
    elif scaled:
        weights = weights.masked_fill(doubts, 1)
        doubts |= scaled.apply(weights, bound.limits)

    settled: dict[int, set[int]] = {}
    for owner, sample in looks.places(doubts, spoilers):
        one = {key: bundles.samples_of(key, each, sample) for key, each in groups[owner].items()}
        if scaled:
            weight = float(weights[owner, sample])
            one = {key: scaling.unscaled(each, weight) for key, each in one.items()}
        one, norm = norms.settle(one)
        if norm.isfinite() and (scale := bound.exact_scale(owner, sample, norm)) > 0:
            _add_settled(sums, one, scale)
        result = result.double()
        result[owner, sample] = norm
        settled.setdefault(owner, set()).add(sample)

    for owner, group in enumerate(groups):
        own, places = weights[owner], None
        if owner in settled:  # They are taken out, as a weight of zero would leave a NaN a NaN.
            others = [sample for sample in range(len(own)) if sample not in settled[owner]]
            places = arithmetic.upload(others, own.device)
            own = own[places]
        if own.shape[0]:
            _add_weighted(sums, group, own, scaled, places)
        group.clear()
    return result


def _add_settled(sums: Sums, one: dict[Key, Gradient], scale: float) -> None:
    root = scale**0.5  # In two steps, since the scale of a huge gradient is below float32's range.
    for key, gradient in one.items():
        if gradient.lookup:
            lookup = replace(gradient.lookup, rows=gradient.lookup.rows * root * root)
            sums[key] = linear.weighted_sum(replace(gradient, lookup=lookup), None, sums.get(key))
        elif gradient.dense is not None:
            matrix = gradient.dense.flatten(0, 1).to(gradient.layout.wide)
            add(sums, {key: (matrix * root).mul_(root)})


def _add_weighted(
    sums: Sums,
    group: dict[Key, Gradient],
    weights: Tensor,
    scaled: scaling.Scaling | None,
    samples: Tensor | None,
) -> None:
    """With `scaled`, the blocks have their weights already, and all weights have its gain."""
    copies = {(weights.device, weights.dtype): weights}
    gain = scaled.gain if scaled else None
    # Those that free the most beyond their own sum go first.
    for key in sorted(group, key=lambda key: _growth(key, group[key])):
        gradient = group.pop(key)
        layout, depth = gradient.layout, bundles.depth_of(key)
        if gradient.deferred:
            scales = (weights if gain is None else weights / gain).to(layout.device, layout.wide)
            some = None if samples is None else samples.to(layout.device)
            sums[key] = linear.deferred_sum(gradient, scales, sums.get(key), some)
            continue
        if samples is not None:
            gradient = bundles.samples_of(key, gradient, samples)
        dense = gradient.dense
        narrow = scaled and dense is not None and not is_shared(dense) and dense.itemsize == 2
        kind = layout.device, dense.dtype if narrow and dense is not None else layout.wide
        if kind not in copies:
            copies[kind] = weights.to(*kind)
        total = sums.get(key) if gain is None else None
        if depth > 1:
            total = bundles.stack_sum(gradient, depth, None if scaled else copies[kind], total)
        else:
            if scaled and gradient.blocks:
                total = linear.sum_of_blocks(gradient, None, total)
                gradient = replace(gradient, blocks=())
            total = linear.weighted_sum(gradient, copies[kind], total)
        if gain is None:
            sums[key] = total
        else:
            add(sums, {key: total.div_(gain.to(total.device))})


def _growth(key: Key, gradient: Gradient) -> int:
    layout = gradient.layout
    held = sum(tensor.nbytes for tensor in gradient.tensors())
    return bundles.depth_of(key) * layout.rows * layout.columns * layout.wide.itemsize - held


def add(sums: dict, more: dict) -> None:
    """It may keep the tensors of `more`."""
    if both := [key for key in more if key in sums]:
        torch._foreach_add_([sums[key] for key in both], [more[key] for key in both])
    for key in [key for key in more if key not in sums]:
        sums[key] = more[key]
