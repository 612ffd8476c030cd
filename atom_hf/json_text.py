"""The one way that JSON is read from a model and written for one, in training and in grammars."""

import json
import math
from collections import Counter

SEPARATORS = (", ", ": ")


def write_json(value: object) -> str:
    """On one line, with keys in the order given and no character escaped that need not be."""
    return json.dumps(value, ensure_ascii=False, separators=SEPARATORS, default=str)


def parse_json(text: str) -> object:
    """Raises ValueError also for what Python would let through: repeated keys, NaN and 1e999."""
    try:
        return json.loads(
            text, object_pairs_hook=_unique_keys, parse_float=_finite, parse_constant=_finite
        )
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def as_structure(text: str) -> dict[str, object] | list[object] | None:
    """The object or array that a text spells, if it spells one."""
    if not text.lstrip().startswith(("{", "[")):
        return None
    try:
        value = parse_json(text)
    except ValueError:
        return None
    return value if isinstance(value, dict | list) else None


def _unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(members := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is repeated")
    return members


def _finite(number: str) -> float:
    if not math.isfinite(value := float(number)):
        raise ValueError(f"{number[:20]} is not a finite number")
    return value
