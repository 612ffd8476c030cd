"""Writes a file of annotated stories to train on."""

import json
import logging
import random
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile

from atom_hf.data.documents import SEPARATOR, read_passages
from atom_hf.data.rows import Report
from atom_hf.data.sources import Source
from atom_hf.files import new_file
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.prompts import story_prompt
from atom_hf.stories.annotation import Annotated, annotate, tidied

logger = logging.getLogger(__name__)


def write_examples(sources: list[Source], output: Path, words: Sequence[int], seed: int) -> None:
    """One example per story for each number of `words`: as rows, or as text to pre-train on."""
    if not (spell := {".jsonl": _as_row, ".txt": _as_document}.get(output.suffix.lower())):
        raise AtomError(
            f"Name --output {output.stem}.jsonl for sft, or {output.stem}.txt for pretrain."
        )
    if min(words) < 0:
        raise AtomError(f"--words must be 0 or more, not {min(words)}.")
    rng, skipped, written = random.Random(seed), Counter[str](), 0
    with new_file(output) as staging, ExitStack() as stack:
        # A pass over the stories for each count. Side by side, a story's copies would share a
        # window of pre-training, which teaches a model to copy.
        passes = [stack.enter_context(TemporaryFile(dir=staging.parent)) for _ in words]
        for story in _whole_stories(sources, skipped):
            examples = annotate(story, rng, sorted(words))  # so only the last can be missing
            for part, example in zip(passes, examples, strict=False):
                part.write(spell(example).encode())
            written += len(examples)
            skipped["with too few words"] += len(words) - len(examples)
        reasons = ", ".join(f"{number:,} {why}" for why, number in (+skipped).items())
        if not written:
            raise AtomError(
                f"The data has no usable story ({reasons or 'it is empty'}). Give each story a "
                f"file or a row of its own, put {SEPARATOR} between them, or pass --sample_by."
            )
        with staging.open("wb") as file:
            for part in passes:
                part.seek(0)
                shutil.copyfileobj(part, file)
    logger.info(f"Wrote {written:,} examples to {output}{reasons and f'; skipped {reasons}'}.")


def _whole_stories(sources: list[Source], skipped: Counter[str]) -> Iterator[str]:
    for source in sources:
        report = Report(counts=skipped)
        for text, opens, closes in read_passages(source, report):
            if not (opens and closes):
                skipped["too long to be one story"] += closes
            elif story := tidied(text):
                yield story
            else:
                skipped["cut off in mid-sentence"] += 1
        logger.info(f"{source.path}: {report}")


def _as_row(example: Annotated) -> str:
    return json.dumps(example._asdict(), ensure_ascii=False) + "\n"


def _as_document(example: Annotated) -> str:
    """A story that is asked for no words has no prompt, so the model also learns plain text."""
    words, features, sentence, story = example
    prompt = story_prompt(words, features, sentence=sentence) if words else ""
    return f"{prompt}{story}\n{SEPARATOR}\n"
