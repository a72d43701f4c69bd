"""The tables: their rows, their columns, and what a run leaves out unless it is asked."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial

from . import attribution, cases, contest, host, language
from .clipping import CLIPPED
from .contest import Contest
from .methods import BARE, STORED, Suite
from .tasks import TASKS, Task, resized, with_length

Tasks = Mapping[str, Callable[[], Task]]
Prepare = Callable[[Collection[str], str], Contest]  # Of the methods' names and the device.


@dataclass(frozen=True)
class Table:
    title: str
    base: str
    ours: list[str]
    peers: list[str]
    rows: Mapping[str, Prepare]
    few: Mapping[str, list[str]] = field(default_factory=dict)  # The methods of the slow rows.
    summed_up: bool = False  # By a mean and a range.

    @property
    def methods(self) -> list[str]:
        return self.ours + self.peers


def of_suite(
    title: str,
    suite: Suite,
    tasks: Tasks,
    only: Collection[str] = (),
    few: Mapping[str, list[str]] | None = None,
) -> Table:
    """With `only` some of the methods. A table of all of them is summed up."""
    ours, peers = (
        [n for n in names if n in (only or names)] for names in (suite.ours, suite.peers)
    )
    rows = {label: partial(contest.of_task, suite, make) for label, make in tasks.items()}
    return Table(title, suite.base_name, ours, peers, rows, few or {}, not only)


def _of_pairs(
    title: str, base: str, ours: str, pairs: Mapping[str, Callable[[], Contest]]
) -> Table:
    rows = {label: lambda *_, make=make: make() for label, make in pairs.items()}
    return Table(title, base, [ours], [], rows)


def _sweeps() -> Tasks:
    """From one sample to ten times the usual batch, and to long sequences."""
    batches = {
        f"{label}, {f'{factor} x the batch' if factor else 'one sample'}": (
            lambda label=label, factor=factor: resized(TASKS[label](), factor)
        )
        for label in ("CNN", "LSTM", "Transformer")
        for factor in (0, 3, 10)
    }
    return batches | {
        f"Transformer, {length} tokens": (
            lambda length=length: with_length(TASKS["Transformer"](), length)
        )
        for length in (128, 512, 2048)
    }


_CLIPPED_TASKS = {k: v for k, v in TASKS.items() if k != "DistilBERT"} | language.PRETRAINED
_CHECKPOINTED = {
    "Checkpointed Llama, one bound": partial(language.checkpointed, False),
    "Checkpointed Llama, a bound for each layer": partial(language.checkpointed, True),
}
_CHECKPOINTED_LORA = {"Checkpointed Llama, LoRA": language.checkpointed_lora}
_OURS, _BESIDE_OPACUS = ["clipped_grad"], ["clipped_grad", *CLIPPED.peers]
_FEW_CLIPPED = dict.fromkeys(language.PRETRAINED, _OURS) | dict.fromkeys(
    ("ResNet-18", "DistilBERT, pretrained"), _BESIDE_OPACUS
)
_FEW_STORED = {label: ["batchrules", "Loop", "PyTorch"] for label in ("ResNet-18", "DistilBERT")}

TABLES = {
    "clipped": of_suite("Clipped sum", CLIPPED, _CLIPPED_TASKS, few=_FEW_CLIPPED),
    "checkpointed": of_suite("Clipped sum", CLIPPED, _CHECKPOINTED, _OURS),
    "host": of_suite("Clipped sum", host.HOST, host.NARROW, host.HOST.methods),
    "stored": of_suite("Stored gradients", STORED, TASKS, few=_FEW_STORED),
    "bare": of_suite("Stored gradients", BARE, _CHECKPOINTED_LORA, ["vmap(grad)"]),
    "features": _of_pairs("Feature", cases.OFF, cases.ON, cases.FEATURES),
    "losses": _of_pairs("Case", cases.OTHER, cases.OURS, cases.LOSSES),
    "attribution": _of_pairs("Job", cases.OTHER, cases.OURS, attribution.JOBS),
    "precisions": of_suite(
        "Clipped sum", CLIPPED, language.llamas(12, 1024, 32000, 512), _BESIDE_OPACUS
    ),
    "clipped-sweep": of_suite("Clipped sum", CLIPPED, _sweeps(), _BESIDE_OPACUS),
    "stored-sweep": of_suite("Stored gradients", STORED, _sweeps(), ["batchrules"]),
}
DEFAULT = {
    "cpu": [
        "clipped",
        "checkpointed",
        "host",
        "stored",
        "bare",
        "features",
        "losses",
        "attribution",
    ],
    "cuda": ["precisions", "clipped", "checkpointed", "stored", "bare", "host"],
}
CPU_ONLY = ("features", "losses", "attribution")
