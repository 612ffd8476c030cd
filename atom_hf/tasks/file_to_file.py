"""Gives each row of a file a response, in bounded memory, and goes on after a kill.

Rows are appended to a JSON Lines journal, which for `.jsonl` is the output itself. A hidden note
beside it says that it is unfinished, and of which job.
"""

import codecs
import json
import logging
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice, tee
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from atom_hf.data.readers import open_file, suffix_of
from atom_hf.data.requests import Request, read_requests
from atom_hf.data.rows import Report, column_name
from atom_hf.data.sources import Source
from atom_hf.data.writers import SHEETS, write_sheet
from atom_hf.files import digest, flush_to_disk, new_file, write_whole
from atom_hf.json_text import write_json
from atom_hf.modeling.errors import AtomError
from atom_hf.tasks.prompting import as_messages, continuation_lead
from atom_hf.tasks.responder import Reply, Responder

logger = logging.getLogger(__name__)

DIGITS = 6  # of a probability


@dataclass(frozen=True)
class Job:
    source: Source  # located
    output: Path
    identity: object  # of the model and its settings, which a resumed job must share
    column: str = "response"
    system: str | None = None  # for rows that have no system prompt
    all_probabilities: bool = False
    opens_stories: bool = False  # whether each prompt is the start of a story

    @property
    def error_column(self) -> str:
        return f"{self.column}_error"


def respond_to_file(responder: Responder, job: Job) -> None:
    output, suffix = job.output, job.output.suffix.lower()
    if suffix not in (".jsonl", *SHEETS):
        raise AtomError(f"--output must end in .jsonl, {', '.join(SHEETS)}, and {output} does not.")
    added = [job.column]
    added += [f"{job.column}_probability"] * (responder.threshold is not None)
    added += [f"{job.column}_probabilities"] * job.all_probabilities
    total, names = _survey(job, added)
    journal = output if suffix == ".jsonl" else output.with_name(f"{output.name}.partial.jsonl")
    with _claim(job, journal) as done:
        if done:
            logger.info(f"Resuming after row {done:,} of {total:,}.")
        rows = _answered_rows(responder, job, added, done)
        # Half a character, which only a JSON escape can have brought, becomes that escape again.
        with journal.open("a", 1, "utf-8", "backslashreplace", "\n") as file:
            seconds = 1 if sys.stderr.isatty() else 30  # between reports, which a log keeps
            for row in tqdm(rows, total=total, initial=done, unit=" rows", mininterval=seconds):
                file.write(write_json(row) + "\n")
        flush_to_disk([journal])
        failed = _summarise(job, journal, total)
        if failed == total:
            journal.unlink()
        elif journal != output:
            with new_file(output) as staging:
                columns = names + added + [job.error_column] * bool(failed)
                write_sheet(staging, columns, _read_journal(journal), _is_for_excel(job.source))
            journal.unlink()
    if failed == total:
        raise AtomError(f"No row got a response, so {output} was not written.")


def _survey(job: Job, added: list[str]) -> tuple[int, list[str]]:
    """The number of rows and their columns. It finds a fault before any work is spent."""
    total, names, report = 0, dict[str, None](), Report()
    for request in read_requests(job.source, report):
        total += 1
        names.update(dict.fromkeys(request.cells))
    if not total:
        raise AtomError(f"{job.source.path} has no rows.")
    if taken := {*map(column_name, names)} & {*map(column_name, [*added, job.error_column])}:
        raise AtomError(
            f"{job.source.path} already has a column {min(taken)}. Name the new one with "
            "--output_column."
        )
    logger.info(f"{job.source.path}: {total:,} rows, {report}")
    return total, list(names)


@contextmanager
def _claim(job: Job, journal: Path) -> Iterator[int]:
    """Yields the number of rows that are done. If the block succeeds, the job is finished."""
    output = job.output
    note, lock = (output.with_name(f".{output.name}.{kind}") for kind in ("unfinished", "lock"))
    identity = digest(
        job.source.identity(), job.identity, job.column, job.system, job.all_probabilities
    )
    output.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(lock).acquire(timeout=0)
    except Timeout:
        raise AtomError(f"Another process is writing {output}.") from None
    try:
        with held:
            resumes = note.exists() and journal.exists()
            for path in (output, journal):
                if path.exists() and not (resumes and path == journal):
                    raise AtomError(
                        f"{path} already exists. Choose another name, or remove it first."
                    )
            if resumes and note.read_text() != identity:
                raise AtomError(
                    f"{journal} was begun with another input, model or settings. Repeat that "
                    "command to finish it, or remove the file."
                )
            write_whole(note, identity)
            yield _keep_whole_rows(journal) if resumes else 0
            note.unlink()
    finally:
        with suppress(PermissionError):  # on Windows, if the next process has taken it
            lock.unlink(missing_ok=True)


def _keep_whole_rows(journal: Path) -> int:
    """Cuts off what a kill or a power cut left of a row, and counts the rest."""
    rows = size = 0
    with journal.open("r+b") as file:
        for line in file:
            if not line.endswith(b"}\n") or b"\0" in line:
                break
            rows, size = rows + 1, size + len(line)
        file.truncate(size)
    return rows


def _answered_rows(
    responder: Responder, job: Job, added: list[str], done: int
) -> Iterator[dict[str, Any]]:
    def prompt(request: Request) -> list[int] | AtomError:
        if not request.messages:
            return AtomError("The row has no prompt.")
        if job.opens_stories:
            text = request.messages[-1]["content"]
            text = f"{continuation_lead(responder.prompter.tokenizer, text)}{text}"
            return responder.prompt(as_messages(text))
        return responder.prompt(as_messages(request.messages, job.system), trusted=True)

    requests, ahead = tee(islice(read_requests(job.source, Report()), done, None))
    for request, reply in zip(requests, responder.replies(map(prompt, ahead), done), strict=True):
        error = {job.error_column: str(reply.error)} if reply.error else {}
        yield request.cells | dict(zip(added, _cells(reply), strict=False)) | error


def _cells(reply: Reply) -> tuple[object, ...]:
    if not reply.probabilities:
        return reply.text, None, None
    rounded = {label: round(share, DIGITS) for label, share in reply.probabilities.items()}
    return reply.text, max(rounded.values()), rounded


def _read_journal(journal: Path) -> Iterator[dict[str, Any]]:
    with journal.open("rb") as file:
        yield from map(json.loads, file)


def _summarise(job: Job, journal: Path, total: int) -> int:
    """Says what became of all the rows, those before a kill too. Returns how many failed."""
    counts, first_error = Counter[str](), None
    for number, row in enumerate(_read_journal(journal), 1):
        if error := row.get(job.error_column):
            counts["failed"] += 1
            first_error = first_error or f"Row {number:,}: {error}"
        elif row[job.column] is None:
            counts["doubtful"] += 1
    doubtful = f" {counts['doubtful']:,} are under the threshold and have no label."
    if counts["failed"] == total:
        logger.warning(first_error)
        return total
    logger.info(f"Writing {total:,} rows to {job.output}.{doubtful * bool(counts['doubtful'])}")
    if first_error:
        logger.warning(
            f"warning: {counts['failed']:,} row(s) have no response, and say why under "
            f"{job.error_column}. {first_error}"
        )
    return counts["failed"]


def _is_for_excel(source: Source) -> bool:
    """Whether the input is a workbook, or has the byte-order mark that Excel writes and needs."""
    for path in source.files[:1]:
        with open_file(path) as file:
            return suffix_of(path) == ".xlsx" or file.read(3) == codecs.BOM_UTF8
    return False
