"""Scores a task's answers against the expected ones. None stands for no answer."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from atom_hf.json_text import as_structure

THRESHOLDS = (0.0, 0.5, 0.7, 0.9, 0.99)
CONFUSIONS = 10


@dataclass(frozen=True)
class Confusion:
    expected: str
    answer: str
    rows: int


@dataclass(frozen=True)
class Coverage:
    """A point of the risk-coverage curve."""

    threshold: float
    answered: float  # the share of rows whose label has at least that probability
    accuracy: float | None  # among those


@dataclass(frozen=True)
class FieldScore:
    rows: int  # that should have the field
    precision: float
    recall: float
    f1: float


def is_right(answer: str | None, expected: str) -> bool:
    """Equal but for white space at the ends or, in JSON, for spelling and the order of keys."""
    if answer is None:
        return False
    if (value := as_structure(expected)) is None:
        return answer.strip() == expected.strip()
    return _canonical(as_structure(answer)) == _canonical(value)


def macro_f1(answers: Sequence[str | None], expected: Sequence[str]) -> float:
    """Over the labels that are expected or given, as scikit-learn has it."""
    hits = Counter(
        label for answer, label in zip(answers, expected, strict=True) if answer == label
    )
    uses = Counter(expected) + Counter(answer for answer in answers if answer is not None)
    return sum(2 * hits[label] / count for label, count in uses.items()) / len(uses)


def confusions(answers: Sequence[str | None], expected: Sequence[str]) -> list[Confusion]:
    pairs = zip(expected, answers, strict=True)
    wrong = Counter((label, answer) for label, answer in pairs if answer and answer != label)
    return [Confusion(*pair, rows) for pair, rows in wrong.most_common(CONFUSIONS)]


def coverage(right: np.ndarray, confidence: np.ndarray) -> list[Coverage]:
    """`confidence` is the probability of each row's label, or NaN where there is none."""
    kept = [confidence >= threshold for threshold in THRESHOLDS]
    return [
        Coverage(threshold, float(rows.mean()), float(right[rows].mean()) if rows.any() else None)
        for threshold, rows in zip(THRESHOLDS, kept, strict=True)
    ]


def field_scores(answers: Sequence[str | None], expected: Sequence[str]) -> dict[str, FieldScore]:
    """A field is right if it has the same value. Nested ones are named by their path."""
    hits, given, wanted = Counter[str](), Counter[str](), Counter[str]()
    for answer, reference in zip(answers, expected, strict=True):
        ours, theirs = (dict(_fields(as_structure(text or ""))) for text in (answer, reference))
        given.update(ours.keys())
        wanted.update(theirs.keys())
        hits.update(name for name, _ in ours.items() & theirs.items())
    return {
        name: FieldScore(
            rows=wanted[name],
            precision=hits[name] / max(1, given[name]),
            recall=hits[name] / max(1, wanted[name]),
            f1=2 * hits[name] / uses,
        )
        for name, uses in sorted((wanted + given).items(), key=lambda item: -wanted[item[0]])
    }


def _fields(value: object, path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _fields(item, f"{path}.{key}" if path else key)
    elif path:
        yield path, _canonical(value)


def _canonical(value: object) -> str:
    """Text, since in Python True == 1. As in JSON Schema, 1.0 is 1."""
    plain = json.loads(
        json.dumps(value), parse_float=lambda text: int(n) if (n := float(text)).is_integer() else n
    )
    return json.dumps(plain, sort_keys=True)
