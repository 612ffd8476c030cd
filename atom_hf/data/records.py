"""A source as a stream of tokenised records."""

from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, compress
from typing import NamedTuple

from atom_hf.data.answers import tidy_responses
from atom_hf.data.columns import FLAGS
from atom_hf.data.documents import Passage
from atom_hf.data.encoding import Encoder, Labelled
from atom_hf.data.examples import Example, read_examples
from atom_hf.data.holdout import Unit, read_parts
from atom_hf.data.rows import Report, listing
from atom_hf.data.sources import Source
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.prompts import LONGEST_TOKEN

BATCH_CHARACTERS = 2**18
DROPS = ("empty", "broken", "marked wrong", "too long", "excluded", "also in validation")


class Record(NamedTuple):
    """An example, a document, or a part of either."""

    ids: list[int]
    trained: list[int] | None  # as in `Labelled`
    closes: bool  # false for all parts but the last
    unit: Unit
    is_story: bool = False


@dataclass(frozen=True)
class Documents:
    """How to make records of plain text."""

    longest_part: int | None = None  # characters
    escaped: bool = False  # whether a special token's spelling stays text


@dataclass(frozen=True)
class Examples:
    """How to make records of prompts and responses."""

    max_length: int  # tokens
    labels: tuple[str, ...] = ()  # as the run's other sources spell them


def read_records(
    source: Source, encoder: Encoder, form: Documents | Examples, report: Report
) -> Iterator[Record]:
    """The usable records, up to the source's limits. `report` says what became of its rows."""
    counts = report.counts
    if isinstance(form, Examples):
        records = _example_records(source, encoder, form, report)
    else:
        records = _document_records(source, encoder, form, report)
    for record in records:
        if record is None or record.closes:
            counts["read"] += 1
        if record is None:
            counts["too long"] += 1
        else:
            counts["tokens"] += len(record.ids)
            yield record
        if counts["read"] == source.records or (
            source.tokens and counts["tokens"] >= source.tokens
        ):
            break
    if not counts["tokens"]:
        raise AtomError(f"{source.path} has no usable {_advice(report, form)}")


def _document_records(
    source: Source, encoder: Encoder, form: Documents, report: Report
) -> Iterator[Record | None]:
    def encode(parts: list[tuple[Passage, Unit]]) -> list[Record]:
        passages = [passage for passage, _ in parts]
        if form.escaped:
            passages = [part._replace(text=encoder.escape(part.text)) for part in passages]
        encoded = zip(parts, encoder.passages(passages), strict=True)
        return [Record(ids, None, part.closes, unit) for (part, unit), (ids, _) in encoded]

    parts = read_parts(source, form.longest_part, report)
    return _pipelined(parts, lambda part: len(part[0].text), encode)


def _example_records(
    source: Source, encoder: Encoder, form: Examples, report: Report
) -> Iterator[Record | None]:
    """None stands for an example that is too long."""
    max_length = form.max_length

    def characters(example: Example) -> int:
        return sum(map(len, example.texts))

    def encode(examples: list[Example]) -> list[tuple[Example, list[Labelled]]]:
        may_fit = [characters(example) <= max_length * LONGEST_TOKEN for example in examples]
        encoded = iter(encoder.examples(list(compress(examples, may_fit)), max_length))
        return [
            (item, next(encoded) if fits else [])
            for item, fits in zip(examples, may_fit, strict=True)
        ]

    examples = read_examples(source, report)
    if encoder.tidies:
        examples = tidy_responses(examples, form.labels)
    for example, sequences in _pipelined(examples, characters, encode):
        if not sequences:
            yield None
            continue
        report.counts[example.kind] += 1
        if example.texts[-1].rstrip().endswith(encoder.tokenizer.eos_token):
            report.counts["spelled end token"] += 1
        unit = Unit.of(example.subject)
        if example.kind != "story":  # which weighs the same here as it did in pre-training
            unit = unit._replace(size=len("".join(example.texts).encode()))
        for sequence in sequences:
            yield Record(
                sequence.ids,
                sequence.trained,
                sequence is sequences[-1],
                unit,
                example.kind == "story",
            )


def _pipelined[T, U](
    items: Iterator[T], size: Callable[[T], int], encode: Callable[[list[T]], list[U]]
) -> Iterator[U]:
    """Reading and writing go on while the tokenizer, which frees the GIL, does the next batch."""
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(encode, [])
        for batch in chain(_batches(items, size), [[]]):
            finished, pending = pending, pool.submit(encode, batch)
            yield from finished.result()


def _batches[T](items: Iterator[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    batch: list[T] = []
    total, limit = 0, 2**14  # small at first, so that a small budget reads little
    for item in items:
        batch.append(item)
        if (total := total + size(item) + 64) >= limit:
            yield batch
            batch, total, limit = [], 0, min(2 * limit, BATCH_CHARACTERS)
    yield batch


def dropped(counts: Counter[str], form: Documents | Examples) -> str:
    limit = f" (over {form.max_length} tokens)" if isinstance(form, Examples) else ""
    reasons = [why for why in DROPS if counts[why]]
    return ", ".join(f"{counts[why]:,} {why}{limit * (why == 'too long')}" for why in reasons)


def _advice(report: Report, form: Documents | Examples) -> str:
    counts, unit = report.counts, "example" if isinstance(form, Examples) else "text"
    problem = f"{unit}: {dropped(counts, form) or 'it is empty'}."
    if counts["too long"]:
        return f"{problem} Shorten them, or raise --sequence_length if the model allows."
    if not counts["broken"]:
        return problem
    if report.columns:
        return (
            f"example. Its columns are {listing(report.columns)}. Name the two to train on with "
            f"{FLAGS}. For plain text, use pretrain."
        )
    return f"{problem} Raw text needs a Story: line in each record. For plain text, use pretrain."
