"""Shows a few records as the model will see them."""

import logging
from itertools import groupby, islice
from operator import itemgetter

from atom_hf.data.encoding import Encoder
from atom_hf.data.records import Documents, Examples, dropped, read_records
from atom_hf.data.rows import Report
from atom_hf.data.sources import Source

logger = logging.getLogger(__name__)

RECORDS = 3


def preview(source: Source, encoder: Encoder, form: Documents | Examples) -> str:
    """The first records of a source, decoded, with the trained tokens between [[ and ]]."""
    blocks, report = [], Report()
    for ids, trained, *_ in islice(read_records(source, encoder, form, report), RECORDS):
        flags = list(map(bool, trained or [True] * len(ids)))
        block = f"--- {len(ids)} tokens, {sum(flags)} trained ---\n"
        for marked, pairs in groupby(zip(ids, flags, strict=True), itemgetter(1)):
            text = encoder.tokenizer.decode([token for token, _ in pairs])
            block += f"[[{text}]]" if marked else text
        blocks.append(block)
    drops = dropped(report.counts, form)
    logger.info(f"{source.path}: {report}{drops and f'; so far dropped {drops}'}")
    return "\n".join(blocks)
