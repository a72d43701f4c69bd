"""Inner products with queries, split by the position of the token that each share comes from."""

from collections import Counter
from collections.abc import Iterator, Mapping

from torch import Tensor

from batchrules._reductions import linear
from batchrules._reductions.gradient import Gradient
from batchrules._reductions.head import Head
from batchrules._reductions.terms import Outer


def of(gradient: Gradient) -> int | None:
    """Its number of positions. That is 0 if some part has none, and None if it has no parts."""
    found = {block.positions for block in gradient.blocks}
    found |= {t.tokens[0].shape[1] if isinstance(t, Head) else 0 for t in gradient.deferred}
    if gradient.lookup:
        found.add(gradient.lookup.positions)
    if gradient.dense is not None or len(found) > 1:
        return 0
    return found.pop() if found else None


def usual(counts: Mapping[str, int | None]) -> int:
    """The number of positions that most parameters have, and the larger one in a tie."""
    tally = Counter(filter(None, counts.values()))
    return max(tally, key=lambda count: (tally[count], count), default=0)


def add_dot(total: Tensor, gradient: Gradient, queries: Tensor) -> None:
    """To [Q, B, T] in place, for queries [Q, R, C]. The gradient may be compact."""
    for piece in _pieces(gradient):
        for some, scores in linear.token_scores(piece, queries, exact=False):
            by_use = scores.unflatten(2, (-1, total.shape[2]))
            total[some] += by_use.sum(2).to(total.device)


def _pieces(gradient: Gradient) -> Iterator[Gradient]:
    """Gradients of blocks and a table's rows that add up to it."""
    yield gradient
    for head in gradient.deferred:
        assert isinstance(head, Head)
        tokens = head.tokens[0].shape[:2].numel()
        height = max(linear.tile_size(gradient) // tokens, head.least_rows)
        for start in range(0, len(head.weight), height):
            block = Outer(head.first + start, head.left(slice(start, start + height)), head.right)
            yield Gradient(gradient.layout, gradient.size, blocks=[block])
