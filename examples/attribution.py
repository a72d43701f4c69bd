"""Data attribution: ranks training sentences by their influence on the answer to each query.

More weight on a sentence near the top would strengthen the model's answer, and more on one near the
bottom would weaken it. The score is an influence function, with EK-FAC for the curvature of all
linear layers, refined by conjugate gradients. Under each sentence stand the tokens with the largest
shares of its score. The set is read a batch at a time: twice to fit, once for each step of
refinement, and once to score. Each query holds about six copies of the chosen layers' weights.
"""

import argparse
import hashlib
import math
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import ekfac
import projection_store
import sentence_files
import torch
import torch.nn.functional as F
from scipy.stats import spearmanr
from sentence_files import Row
from torch import Tensor, nn
from tqdm import tqdm
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import batchrules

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
    parser.add_argument(
        "queries",
        nargs="*",
        default=["A long, slow and boring film."],
        help="sentences. A tab separates the two of a pair",
    )
    parser.add_argument(
        "--sentences",
        type=Path,
        help="a CSV or TSV file with a header, such as GLUE's, or lines of label, tab, sentence",
    )
    parser.add_argument(
        "--columns",
        nargs="+",
        help="the header's names for one or two texts, and then for the label",
    )
    parser.add_argument("--model", default=MODEL, help="a classifier's name or folder")
    parser.add_argument("--layers", nargs="+", default=[""], help="modules' paths (default: all)")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--top", type=int, default=10, help="sentences shown at each end")
    group = parser.add_argument_group("EK-FAC")
    group.add_argument("--curvature", type=Path, help="keep the fit in this folder")
    group.add_argument("--damping", type=float, help="a share of the mean eigenvalue (0.1)")
    group.add_argument("--refine", type=int, help="steps of conjugate gradients, or 0 for none (3)")
    group.add_argument("--tokens", type=int, help="tokens shown for a sentence (3)")
    group = parser.add_argument_group(
        "projections", "With any of these, the score is the cosine of two projected gradients."
    )
    group.add_argument("--store", type=Path, help="keep the projections in this folder")
    group.add_argument("--dim", type=int, help="numbers stored for a sentence (4096)")
    group.add_argument("--check", type=int, help="sentences also scored exactly (32)")
    arguments = parser.parse_args()
    given = {name for name, value in vars(arguments).items() if value is not None}
    arguments.projected = bool(given & {"store", "dim", "check"})
    if arguments.projected and given & {"curvature", "damping", "refine", "tokens"}:
        parser.error("the options of EK-FAC do not go with --store, --dim or --check")
    if not all(query.strip() for query in arguments.queries):
        parser.error("a query is empty")
    if arguments.columns and len(arguments.columns) not in (2, 3):
        parser.error("--columns takes the names of one or two texts, and then that of the label")
    defaults = {"damping": 0.1, "refine": 3, "tokens": 3, "dim": 4096, "check": 32}
    vars(arguments).update({name: defaults[name] for name in defaults.keys() - given})
    sizes = arguments.damping, arguments.batch, arguments.dim, arguments.top
    if not all(0 < size < math.inf for size in sizes):
        parser.error("--damping, --batch, --dim and --top must be positive")
    if min(arguments.check, arguments.refine, arguments.tokens) < 0:
        parser.error("--check, --refine and --tokens must not be negative")
    return arguments


def labelled_loss(model: nn.Module, **batch: Tensor) -> Tensor:
    return model(**batch).loss


def fisher_rows(model: nn.Module, labels: Tensor, **batch: Tensor) -> Tensor:
    """A number for each class. The squares of their gradients add up to the Fisher matrix.

    That is the matrix of the model's own answers, and not of the labels.
    """
    logs: Tensor = model(**batch).logits.log_softmax(1)
    return logs * (logs.detach() / 2).exp()


