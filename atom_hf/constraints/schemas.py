"""Checks a JSON Schema, and checks an answer against one."""

import datetime
import difflib
import re
from collections.abc import Iterator
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker, SchemaError, validators
from jsonschema.exceptions import best_match
from jsonschema.protocols import Validator
from referencing import Registry
from referencing.jsonschema import DRAFT202012

from atom_hf.json_text import parse_json
from atom_hf.modeling.errors import AtomError
from atom_hf.task_record import JsonSchema

KEYWORDS = {*Draft202012Validator.VALIDATORS, "$defs", "minContains", "maxContains", "then", "else"}
# Keywords that restrict nothing. OpenAPI's are here since pydantic and its like write them.
ANNOTATIONS = {
    *("$schema", "$id", "$comment", "$defs", "definitions", "title", "description", "default"),
    *("examples", "deprecated", "readOnly", "writeOnly", "example", "discriminator"),
}
FORMATS = FormatChecker(["date"])


@FORMATS.checks("date-time", raises=ValueError)
def _starts_with_a_real_date(value: object) -> bool:
    return not isinstance(value, str) or bool(datetime.date.fromisoformat(value[:10]))


# The grammar enforces patterns in linear time, which Python's `re` would not, and accepts a `oneOf`
# only if its branches cannot overlap.
_Validator = validators.extend(
    Draft202012Validator,
    {"pattern": lambda *unused: (), "oneOf": Draft202012Validator.VALIDATORS["anyOf"]},
)


def checked_schema(text: str) -> JsonSchema:
    """The schema that `text` spells, without what would change how it is enforced."""
    try:
        schema = parse_json(text)
        if not isinstance(schema, dict):
            raise ValueError(f"it is a {type(schema).__name__}, not an object")
        # With no formats checked, as Python's `re` would refuse patterns that the grammar takes.
        Draft202012Validator.check_schema(schema, format_checker=FormatChecker([]))
    except SchemaError as error:
        raise AtomError(f"json_schema is wrong at {error.json_path}: {error.message}.") from error
    except (ValueError, RecursionError) as error:
        raise AtomError(f"json_schema is not a JSON Schema: {error}.") from error
    for part in subschemas(schema):
        for setting in ("x-guidance", "$schema"):  # llguidance's options, and another validator
            part.pop(setting, None)
        for key in part.keys() - KEYWORDS - ANNOTATIONS:
            if meant := difflib.get_close_matches(key, KEYWORDS, n=1, cutoff=0.8):
                raise AtomError(
                    f"json_schema has the unknown keyword {key}, which would restrict nothing. "
                    f"Did you mean {meant[0]}?"
                )
    return schema


def subschemas(schema: object) -> Iterator[JsonSchema]:
    """The schema and all those inside it, but no constant or property that looks like one."""
    if isinstance(schema, dict):
        yield schema
        for part in DRAFT202012.subresources_of(schema):
            yield from subschemas(part)


def make_validator(schema: JsonSchema) -> Validator:
    # With a registry of its own, it never fetches a `$ref`.
    return _Validator(schema, format_checker=FORMATS, registry=Registry())


def fault_in(text: str, validator: Validator) -> str | None:
    """Why a text is no JSON that fits the schema, or None if it is."""
    try:
        value: Any = parse_json(text)
        error = best_match(validator.iter_errors(value))
    except (ValueError, RecursionError, re.error) as reason:
        return str(reason)
    return f"at {error.json_path}, {error.message}" if error else None
