"""`atom-hf annotate`."""

import json
import logging
import random
from argparse import Namespace
from collections import Counter
from pathlib import Path

from atom_hf.cli.options import Commands, add_command, add_data, sources
from atom_hf.data.documents import read_passages
from atom_hf.data.rows import Report
from atom_hf.files import new_file
from atom_hf.modeling.errors import AtomError
from atom_hf.stories.annotation import annotate
from atom_hf.validation import count

logger = logging.getLogger(__name__)


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "annotate", "turn plain stories into SFT data", _annotate)
    add_data(parser, required=True)
    parser.add_argument("--output", type=Path, required=True, help="a new .jsonl file")
    summary = "how many words to draw; each number makes one example per story (default: 3)"
    parser.add_argument("--words", type=count, nargs="+", default=[3], help=summary)
    parser.add_argument("--seed", type=int, default=0)


def _annotate(options: Namespace) -> None:
    if options.output.suffix.lower() != ".jsonl":
        raise AtomError(
            f"--output is written as JSON lines, so name it {options.output.stem}.jsonl."
        )
    rng, skipped, written = random.Random(options.seed), Counter[str](), 0
    with new_file(options.output) as staging, staging.open("w", encoding="utf-8") as file:
        for source in sources(options):
            report = Report(counts=skipped)
            for story, opens, closes in read_passages(source, report):
                if not (opens and closes):
                    skipped["too long to be one story"] += closes
                    continue
                for row in (annotate(story, rng, words) for words in options.words):
                    if row:
                        print(json.dumps(row, ensure_ascii=False), file=file)
                    written += bool(row)
                    skipped["with too few words"] += not row
            logger.info(f"{source.path}: {report}")
        reasons = ", ".join(f"{number:,} {why}" for why, number in (+skipped).items())
        if not written:
            raise AtomError(
                f"The data has no usable story ({reasons or 'it is empty'}). Give each story a "
                "file or a row of its own, put <|endoftext|> between them, or pass --sample_by."
            )
    logger.info(
        f"Wrote {written:,} examples to {options.output}{reasons and f'; skipped {reasons}'}."
    )
