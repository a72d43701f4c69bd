"""What a model needs beyond vmap. Each aid has a cost, so it is used only on demand."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor
from torch.utils.weak import TensorWeakRef

# Each is a function mode.
SELECTIONS, VALUES, SCRATCH = ALL_AIDS = "selections", "values", "scratch"


@dataclass
class Notes:
    """What one run has met."""

    used: set[str] = field(default_factory=set)  # The aids that did something.
    counts: list[int] = field(default_factory=list)  # The size of each selection.
    unequal: list[int] = field(default_factory=list)  # The sizes by sample, if they differed.
    calls: set[Any] = field(default_factory=set)  # Those whose shared result was written to.
    state: set[str] = field(default_factory=set)  # The model's tensors that were written to.
    inputs: bool = False  # Whether the batch was.
    leaves: list[Tensor] = field(default_factory=list)  # Outside tensors that require grad.
    operators: list[str] = field(default_factory=list)  # Those that PyTorch looped over.
    caught: bool = False  # Whether the model went on after an error of some samples.
    own_generator: bool = False  # Whether it drew from one that it passed by name.
    random_selection: bool = False  # Whether those sizes differed from run to run.
    read_kept: bool = False  # Whether it read a sample's tensor that the last run had left behind.
    place: Any = None  # Where real numbers that differ by sample have ended it.
    shared_seed: bool = False  # Whether its backward pass began with one tensor for all samples.
    overwritten: bool = False  # Whether that wrote to a factor after handing it over.
    kept_graph: bool = False  # Whether it meant to go backward twice through one graph.


@dataclass(frozen=True)
class Aids:
    aids: frozenset[str] = frozenset()
    calls: frozenset[Any] = frozenset()  # Each sample gets its own copy of their results.
    state: frozenset[str] = frozenset()  # A run gets copies of these,
    own_state: bool = False  # and each of its samples a copy of its own.
    inputs: bool = False  # A run gets a copy of its rows of the batch.
    leaves: tuple[TensorWeakRef, ...] = ()  # The loss may differentiate by these.
    own_seeds: bool = False  # A backward formula writes each sample's values into its gradient.
    copied_factors: bool = False
    new_graphs: bool = False  # Each backward pass has a forward pass of its own.

    def with_leaves(self, leaves: list[Tensor]) -> "Aids":
        known = [ref for ref in self.leaves if ref() is not None]
        ids = {id(ref()) for ref in known}
        new = [TensorWeakRef(leaf) for leaf in leaves if id(leaf) not in ids]
        return replace(self, leaves=(*known, *new)) if new else self

    def after(self, notes: Notes) -> "Aids":
        """What to try after a failure, the cheapest first. It is the same if nothing is left."""
        steps = (
            replace(
                self,
                calls=self.calls | notes.calls,
                state=self.state | notes.state,
                inputs=self.inputs or notes.inputs,
                own_seeds=self.own_seeds or notes.shared_seed,
                copied_factors=self.copied_factors or notes.overwritten,
                new_graphs=self.new_graphs or notes.kept_graph,
            ),
            replace(self, aids=frozenset(ALL_AIDS)),
            replace(self, own_state=bool(self.state)),
            self.with_leaves(notes.leaves),
        )
        return next((step for step in steps if step != self), self)
