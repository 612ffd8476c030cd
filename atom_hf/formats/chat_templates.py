"""Renders a chat template as transformers does. Templates are untrusted, so in a sandbox."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace


def render(
    template: str,
    conversation: Sequence[Mapping[str, object]],
    add_generation_prompt: bool,
    special_tokens: Mapping[str, str],
) -> str:
    if not conversation:
        raise ValueError("A conversation needs at least one message.")
    messages = [
        {key: value for key, value in message.items() if value is not None}
        for message in conversation
    ]
    return _compile(template).render(
        special_tokens,
        messages=json.loads(json.dumps(messages)),  # so that it can call no object's methods
        add_generation_prompt=add_generation_prompt,
        tools=None,
        documents=None,
    )


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's tokens for training, and writes nothing."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_write"), [], [], body)

    def _write(self, caller: Callable[[], str]) -> str:
        return caller()


class _PublicNamespace(Namespace):
    """Holds no name with an underscore in front, which Python might take for a special method."""

    def __init__(self, /, *arguments: Any, **attributes: Any) -> None:
        super().__init__()
        for name, value in dict(*arguments, **attributes).items():
            self[name] = value

    def __setitem__(self, name: str, value: object) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"A chat template cannot set {name}.")
        super().__setitem__(name, value)


@lru_cache(16)
def _compile(template: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {
        "raise_exception": _raise_exception,
        "strftime_now": lambda form: datetime.now().strftime(form),
        # Functions, since a class would lend out its methods.
        "dict": lambda *arguments, **items: dict(*arguments, **items),
        "namespace": lambda *arguments, **items: _PublicNamespace(*arguments, **items),
    }
    return environment.from_string(template)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """jinja2's own filter escapes HTML."""
    layout = {
        name: options[name] for name in options.keys() & {"indent", "separators", "sort_keys"}
    }
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