class Task:
    """A model, a training set and some queries."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        model = AutoModelForSequenceClassification.from_pretrained(arguments.model)
        self.model, self.classes = model.float().eval().requires_grad_(False), model.config.id2label
        self.count = sum(1 for _ in self.sentences())
        if not self.count:
            raise SystemExit(f"{arguments.sentences} has no sentences")
        for path in arguments.layers:
            try:
                model.get_submodule(path).requires_grad_()
            except AttributeError as error:
                raise SystemExit(f"--layers: {error}") from None
        self.lazy = batchrules.lazy_grad(model, labelled_loss)
        self.kept = batchrules.lazy_grad(model, labelled_loss, keep_factors=True)
        answers = model(**self.tokens(arguments.queries)).logits.argmax(1).tolist()
        self.queries: list[Row] = list(zip(answers, arguments.queries))

    def sentences(self) -> Iterator[Row]:
        if self.arguments.sentences is None:
            return iter(SENTENCES)
        return sentence_files.read(self.arguments.sentences, self.classes, self.arguments.columns)

    def batches(self, title: str) -> Iterator[list[Row]]:
        bar = tqdm(self.sentences(), title, self.count, leave=False, unit="sentence", disable=None)
        return batched(bar, self.arguments.batch)

    def tokens(self, texts: Iterable[str]) -> dict[str, Tensor]:
        inputs = [tuple(text.split("\t", 1)) if "\t" in text else text for text in texts]
        return dict(self.tokenizer(inputs, padding=True, truncation=True, return_tensors="pt"))

    def tensors(self, rows: list[Row]) -> dict[str, Tensor]:
        labels, texts = zip(*rows)
        return {**self.tokens(texts), "labels": torch.tensor(labels)}

    def gradients(self, rows: list[Row]) -> batchrules.LazyGradients:
        return self.lazy(**self.tensors(rows))

    def fisher(self, title: str, keep_factors: bool) -> ekfac.Pass:
        rows_of = batchrules.lazy_jacobian(self.model, fisher_rows, keep_factors=keep_factors)
        return lambda: (rows_of(**self.tensors(rows)) for rows in self.batches(title))

    def show(
        self, query: Row, scores: dict[int, float], form: str, solved: ekfac.Vectors | None = None
    ) -> None:
        rows = {i: row for i, row in enumerate(self.sentences()) if i in scores}
        print(f"Query ({self.classes[query[0]]}): {query[1]}")
        for i, score in scores.items():
            print(f"{score:{form}}  {self.classes[rows[i][0]]}  {rows[i][1]}")
            if solved and (tokens := self.tokens_that_matter(rows[i], solved)):
                print(
                    "    tokens: " + ", ".join(f"{token} {share:+.1e}" for token, share in tokens)
                )

    def tokens_that_matter(self, row: Row, solved: ekfac.Vectors) -> list[tuple[str, float]]:
        """The words of a sentence with the largest shares of its score, for one query."""
        batch = self.tensors([row])
        ids, gradients = batch["input_ids"][0], self.kept(**batch)
        shares = torch.zeros(len(ids))
        for name, vector in solved.items():
            # A layer that sees other positions, as the head does with one, has no share in words.
            with suppress(ValueError):
                found = gradients.select(name).dot({name: vector}, by_token=True)[0, :, 0]
                shares += found if len(found) == len(ids) else 0
        marks = set(self.tokenizer.all_special_ids) - {self.tokenizer.unk_token_id}
        pairs = [
            (i, share)
            for i, share in zip(ids.tolist(), shares.tolist())
            if share and i not in marks
        ]
        pairs.sort(key=lambda pair: -abs(pair[1]))
        return [
            (str(self.tokenizer.decode([i])).strip(), share)
            for i, share in pairs[: self.arguments.tokens]
        ]


def fitted(task: Task, folder: Path | None) -> ekfac.Curvature:
    path = folder and folder / f"{fingerprint(task.model, task.sentences())}.pt"
    if path and path.exists():
        try:
            return ekfac.Curvature(*torch.load(path))
        except (RuntimeError, EOFError, OSError, pickle.UnpicklingError):
            raise SystemExit(f"{path} is damaged. Delete it, and run again.") from None
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    curvature = ekfac.fit(task.fisher("Fitting", keep_factors=True), task.count)
    if not curvature.bases:
        raise SystemExit("--layers: these modules have no linear layer")
    if path:
        with projection_store.whole_or_absent(path) as file:
            torch.save(tuple(curvature), file)
    return curvature


def by_influence(task: Task) -> None:
    arguments = task.arguments
    curvature = fitted(task, arguments.curvature)
    queries = task.gradients(task.queries).select(curvature.bases).dense()
    fisher = task.fisher("Refining", keep_factors=False)
    solved = ekfac.refined(
        queries, curvature, arguments.damping, fisher, task.count, arguments.refine
    )
    del curvature, queries
    scores = [task.gradients(rows).select(solved).dot(solved) for rows in task.batches("Scores")]
    for i, (query, own) in enumerate(zip(task.queries, torch.cat(scores).T)):
        vectors = {name: each[i : i + 1] for name, each in solved.items() if arguments.tokens}
        task.show(query, projection_store.ends([own], arguments.top), "+.3e", vectors)


def by_projections(task: Task, folder: Path) -> None:
    arguments, count, dim = task.arguments, task.count, task.arguments.dim
    store = folder / f"{fingerprint(task.model, task.sentences())}-{dim}.npy"
    if not store.exists():
        folder.mkdir(parents=True, exist_ok=True)
        pieces = (task.gradients(rows).project(dim) for rows in task.batches("Projections"))
        projection_store.write(store, (count, dim), map(F.normalize, pieces))
    queries = task.gradients(task.queries)
    directions = F.normalize(queries.project(dim))
    for query, direction in zip(task.queries, directions):
        task.show(query, projection_store.extremes(store, direction, arguments.top), "+.3f")

    def cosines(some: list[Row]) -> Tensor:
        own = task.gradients(some)
        return (own.gram(queries) / own.norms()[:, None] / queries.norms()).nan_to_num()

    checked = {i * count // arguments.check for i in range(arguments.check)}
    if len(checked) > 1:
        rows = (row for i, row in enumerate(task.sentences()) if i in checked)
        exact = torch.cat(list(map(cosines, batched(rows, arguments.batch)))).flatten()
        found = (
            torch.tensor(projection_store.mapped(store)[sorted(checked)]) @ directions.T
        ).flatten()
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
