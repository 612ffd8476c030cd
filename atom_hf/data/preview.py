"""Shows a few records as the model will see them."""

from collections import Counter
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

from atom_hf.data.sources import Source
from atom_hf.data.store import labelled_records
from atom_hf.modeling.errors import AtomError

RECORDS = 3


def preview(source: Source, tokenizer: Any, example_limit: int | None) -> str:
    """The first records of a source, decoded, with the trained tokens between [[ and ]]."""
    blocks = []
    counts: Counter[str] = Counter()
    records = labelled_records(source, tokenizer, example_limit, counts)
    for ids, trained, *_ in islice(records, RECORDS):
        flags = list(map(bool, trained or [True] * len(ids)))
        block = f"--- {len(ids)} tokens, {sum(flags)} trained ---\n"
        for marked, pairs in groupby(zip(ids, flags, strict=True), itemgetter(1)):
            text = tokenizer.decode([token for token, _ in pairs])
            block += f"[[{text}]]" if marked else text
        blocks.append(block)
    if not blocks:
        raise AtomError(f"{source.path} has no usable record (counted: {dict(counts)}).")
    return "\n".join(blocks)
