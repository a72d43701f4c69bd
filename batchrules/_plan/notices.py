"""Warnings of what a run of single samples does otherwise than a batched step of training."""

from collections.abc import Iterator, Mapping

from batchrules._isolation.model import Model

BATCH_NORM = (
    "BatchNorm in train mode normalises each sample by its own statistics and leaves the running "
    "ones untouched, which differs from a batched forward pass, and eval mode will use stale ones."
)
BATCH_NORM_REMEDY = "Call .eval() on these layers, or use GroupNorm."
CLASS_WEIGHTS = (
    "the class weights have no effect, as a weighted mean over one sample divides by that sample's "
    'own weight. Use reduction="sum".'
)
CONSTANT = (
    "the loss is the same for every sample of this batch and its gradient is zero. Each sample "
    "runs alone, so a loss that compares samples, as a contrastive one does, learns nothing. "
    "Make the unit that it couples one sample, such as a query with its own negatives."
)
NO_PARAMETERS = "the loss does not depend on any trainable parameter"
ANOTHER_MODEL = (
    "So the sum of this batch is zero. Check that the loss calls the model that it is given, and "
    "not a copy."
)
_MUCH_MEMORY = 2**24
_UNDONE = (
    "the forward pass changes the model's state, and that is undone after each sample, so running "
    "statistics, observers and counters never move. Freeze such layers, or update them by a "
    "forward pass outside the call, on public data if training is private."
)


def value_read(place: object) -> str:
    return (
        f"samples run one at a time, which is slow, as Python reads a value that differs for each "
        f"({place}). To log loss.item() or the like, take it from the losses or the aux that the "
        "call returns."
    )


def of_memory(model: Model, dense: Mapping[int, int], factors: int) -> Iterator[str]:
    """For a run with so many bytes of dense gradients, by parameter, and of factors."""
    total = sum(dense.values())
    if total < _MUCH_MEMORY:
        return
    weights = sum(tensor.nbytes for tensor in (*model.parameters, *model.frozen.values()))
    if total > 2 * (weights + factors):
        yield (
            f"the gradient of {model.names[max(dense, key=dense.__getitem__)]} is held densely, "
            "once for each sample, so this call takes far more memory than a plain step. It is "
            "factored if a linear layer, a convolution or an embedding gets the parameter itself, "
            "and not a tensor computed from it. Otherwise freeze it, or run fewer samples at once, "
            "as by chunk_size in clipped_grad. batchrules.diagnose lists all such parameters."
        )


def of_state(model: Model, undone: set[str]) -> Iterator[tuple[str, str]]:
    """A key and a text for each. `undone` names the state whose changes were dropped."""
    norms = model.batch_norms
    if norms:
        yield BATCH_NORM, f"{BATCH_NORM} {BATCH_NORM_REMEDY} Layers: {_first(norms)}"
    owners = {name: model.owner_of(name) for name in undone}
    if names := [".".join(o).lstrip(".") for o in owners.values() if o and o[0] not in norms]:
        yield _UNDONE, f"{_UNDONE} State: {_first(sorted(names))}"


def _first(names: list[str]) -> str:
    return (names[0] or "the model") + ", ..." * (len(names) > 1)
