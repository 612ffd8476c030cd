"""The result of `eval task`, for a person to read."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from atom_hf.cli.console import table

if TYPE_CHECKING:
    from atom_hf.evaluation.task import Mistake, TaskResult

WIDTH = 200  # characters of a cell that are shown


def task_report(result: TaskResult) -> str:
    parts = [table(["Measure", f"Of {result.rows:,} rows"], list(_measures(result)))]
    if result.coverage:
        rows = [
            [f"{point.threshold:g}", f"{point.answered:.1%}", _share(point.accuracy)]
            for point in result.coverage
        ]
        parts.append(table(["Threshold", "Answered", "Accuracy"], rows))
    if result.confusions:
        rows = [
            [_shown(item.expected), _shown(item.answer), f"{item.rows:,}"]
            for item in result.confusions
        ]
        parts.append(table(["Expected", "Answer", "Rows"], rows))
    if result.fields:
        rows = [
            [_shown(name), f"{item.rows:,}", *map(_share, (item.precision, item.recall, item.f1))]
            for name, item in result.fields.items()
        ]
        parts.append(table(["Field", "Rows", "Precision", "Recall", "F1"], rows))
    if result.mistakes:
        parts += ["Some wrong rows:", *map(_mistake, result.mistakes)]
    return "\n\n".join(parts)


def _measures(result: TaskResult) -> Iterator[tuple[str, str]]:
    low, high = result.accuracy_interval
    yield "Accuracy", f"{result.accuracy:.1%} [{low:.1%}, {high:.1%}]"
    for name, share in (("Macro F1", result.macro_f1), ("Valid JSON", result.validity)):
        if share is not None:
            yield name, _share(share)
    if result.unanswered:
        yield "No answer", f"{result.unanswered:,}"
    if paired := result.baseline:
        yield "Baseline", _share(paired.accuracy)
        ends = ", ".join(f"{end:+.1%}" for end in paired.change_interval or ())
        yield "Change", f"{paired.change:+.1%}{ends and f' [{ends}]'}"
        yield "Gained, lost", f"{paired.gained:,}, {paired.lost:,} (p = {paired.p_value:.2g})"


def _mistake(item: Mistake) -> str:
    answer = f"(none) {item.error}" if item.answer is None else _shown(item.answer)
    return (
        f"{item.where}\n  prompt:   {_shown(item.prompt)}\n"
        f"  expected: {_shown(item.expected)}\n  answer:   {answer}"
    )


def _share(value: float | None) -> str:
    return "" if value is None else f"{value:.1%}"


def _shown(text: str) -> str:
    """On one line, and with nothing that a terminal would obey."""
    plain = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text[:WIDTH])
    return plain + "..." * (len(text) > WIDTH)
