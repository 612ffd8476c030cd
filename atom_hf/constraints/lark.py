"""Writes grammars in llguidance's dialect of Lark. Each has a rule named `answer`."""

import json
from collections.abc import Sequence

from atom_hf.constraints.schemas import ANNOTATIONS, subschemas
from atom_hf.json_text import SEPARATORS, write_json
from atom_hf.task_record import JsonSchema

COMMA, COLON = SEPARATORS
STYLE = {"whitespace_flexible": False, "item_separator": COMMA, "key_separator": COLON}
MOST_KEYS = 64  # bits in a rule's parameter
SECTIONS = ("$defs", "definitions")
OBJECT = {"type", "properties", "required", "additionalProperties"}
ARRAY = {"type", "items", "minItems", "maxItems"}


def one_of(choices: Sequence[str]) -> str:
    return f"answer: CHOICE\nCHOICE: {' | '.join(map(_literal, choices))}"


def json_in_schema_order(schema: JsonSchema) -> str:
    return f"answer: {_json(schema)}"


def json_in_any_order(schema: JsonSchema) -> str:
    """Lets an object's listed keys come in any order, each at most once."""
    defined = {
        f"#/{section}/{name}": part
        for section in SECTIONS
        for name, part in schema.get(section, {}).items()
    }
    if any(part["$ref"] not in defined for part in subschemas(schema) if "$ref" in part):
        return json_in_schema_order(schema)
    writer = _AnyOrderWriter(schema, defined)
    return "\n".join([f"answer: {writer.rule(schema)}", *writer.lines])


class _AnyOrderWriter:
    """Writes rules for plain objects, arrays and unions, and leaves all else to llguidance."""

    def __init__(self, root: JsonSchema, defined: dict[str, JsonSchema]) -> None:
        self.sections = {section: root[section] for section in SECTIONS if section in root}
        self.defined = defined
        self.names: dict[str, str] = {}
        self.lines: list[str] = []

    def rule(self, schema: JsonSchema | bool) -> str:
        """The name of a rule for the schema. Equal schemas share one, which ends any recursion."""
        if (key := json.dumps(schema)) not in self.names:
            name = self.names[key] = f"rule{len(self.names)}"
            if isinstance(schema, bool):
                schema = {} if schema else {"enum": []}
            body = self._body(name, {k: v for k, v in schema.items() if k not in ANNOTATIONS})
            self.lines.append(f"{name}: {body}")
        return self.names[key]

    def _body(self, name: str, schema: JsonSchema) -> str:
        keys, kind = set(schema), schema.get("type")
        if keys == {"$ref"}:
            return self.rule(self.defined[schema["$ref"]])
        if keys in ({"anyOf"}, {"oneOf"}):
            return " | ".join(map(self.rule, schema[keys.pop()]))
        if kind == "array" and "items" in keys and keys <= ARRAY:
            return self._array(schema)
        if kind == "object" and keys <= OBJECT and not schema.get("additionalProperties"):
            listed = schema.get("properties", {}).keys()
            if 0 < len(listed) <= MOST_KEYS and listed >= set(schema.get("required", ())):
                return self._object(name, schema)
        refers = any("$ref" in part for part in subschemas(schema))
        return _json(schema | self.sections if refers else schema)

    def _array(self, schema: JsonSchema) -> str:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if most == 0:
            return '"[]"'
        item = self.rule(schema["items"])
        times = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        items = item if most == 1 else f"{item} ({_literal(COMMA)} {item}){times}"
        return f'"[" ({items}){"" if least else "?"} "]"'

    def _object(self, name: str, schema: JsonSchema) -> str:
        """The rules' parameter has a bit for each key that has been written."""
        properties, required = schema["properties"], set(schema.get("required", ()))
        keys = sorted(properties, key=lambda key: key not in required)
        members = [
            f"{_literal(write_json(key) + COLON)} {self.rule(properties[key])} "
            f"{name}_rest::set_bit({bit}) %if bit_clear({bit})"
            for bit, key in enumerate(keys)
        ]
        more = f"{_literal(COMMA)} {name}_member::_ %if not(is_ones([0:{len(keys)}]))"
        no_more = f'"" %if is_ones([0:{len(required)}])' if required else '""'
        self.lines.append(f"{name}_member::_ : " + "\n  | ".join(members))
        self.lines.append(f"{name}_rest::_ : {more}\n  | {no_more}")
        return f'"{{" {name}_member::0x0 "}}"' + ("" if required else ' | "{" "}"')


def _json(schema: JsonSchema) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': STYLE})}"


def _literal(text: str) -> str:
    return write_json(text).replace("\x7f", r"\u007f")  # JSON allows a bare DEL; Lark does not
