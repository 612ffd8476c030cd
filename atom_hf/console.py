"""How commands speak: results on standard output, everything else on standard error."""

import difflib
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from tqdm import tqdm
from transformers.utils import logging

from atom_hf.modeling.errors import AtomError


def note(message: str) -> None:
    """Tells the user, once however many processes there are."""
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(message, file=sys.stderr)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """In Markdown, with its columns lined up."""
    lines = [[str(cell) for cell in line] for line in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def unknown_flag(word: str, known: Iterable[str]) -> AtomError:
    name = word.partition("=")[0]
    close = difflib.get_close_matches(name, known, n=1)
    mend = f"Did you mean {close[0]}?" if close else "See --help."
    return AtomError(f"Unknown setting {name}. {mend}")


@contextmanager
def plain_errors() -> Iterator[None]:
    """Runs a command, ending a user's mistake with a short message instead of a traceback."""
    logging.disable_progress_bar()
    try:
        yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (AtomError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
