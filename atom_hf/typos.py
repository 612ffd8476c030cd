"""Names the setting that a mistyped one may have meant."""

import difflib
from collections.abc import Iterable

from atom_hf.modeling.errors import AtomError


def unknown_flag(word: str, known: Iterable[str]) -> AtomError:
    name = word.partition("=")[0]
    close = difflib.get_close_matches(name, known, n=1)
    mend = f"Did you mean {close[0]}?" if close else "See --help."
    return AtomError(f"Unknown setting {name}. {mend}")
