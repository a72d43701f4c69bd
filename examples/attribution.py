"""Data attribution: ranks training sentences by how alike their gradients are to a query's.

A gradient step on a sentence near the top would strengthen the model's answer to the query, and
one on a sentence near the bottom would weaken it. The score is the cosine of the two gradients of
the whole model, estimated from random projections. With --store, the set is projected only once.
"""

import argparse
import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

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
    """It names the store, so that none is used with other weights or sentences than its own."""
    digest = hashlib.sha256()
    for name, tensor in model.state_dict().items():
        digest.update(name.encode() + tensor.numpy().tobytes())
    for row in rows:
        digest.update(repr(row).encode())
    return digest.hexdigest()[:16]


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default="A long, slow and boring film.")
    parser.add_argument("--sentences", type=Path, help="lines of: 0 or 1, a tab, a sentence")
    parser.add_argument("--model", default=MODEL, help="a classifier's name or folder")
    parser.add_argument("--store", type=Path, help="keep the projections in this folder")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--dim", type=int, default=4096, help="numbers stored for a sentence")
    parser.add_argument("--top", type=int, default=10, help="sentences shown at each end")
    parser.add_argument("--check", type=int, default=32, help="sentences also scored exactly")
    arguments = parser.parse_args()
    if min(arguments.batch, arguments.dim, arguments.top) < 1 or arguments.check < 0:
        parser.error("--batch, --dim and --top must be positive, and --check not negative")
    return arguments


def main(arguments: argparse.Namespace, folder: Path) -> None:
    sentences, dim = lambda: read(arguments.sentences), arguments.dim
    if not (count := sum(1 for _ in sentences())):
        raise SystemExit(f"{arguments.sentences} has no sentences")
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForSequenceClassification.from_pretrained(arguments.model).float().eval()
    lazy = batchrules.lazy_grad(model, lambda model, **batch: model(**batch).loss)

    def gradients(rows: list[Row]) -> Any:
        labels, texts = zip(*rows)
        batch = tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
        return lazy(**batch, labels=torch.tensor(labels))

    store = folder / f"{fingerprint(model, sentences())}-{dim}.npy"
    if not store.exists():
        folder.mkdir(parents=True, exist_ok=True)
        bar = tqdm(sentences(), total=count, unit="sentence", leave=False, disable=None)
        pieces = (gradients(rows).project(dim) for rows in batched(bar, arguments.batch))
        projection_store.write(store, (count, dim), map(F.normalize, pieces))

    tokens = tokenizer(arguments.query, truncation=True, return_tensors="pt")
    answer, names = int(model(**tokens).logits.argmax()), model.config.id2label
    query = gradients([(answer, arguments.query)])
    direction = F.normalize(query.project(dim))[0]
    scores = projection_store.extremes(store, direction, arguments.top)
    checked = sorted({i * count // arguments.check for i in range(arguments.check)})
    wanted = {*scores, *checked}
    rows = {i: row for i, row in enumerate(sentences()) if i in wanted}
    print(f"Query ({names[answer]}): {arguments.query}")
    for i, score in scores.items():
        print(f"{score:+.3f}  {names[rows[i][0]]}  {rows[i][1]}")

    def cosines(some: list[Row]) -> Tensor:
        own = gradients(some)
        return (own.gram(query)[:, 0] / own.norms() / query.norms()).nan_to_num()

    if len(checked) > 1:
        exact = torch.cat(
            list(map(cosines, batched(map(rows.__getitem__, checked), arguments.batch)))
        )
        found = torch.tensor(projection_store.mapped(store)[checked]) @ direction
        print(
            f"Against exact inner products, on {len(checked)} sentences spread over the set: rank "
            f"correlation {spearmanr(found, exact)[0]:.3f}, "
            f"largest error {(found - exact).abs().max():.3f}"
        )


if __name__ == "__main__":
    given = options()
    with tempfile.TemporaryDirectory() as scratch:
        main(given, given.store or Path(scratch))
