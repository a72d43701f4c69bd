"""What a step needs beyond vmap, and what one run has found out about that."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor
from torch.utils.weak import TensorWeakRef

from batchrules._isolation.watch import Seen

# The aids. Each has a cost, so a plan gets one only after a run has failed without it.
SELECTIONS, VALUES, SCRATCH = "selections", "values", "scratch"  # See the files of these names.
MODES = frozenset({SELECTIONS, VALUES, SCRATCH})  # These three are function modes.
OWN_STATE = "own state"  # Each sample gets its own copy of the state that is written to.
OWN_INPUTS = "own inputs"  # The loss writes to its arguments, so a run gets a copy of them.
OWN_SEEDS = "own seeds"  # A backward formula writes each sample's values into its gradient.
COPIED_FACTORS = "copied factors"  # The backward pass overwrites them after handing them over.
NEW_GRAPHS = "new graphs"  # Each backward pass needs a forward pass of its own.
UNREAD_MASKS = "unread masks"  # Rows have been padded unequally. To look again would be a wait.


@dataclass(frozen=True)
class Plan:
    aids: frozenset[str] = frozenset()
    calls: frozenset[Any] = frozenset()  # Each sample gets its own copy of their results.
    state: frozenset[str] = frozenset()  # A run gets copies of these tensors of the model.
    leaves: tuple[TensorWeakRef, ...] = ()  # The loss may differentiate by these.

    def having(self, *aids: str) -> "Plan":
        return self if self.aids.issuperset(aids) else replace(self, aids=self.aids.union(aids))

    def with_leaves(self, leaves: list[Tensor]) -> "Plan":
        known = [ref for ref in self.leaves if ref() is not None]
        ids = {id(ref()) for ref in known}
        new = [TensorWeakRef(leaf) for leaf in leaves if id(leaf) not in ids]
        return replace(self, leaves=(*known, *new)) if new else self

    def after(self, notes: "Notes") -> "Plan":
        """What to try after a failure, the cheapest first. It is the same if nothing is left."""
        wishes = notes.wishes
        steps = (
            replace(
                self.having(*wishes.aids),
                calls=self.calls | wishes.calls,
                state=self.state | wishes.state,
            ),
            self.having(*MODES),
            self.having(OWN_STATE) if self.state else self,
            self.with_leaves(notes.leaves),
        )
        return next((step for step in steps if step != self), self)


@dataclass
class Notes:
    """What one run has met."""

    seen: Seen = field(default_factory=Seen)  # By the watch.
    wishes: Plan = Plan()  # What may mend the run, if it fails.
    used: set[str] = field(default_factory=set)  # The aids that did something.
    leaves: list[Tensor] = field(default_factory=list)  # Outside tensors that require grad.
    counts: list[int] = field(default_factory=list)  # The size of each selection.
    unequal: list[int] = field(default_factory=list)  # The sizes by sample, if they differed.
    random_selection: bool = False  # Whether those sizes differed from run to run.
    own_generator: bool = False  # Whether it drew from one that it passed by name.
    place: Any = None  # Where real numbers that differ by sample have ended it.

    def wish(self, aid: str) -> None:
        self.wishes = self.wishes.having(aid)

    @property
    def caught(self) -> bool:
        """Whether some samples have raised an error. A run that has finished has caught it."""
        return bool(self.seen.errors or self.seen.writes or self.unequal)
