"""Data attribution: ranks training sentences by how alike their gradients are to a query's.

A gradient step on a sentence near the top would strengthen the model's answer to the query, and
one on a sentence near the bottom would weaken it.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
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


def read(path: Path) -> list[tuple[int, str]]:
    rows = [line.partition("\t") for line in path.read_text().splitlines() if line.strip()]
    if not rows or any(label not in ("0", "1") for label, _, _ in rows):
        raise SystemExit(f"{path}: each line must be 0 or 1, a tab and a sentence")
    return [(int(label), text) for label, _, text in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default="A long, slow and boring film.")
    parser.add_argument("--sentences", type=Path, help="lines of: 0 or 1, a tab, a sentence")
    parser.add_argument("--batch", type=int, default=4)
    arguments = parser.parse_args()
    sentences = read(arguments.sentences) if arguments.sentences else SENTENCES

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL).eval()
    # The last block and the head: 31 MB of gradients a sentence, where the whole model has 268.
    model.distilbert.requires_grad_(False).transformer.layer[-1].requires_grad_(True)
    gradients_of = batchrules.per_sample_grad(
        model, lambda model, **batch: model(**batch).loss, strict=True
    )

    def directions(rows: list[tuple[int, str]]) -> Tensor:
        labels, texts = zip(*rows)
        batch = tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
        gradients = gradients_of(**batch, labels=torch.tensor(labels))
        return F.normalize(torch.cat([g.flatten(1) for g in gradients.values()], dim=1))

    tokens = tokenizer(arguments.query, truncation=True, return_tensors="pt")
    answer = int(model(**tokens).logits.argmax())
    query = directions([(answer, arguments.query)])[0]
    scores = []
    for start in tqdm(range(0, len(sentences), arguments.batch), unit="batch", leave=False):
        scores += (directions(sentences[start : start + arguments.batch]) @ query).tolist()

    names = model.config.id2label
    print(f"Query ({names[answer]}): {arguments.query}")
    for score, (label, text) in sorted(zip(scores, sentences), reverse=True):
        print(f"{score:+.3f}  {names[label]}  {text}")


if __name__ == "__main__":
    main()
