"""Data attribution: ranks training sentences by their influence on the answer to a query.

More weight on a sentence near the top would strengthen the model's answer, and more on one near the
bottom would weaken it. The score is an influence function, with EK-FAC for the curvature of all
linear layers. The set is read a batch at a time: twice to fit, and once to score.
"""

import argparse
import hashlib
import math
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import ekfac
import projection_store
import torch
import torch.nn.functional as F
from scipy.stats import spearmanr
from torch import Tensor, nn
from tqdm import tqdm
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import batchrules

Row = tuple[int, str]

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

# Made up for this example. 1 is positive and 0 is negative.
SENTENCES = [
    (0, "The plot drags on and on, and I nearly fell asleep."),
    (1, "A slow film, but a rewarding one."),
    (0, "Tedious."),
    (1, "The two leads are wonderful together."),
    (0, "The jokes are crude and none of them land."),
    (1, "I was never bored for a second."),
    (0, "It looks cheap and sounds worse."),
    (1, "A beautiful score carries every scene."),
    (0, "Three hours long, and it feels like six."),
    (1, "Funny, warm and sharply written."),
    (0, "The ending makes no sense at all."),
    (1, "The time flies by."),
]


def read(path: Path | None) -> Iterator[Row]:
    """A line at a time, so that the set is never in memory."""
    if path is None:
        yield from SENTENCES
        return
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                label, _, text = (part.strip() for part in line.partition("\t"))
                if label in ("0", "1") and text:
                    yield int(label), text
                elif line.strip():
                    raise SystemExit(f"{path}:{number}: expected 0 or 1, a tab and a sentence")
    except OSError as error:
        raise SystemExit(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise SystemExit(f"{path} is not UTF-8 text: {error.reason}. Save it as UTF-8.") from None


def batched(rows: Iterable[Row], size: int) -> Iterator[list[Row]]:
    rest = iter(rows)
    return iter(lambda: list(islice(rest, size)), [])


def fingerprint(model: nn.Module, rows: Iterable[Row]) -> str:
    """It names a stored file, so that none is used with other weights, layers or sentences."""
    digest = hashlib.sha256()
    for name, tensor in model.state_dict().items():
        digest.update(name.encode() + tensor.numpy().tobytes())
    for name, parameter in model.named_parameters():
        digest.update(b"" if parameter.requires_grad else name.encode())
    for row in rows:
        digest.update(repr(row).encode())
    return digest.hexdigest()[:16]


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default="A long, slow and boring film.")
    parser.add_argument("--sentences", type=Path, help="lines of: 0 or 1, a tab, a sentence")
    parser.add_argument("--model", default=MODEL, help="a classifier's name or folder")
    parser.add_argument("--layers", nargs="+", default=[""], help="modules' paths (default: all)")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--top", type=int, default=10, help="sentences shown at each end")
    group = parser.add_argument_group("EK-FAC")
    group.add_argument("--curvature", type=Path, help="keep the fit in this folder")
    group.add_argument("--damping", type=float, help="a share of the mean eigenvalue (0.1)")
    group = parser.add_argument_group(
        "projections", "With any of these, the score is the cosine of two projected gradients."
    )
    group.add_argument("--store", type=Path, help="keep the projections in this folder")
    group.add_argument("--dim", type=int, help="numbers stored for a sentence (4096)")
    group.add_argument("--check", type=int, help="sentences also scored exactly (32)")
    arguments = parser.parse_args()
    given = {name for name, value in vars(arguments).items() if value is not None}
    arguments.projected = bool(given & {"store", "dim", "check"})
    if arguments.projected and given & {"curvature", "damping"}:
        parser.error("--curvature and --damping do not go with --store, --dim or --check")
    defaults = {"damping": 0.1, "dim": 4096, "check": 32}
    vars(arguments).update({name: defaults[name] for name in defaults.keys() - given})
    sizes = arguments.damping, arguments.batch, arguments.dim, arguments.top
    if not all(0 < size < math.inf for size in sizes) or arguments.check < 0:
        parser.error("--damping, --batch, --dim and --top must be positive, --check not negative")
    return arguments


def labelled_loss(model: nn.Module, **batch: Tensor) -> Tensor:
    return model(**batch).loss


def sampled_loss(model: nn.Module, labels: Tensor, **batch: Tensor) -> Tensor:
    """The Fisher matrix is that of the model's own answers, and not of the labels."""
    logits = model(**batch).logits
    return F.cross_entropy(logits, torch.multinomial(logits.detach().softmax(1), 1)[:, 0])


