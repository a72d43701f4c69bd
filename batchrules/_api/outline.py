"""What a result of `lazy_grad` remembers of its run and its model, which it must not keep alive."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from torch import nn

from batchrules._isolation.model import Model


class Outline(NamedTuple):
    aliases: dict[str, str]  # The further names of tied parameters.
    vocabulary: int | None  # Its size, unless inner layers are as wide.
    keeps_factors: bool = False
    looped: bool = False  # Whether some samples ran as a loop, and so gave no factors.
    outputs: int = 1  # The rows that belong to each row of the aux.

    @staticmethod
    def of(model: Model) -> "Outline":
        names = dict(zip(map(id, model.parameters), model.names))
        aliases = {
            path: name
            for path, parameter in model.module.named_parameters(remove_duplicate=False)
            if (name := names.get(id(parameter), path)) != path
        }
        return Outline(aliases, _vocabulary(model))

    def chosen(self, paths: str | Iterable[str], names: Collection[str]) -> list[str]:
        """Those of `names` that are one of these paths or lie below one, in their own order."""
        given = (
            list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
        )
        if not given:
            raise ValueError("select: names is empty")
        below: dict[str, set[str]] = {}
        for alias, name in [*zip(names, names), *self.aliases.items()]:
            steps = alias.split(".")
            for depth in range(len(steps) + 1) if name in names else ():
                below.setdefault(".".join(steps[:depth]), set()).add(name)
        found: set[str] = set()
        for path in given:
            if not isinstance(path, str):
                raise TypeError(f"select: names must be strings, not {type(path).__name__}")
            if path not in below:
                raise ValueError(
                    f"select: {path!r} is no trainable parameter of this result, and no module "
                    f"that has one. The names are like {next(iter(names))!r}."
                )
            found |= below[path]
        return [name for name in names if name in found]


def _vocabulary(model: Model) -> int | None:
    """The rows of the longest table. An inner width is a side of two weights, and this of one."""
    tables = [m for m in model.modules.values() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    table = max(tables, key=lambda each: each.num_embeddings, default=None)
    if table is None or table.num_embeddings <= table.embedding_dim:
        return None
    own = {id(weight) for each in tables for weight in each.parameters()}
    weights = [p for p in (*model.parameters, *model.frozen.values()) if id(p) not in own]
    shapes = [p.shape for p in weights if not nn.parameter.is_lazy(p) and p.dim() > 1]
    sides = sum(shape[:2].count(table.num_embeddings) for shape in shapes)
    return table.num_embeddings if sides < 2 else None
