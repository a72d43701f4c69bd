"""Labelled sentences from a CSV or TSV file. It is read a line at a time."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TextIO

Row = tuple[int, str]  # A class and a sentence. A tab separates the two sentences of a pair.

# The columns of GLUE's tasks. Pairs come first, since QNLI has a column "sentence" too.
_TEXTS = [
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("premise", "hypothesis"),
    ("#1 string", "#2 string"),
    ("sentence",),
    ("text",),
]
_LABELS = "label", "gold_label", "is_duplicate", "quality"
# GLUE's TSV files have bare quotation marks. A spreadsheet doubles them, and quotes such a field.
_QUOTED = re.compile(r'"((?:[^"]*"")+[^"]*)"')


def read(path: Path, classes: Mapping[int, str], columns: Sequence[str] | None) -> Iterator[Row]:
    """A label is a class's number or name. `columns` names those of the texts, then the label's."""
    known = {name.casefold(): i for i, name in classes.items()}
    # pandas writes 1.0 for 1 in a column that has had gaps.
    known |= {text: i for i in classes for text in (str(i), str(float(i)))}
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            for place, (*texts, label) in _fields(path, file, columns):
                if label.casefold() not in known:
                    numbers, names = " or ".join(map(str, classes)), " or ".join(classes.values())
                    raise SystemExit(
                        f"{place}: expected {numbers}, or {names}, as the label, not {label!r}"
                    )
                if not all(texts):
                    raise SystemExit(f"{place}: the sentence is empty")
                yield known[label.casefold()], "\t".join(texts)
    except OSError as error:
        raise SystemExit(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise SystemExit(f"{path} is not UTF-8 text: {error.reason}. Save it as UTF-8.") from None


def _fields(
    path: Path, file: TextIO, columns: Sequence[str] | None
) -> Iterator[tuple[str, list[str]]]:
    """For each record: its file and line, and its texts followed by its label."""
    skipped, first = next((pair for pair in enumerate(file) if pair[1].strip(" \t,;\r\n")), (0, ""))
    delimiter = "\t" if "\t" in first else max(",;", key=first.count)
    is_bare = delimiter == "\t" and not first.startswith('"')
    # A spreadsheet also quotes a sentence that holds a tab or a line break.
    is_bare = is_bare and (_is_even(path, bare=True) or not _is_even(path, bare=False))
    reader = csv.reader(
        chain([first], file),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if is_bare else csv.QUOTE_MINIMAL,
        skipinitialspace=delimiter != "\t",
        strict=True,
    )
    place = lambda: f"{path}:{skipped + reader.line_num}"

    def cleaned(field: str) -> str:
        if is_bare and (quoted := _QUOTED.fullmatch(field)):
            field = quoted[1].replace('""', '"')
        return re.sub(r"[\t\r\n]+", " ", field).strip()

    records: Iterator[list[str]]
    records = (fields for record in reader if any(fields := list(map(cleaned, record))))
    try:
        if not (header := next(records, None)):
            return
        if not columns and len(header) == 2 and header[0].isdigit():  # It has no header.
            records, places = chain([header], records), [1, 0]
        else:
            places = _places(header, columns, place())
        for fields in records:
            if len(fields) <= max(places) or any(fields[len(header) :]):
                raise SystemExit(f"{place()}: expected {len(header)} fields, not {len(fields)}")
            yield place(), [fields[i] for i in places]
    except csv.Error as error:
        raise SystemExit(f"{place()}: {error}") from None


def _is_even(path: Path, bare: bool) -> bool:
    """Whether all records of a TSV file have equally many fields, when it is read in this way."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        records = csv.reader(
            file, delimiter="\t", quoting=csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL, strict=True
        )
        try:
            return len({len(record) for record in records if any(record)}) < 2
        except csv.Error:
            return False


def _places(header: list[str], columns: Sequence[str] | None, place: str) -> list[int]:
    names = [name.casefold() for name in header]
    usual = [(*texts, label) for texts in _TEXTS for label in _LABELS]
    for wanted in [[name.casefold() for name in columns]] if columns else usual:
        if twice := [name for name in wanted if names.count(name) > 1]:
            raise SystemExit(f"{place}: the header has the column {twice[0]!r} twice")
        if all(name in names for name in wanted):
            return list(map(names.index, wanted))
    expected = " and ".join(columns or ("sentence", "label"))
    raise SystemExit(
        f"{place}: expected a header with the columns {expected}, but the first line has {header}. "
        "Name others with --columns."
    )
