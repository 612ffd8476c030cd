"""Conversations as other tools write them, to the messages that chat templates take."""

import json
from collections.abc import Mapping
from typing import Any

from atom_hf.data.documents import clean
from atom_hf.data.rows import column_name
from atom_hf.json_text import write_json
from atom_hf.modeling.errors import AtomError

Message = dict[str, Any]  # a role, a content that is text, and whatever else a template may read
ALIASES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "function_call"),
    "tool": ("tool", "function", "observation", "function_response"),
}
ROLES = {alias: role for role, aliases in ALIASES.items() for alias in aliases}
SHAREGPT_KEYS = {"from": "role", "value": "content"}
TEXT_PARTS = ("text", "input_text", "output_text")


def as_text(value: object) -> str:
    """An object or a list is JSON. Spaces at either end are kept: in a prompt they matter."""
    if isinstance(value, dict | list):
        value = write_json(value)
    return "" if value is None else clean(str(value))


def from_cell(value: object, where: str, column: str) -> Any:
    """A table's cell holds a list or an object as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise AtomError(f"{where}: {column} must be a list, written as JSON ({error}).") from error


def is_conversation(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or first.keys() >= SHAREGPT_KEYS.keys())


def is_marked_wrong(fields: Mapping[str, object]) -> bool:
    """By OpenAI's `weight`, or by the `label` of TRL's unpaired preference data."""
    weight, label = (str(fields.get(name)).strip().lower() for name in ("weight", "label"))
    return weight in ("0", "0.0") or label == "false"


def read_messages(value: object, where: str, column: str) -> list[Message]:
    turns = from_cell(value, where, column)
    if isinstance(turns, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        roles = ("user", "assistant")  # Alpaca's history
        turns = [{"role": roles[n], "content": pair[n]} for pair in turns for n in (0, 1)]
    try:
        return [_message(turn, where) for turn in turns]
    except AtomError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        shape = 'a list of {"role": ..., "content": ...} objects'
        raise AtomError(f"{where}: {column} must be {shape}.") from error


def _message(turn: dict[str, Any], where: str) -> Message:
    named = {column_name(key): value for key, value in turn.items()}
    if not named.keys() & {"content", "value", "tool_calls", "function_call"}:
        raise KeyError("content")
    message = {SHAREGPT_KEYS.get(key, key): item for key, item in named.items() if item is not None}
    if (role := column_name(message["role"])) not in ROLES:
        raise AtomError(f"{where} has the role {role}. Use {', '.join(ALIASES)}.")
    calls = message.pop("tool_calls", [])
    if call := message.pop("content" if role == "function_call" else "function_call", None):
        calls = [{"type": "function", "function": from_cell(call, where, "function_call")}]
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in calls]
    return message | {"role": ROLES[role], "content": _content(message.get("content"), where)}


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI writes the arguments as JSON text, and templates expect an object."""
    function = call["function"]
    arguments = function.get("arguments") or {}
    parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
    return call | {"function": {"name": function["name"], "arguments": parsed}}


def _content(content: object, where: str) -> str:
    parts = content if isinstance(content, list) else []
    if not (parts and all(isinstance(part, dict) and "type" in part for part in parts)):
        return as_text(content)
    if other := [part["type"] for part in parts if part["type"] not in TEXT_PARTS]:
        raise AtomError(f"{where} has a content part of type {other[0]}. Only text is trained.")
    return "\n".join(as_text(part["text"]) for part in parts)
