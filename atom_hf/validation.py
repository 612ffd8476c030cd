"""Checks and converts settings, whether they came as flags, in a recipe or as keywords."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, TypeVar

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from atom_hf.modeling.errors import AtomError

T = TypeVar("T")  # for `Many`, which as a `type` would hide its list from the flags


def count(value: object) -> int:
    """A positive whole number, which may be written 2M, 500k, 1.5B, 2_000 or 2e6."""
    text = str(value).replace(",", "").strip().lower()
    scale = {"k": 10**3, "m": 10**6, "b": 10**9}.get(text[-1:], 1)
    try:
        number = round(float(text[:-1] if scale > 1 else text) * scale, 3)
    except ValueError:
        number = 0.0
    if not (number >= 1 and number.is_integer()):
        raise ValueError("input should be a positive whole number, such as 500 or 2M")
    return int(number)


def seconds(value: object) -> float:
    """A length of time, written 90s, 10m, 1.5h or 1h30m. In Python, a number is seconds."""
    if isinstance(value, int | float):
        return value
    text, part = str(value).replace(" ", "").lower(), r"(\d+(?:\.\d+)?)([smh])(?:ec|in|r)?"
    if not re.fullmatch(f"(?:{part})+", text):
        raise ValueError("input should have a unit, as in 90s, 10m or 1h30m")
    units = {"s": 1, "m": 60, "h": 3600}
    return sum(float(number) * units[unit] for number, unit in re.findall(part, text))


def _listed(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Count = Annotated[int, BeforeValidator(count)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(seconds)]
Many = Annotated[list[T], BeforeValidator(_listed)]  # one item may stand for a list of it
Place = Annotated[str, BeforeValidator(_path_as_text)]  # a path, or a name on the hub


def validated[Config](
    kind: type[Config], values: Mapping[str, object], prefix: str = "--"
) -> Config:
    """An instance of a dataclass or a pydantic model. A bad value is named, after `prefix`."""
    try:
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        fault = error.errors()[0]
        reason = fault["msg"].removeprefix("Value error, ")
        if not fault["loc"]:  # a check of several settings, which names them itself
            raise AtomError(reason) from error
        name = str(fault["loc"][0])
        if fault["type"] == "extra_forbidden":
            raise unknown_flag(name, getattr(kind, "model_fields", ())) from error
        if fault["type"] == "missing":
            raise AtomError(f"{prefix}{name} is missing.") from error
        reason = reason[0].lower() + reason[1:]
        raise AtomError(f"{prefix}{name} cannot be {values[name]!r}: {reason}.") from error


def unknown_flag(word: str, known: Iterable[str]) -> AtomError:
    name = word.partition("=")[0]
    close = difflib.get_close_matches(name, known, n=1)
    mend = f"Did you mean {close[0]}?" if close else "See --help."
    return AtomError(f"Unknown setting {name}. {mend}")