class Task:
    """A model, a training set and a query."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.count = sum(1 for _ in self.sentences())
        if not self.count:
            raise SystemExit(f"{arguments.sentences} has no sentences")
        self.tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        model = AutoModelForSequenceClassification.from_pretrained(arguments.model)
        self.model = model.float().eval().requires_grad_(False)
        for path in arguments.layers:
            try:
                model.get_submodule(path).requires_grad_()
            except AttributeError as error:
                raise SystemExit(f"--layers: {error}") from None
        self.lazy = batchrules.lazy_grad(model, labelled_loss)
        tokens = self.tokenizer(arguments.query, truncation=True, return_tensors="pt")
        self.answer = int(model(**tokens).logits.argmax())
        self.query = self.gradients([(self.answer, arguments.query)])

    def sentences(self) -> Iterator[Row]:
        return read(self.arguments.sentences)

    def batches(self, title: str) -> Iterator[list[Row]]:
        bar = tqdm(self.sentences(), title, self.count, leave=False, unit="sentence", disable=None)
        return batched(bar, self.arguments.batch)

    def tensors(self, rows: list[Row]) -> dict[str, Tensor]:
        labels, texts = zip(*rows)
        batch = self.tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
        return {**batch, "labels": torch.tensor(labels)}

    def gradients(self, rows: list[Row]) -> batchrules.LazyGradients:
        return self.lazy(**self.tensors(rows))

    def show(self, scores: dict[int, float], form: str) -> None:
        names = self.model.config.id2label
        rows = {i: row for i, row in enumerate(self.sentences()) if i in scores}
        print(f"Query ({names[self.answer]}): {self.arguments.query}")
        for i, score in scores.items():
            print(f"{score:{form}}  {names[rows[i][0]]}  {rows[i][1]}")


def fitted(task: Task, folder: Path | None) -> ekfac.Curvature:
    path = folder and folder / f"{fingerprint(task.model, task.sentences())}.pt"
    if path and path.exists():
        try:
            return ekfac.Curvature(*torch.load(path))
        except (RuntimeError, EOFError, OSError, pickle.UnpicklingError):
            raise SystemExit(f"{path} is damaged. Delete it, and run again.") from None
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    sampled = batchrules.lazy_grad(task.model, sampled_loss, keep_factors=True)
    titles = iter(["Covariances", "Eigenvalues"])
    curvature = ekfac.fit(lambda: (sampled(**task.tensors(b)) for b in task.batches(next(titles))))
    if not curvature.bases:
        raise SystemExit("--layers: these modules have no linear layer")
    if path:
        with projection_store.whole_or_absent(path) as file:
            torch.save(tuple(curvature), file)
    return curvature


def by_influence(task: Task) -> None:
    arguments = task.arguments
    curvature = fitted(task, arguments.curvature)
    query = ekfac.preconditioned(task.query, curvature, arguments.damping)
    del curvature
    scores = (
        task.gradients(rows).select(query).dot(query)[:, 0] for rows in task.batches("Scores")
    )
    task.show(projection_store.ends(scores, arguments.top), "+.3e")


def by_projections(task: Task, folder: Path) -> None:
    arguments, count, query, dim = task.arguments, task.count, task.query, task.arguments.dim
    store = folder / f"{fingerprint(task.model, task.sentences())}-{dim}.npy"
    if not store.exists():
        folder.mkdir(parents=True, exist_ok=True)
        pieces = (task.gradients(rows).project(dim) for rows in task.batches("Projections"))
        projection_store.write(store, (count, dim), map(F.normalize, pieces))
    direction = F.normalize(query.project(dim))[0]
    task.show(projection_store.extremes(store, direction, arguments.top), "+.3f")

    def cosines(some: list[Row]) -> Tensor:
        own = task.gradients(some)
        return (own.gram(query)[:, 0] / own.norms() / query.norms()).nan_to_num()

    checked = {i * count // arguments.check for i in range(arguments.check)}
    if len(checked) > 1:
        rows = (row for i, row in enumerate(task.sentences()) if i in checked)
        exact = torch.cat(list(map(cosines, batched(rows, arguments.batch))))
        found = torch.tensor(projection_store.mapped(store)[sorted(checked)]) @ direction
        print(
            f"Against exact inner products, on {len(checked)} sentences spread over the set: rank "
            f"correlation {spearmanr(found, exact)[0]:.3f}, "
            f"largest error {(found - exact).abs().max():.3f}"
        )


if __name__ == "__main__":
    given = options()
    if given.projected:
        with tempfile.TemporaryDirectory() as scratch:
            by_projections(Task(given), given.store or Path(scratch))
    else:
        by_influence(Task(given))
