"""What a task's responses have in common: a small set of labels, or JSON of one shape."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from atom_hf.data.documents import clean
from atom_hf.data.examples import Example
from atom_hf.json_text import as_structure, write_json
from atom_hf.task_record import JsonSchema

JSON_SHARE = 0.99  # of the responses, so that a few broken ones do not hide a JSON task
SAMPLE = 200  # responses that show whether a source is one
LABEL_SAMPLE = 10_000  # and whether it is one of labels, which takes more
MOST_LABELS, LONGEST_LABEL = 1000, 100  # the latter in characters
MOST_KEYS = 64
# Of rows whose answer occurs only once. That share estimates how often a new row has an answer
# that was never seen (Good-Turing).
UNSEEN_SHARE = 0.05
TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def tidy_responses(examples: Iterator[Example], labels: Sequence[str] = ()) -> Iterator[Example]:
    """Strips a sheet's cells and gives each label one spelling, which is that of `labels` if it is
    there. In a source of JSON, spells it as a grammar will ask for it."""
    first = _opening(examples)
    rewrites = are_json([example.texts[-1] for example in first[:SAMPLE]])
    known = () if rewrites else (*_labels(first), *labels)
    spellings = {label_key(label): label for label in known}
    for example in chain(first, examples):
        *earlier, reply = example.messages
        text = reply["content"]
        if example.kind == "mapped":
            text = text.strip()
            text = spellings.setdefault(label_key(text), text) if spellings else text
        if rewrites and (value := as_structure(text)) is not None:
            spaced = example.kind == "completion" and text.startswith(" ")
            text = " " * spaced + clean(write_json(value))
        yield example._replace(messages=[*earlier, reply | {"content": text}])


def label_key(label: str) -> str:
    """The same for labels that differ only in letter case or white space."""
    return " ".join(label.casefold().split())


def shared_labels(sources: Iterable[Iterator[Example]]) -> tuple[str, ...]:
    """One spelling for each label of several sheets."""
    return _labels(chain.from_iterable(map(_opening, sources)))


def _labels(examples: Iterable[Example]) -> tuple[str, ...]:
    """The commonest spelling of each label, if a sheet's responses are labels."""
    cells = [example.texts[-1].strip() for example in examples if example.kind == "mapped"]
    if not infer_labels(list(map(label_key, cells))):
        return ()
    commonest = {label_key(cell): cell for cell, _ in reversed(Counter(cells).most_common())}
    return tuple(commonest.values())


def _opening(examples: Iterator[Example]) -> list[Example]:
    """Enough to show whether the responses are JSON, or labels."""
    first = list(islice(examples, SAMPLE))
    if all(item.kind == "mapped" and len(item.texts[-1]) <= LONGEST_LABEL for item in first):
        first += islice(examples, LABEL_SAMPLE - len(first))
    return first


def are_json(responses: Sequence[str]) -> bool:
    structures = sum(as_structure(text) is not None for text in responses)
    return structures > 0 and structures >= JSON_SHARE * len(responses)


def infer_labels(responses: Sequence[str]) -> list[str] | None:
    """The distinct responses, if they are short and a new row is all but sure to have one."""
    counts = Counter(responses)
    are_short = all(0 < len(text) <= LONGEST_LABEL and "\n" not in text.strip() for text in counts)
    is_closed = _is_closed(counts, len(responses))
    return sorted(counts) if 2 <= len(counts) <= MOST_LABELS and are_short and is_closed else None


def infer_schema(responses: Sequence[str]) -> JsonSchema | None:
    """If they are JSON: their type and, where objects draw on a closed set of keys, those keys."""
    if not are_json(responses):
        return None
    kinds, counts, rows = set(), Counter[str](), 0
    types: dict[str, set[str]] = defaultdict(set)
    for value in map(as_structure, responses):
        if value is not None:
            kinds.add(TYPES[type(value)])
        if isinstance(value, dict):
            rows += 1
            counts.update(value.keys())
            for key, item in value.items():
                types[key].add(TYPES[type(item)])
    if kinds != {"object"} or not (0 < len(counts) <= MOST_KEYS and _is_closed(counts, rows)):
        return {"type": sorted(kinds)}
    return {
        "type": "object",
        "properties": {key: {"type": sorted(names)} for key, names in types.items()},
        "required": [key for key, count in counts.items() if count == rows],
        "additionalProperties": False,
    }


def _is_closed(counts: Counter[str], rows: int) -> bool:
    return sum(count == 1 for count in counts.values()) <= UNSEEN_SHARE * rows
