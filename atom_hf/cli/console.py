"""How commands speak: results on standard output, everything else on standard error."""

import errno
import io
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module

from atom_hf.modeling.errors import AtomError


class _Console(logging.Handler):
    """Writes above any progress bar, once however many processes there are."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        if os.environ.get("RANK", "0") == "0":
            tqdm.write(record.getMessage(), file=sys.stderr)


@cache
def log_to_console() -> None:
    logger = logging.getLogger("atom_hf")
    logger.addHandler(_Console())
    logger.setLevel(logging.INFO)
    logger.propagate = False


def use_utf8_in_pipes() -> None:
    """Windows gives pipes and files a local code page and CRLF. A terminal keeps its own ways."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            stream.reconfigure(encoding="utf-8", errors=stream.errors, newline="\n")
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        # PowerShell may begin with a byte order mark.
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)


def piped_lines() -> Iterator[str]:
    try:
        yield from sys.stdin
    except UnicodeError as error:
        raise AtomError("Standard input is not UTF-8 text.") from error


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """In Markdown, with its columns lined up."""
    lines = [[str(cell) for cell in line] for line in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(
        f"| {' | '.join(map(str.ljust, line, widths, strict=True))} |" for line in lines
    )


def _hide_library_progress_bars() -> None:
    if "transformers" in sys.modules:
        import_module("transformers.utils.logging").disable_progress_bar()
    else:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _is_output_closed() -> bool:
    """Windows reports a pipe whose reader has gone as an invalid argument."""
    try:
        print(end="", flush=True)
    except OSError as error:
        return error.errno == errno.EINVAL
    return False


@contextmanager
def plain_errors() -> Iterator[None]:
    """Runs a command, ending a user's mistake with a short message instead of a traceback."""
    _hide_library_progress_bars()
    try:
        yield
    except (AtomError, OSError) as error:
        if isinstance(error, BrokenPipeError) or _is_output_closed():
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(1)
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
