"""What every reader deals in: rows, the columns that a task needs, and how a source was read."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from atom_hf.modeling.errors import AtomError

LINE = "\n"  # the name of a text file's one column, which no header can spell
LISTED = 12  # names in a message


class Row(NamedTuple):
    """Named fields, or one line of a text file under the name LINE ("" at the file's end)."""

    where: str
    fields: dict[str, Any]
    original: dict[str, Any] | None = None  # the same values, under their names as written


@dataclass(frozen=True)
class Schema:
    """The columns that a task can use."""

    wanted: str
    accepts: Callable[[Collection[str]], bool]
    mend: str

    def refuse(self, where: object, columns: Iterable[str]) -> AtomError:
        return AtomError(f"{where} has no {self.wanted} (found: {listing(columns)}). {self.mend}")


@dataclass
class Report:
    """How a source was read, and what became of its rows."""

    counts: Counter[str] = field(default_factory=Counter)
    forms: list[str] = field(default_factory=list)
    columns: dict[str, bool] = field(default_factory=dict)  # whether each was used
    column_flag: str = ""  # the flag that would use another
    first_broken: str = ""  # where

    def broke(self, where: str) -> None:
        self.counts["broken"] += 1
        self.first_broken = self.first_broken or where

    def read_as(self, form: str) -> None:
        if form not in self.forms and len(self.forms) < LISTED:
            self.forms.append(form)

    def saw(self, columns: Iterable[str], used: Collection[str] = ()) -> None:
        for name in filter(None, columns):
            self.columns[name] = name in used or self.columns.get(name, False)

    def __str__(self) -> str:
        parts = list(self.forms)
        if used := [name for name, is_used in self.columns.items() if is_used]:
            parts.append(f"using {listing(used)}")
        if unused := [name for name in self.columns if name not in used]:
            parts.append(f"not using {listing(unused)} (see {self.column_flag})")
        if self.first_broken:
            parts.append(f"the first row with no prompt or no response is {self.first_broken}")
        return f"read as {'; '.join(parts)}"


def column_name(name: object) -> str:
    return "_".join(str(name).lower().split())


def listing(names: Iterable[str]) -> str:
    shown = [name[:30] for name in names if name]
    more = ["..."] if len(shown) > LISTED else []
    return ", ".join(shown[:LISTED] + more) or "none"


def as_row(where: str, value: object) -> Row:
    if isinstance(value, str):
        value = {"text": value}
    if not isinstance(value, dict | None):
        raise AtomError(f"{where} is a {type(value).__name__}, not an object with named fields.")
    # NaN is how pandas spells a missing value.
    original = {name: item if item == item else None for name, item in (value or {}).items()}
    return Row(where, {column_name(name): item for name, item in original.items()}, original)
