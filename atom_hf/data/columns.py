"""What the columns of instruction data mean."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from atom_hf.data.rows import Schema, column_name
from atom_hf.data.sources import Source

CONVERSATIONS = ("messages", "conversations", "conversation")
REQUESTS = ("instruction", "prompt", "question", "query", "user", "human", "input", "context")
RESPONSES = ("output", "completion", "response", "answer", "assistant", "reply", "target", "chosen")
SYSTEM = ("system", "system_prompt", "system_message")
STORY_FIELDS = {
    "words": ("words", "keywords"),
    "features": ("features",),
    "summary": ("summary",),
    "sentence": ("random_sentence", "sentence"),
}
FLAGS = "--prompt_column and --response_column"

# "completion" is a bare prompt, "mapped" is what the flags name, "raw" is TinyStoriesInstruct.
Kind = Literal["chat", "completion", "mapped", "story", "raw"]


@dataclass(frozen=True)
class Layout:
    """One way to make an example of a row."""

    kind: Kind
    response: str  # or the whole conversation
    prompt: list[str] = field(default_factory=list)  # joined by blank lines
    optional: list[str] = field(default_factory=list)
    rivals: list[str] = field(default_factory=list)  # which could as well be the response

    @property
    def columns(self) -> list[str]:
        return [self.response, *self.prompt, *self.optional]


def instruction_schema(source: Source) -> Schema:
    named = [*(source.prompt_column or ()), *filter(None, [source.response_column])]
    wanted = f"columns to pair as {', '.join(named)}" if named else "instruction columns"
    return Schema(wanted, lambda names: bool(layouts(names, source)), f"Name them with {FLAGS}.")


def layouts(names: Collection[str], source: Source) -> list[Layout]:
    """Those that these columns allow, best first."""

    def among(*wanted: str) -> list[str]:
        return [name for name in wanted if name in names]

    extras = among(*SYSTEM, "history", "tools")
    if source.prompt_column or source.response_column:
        prompt = [column_name(name) for name in source.prompt_column or ()]
        responses = among(*RESPONSES, "story")
        if source.response_column:
            responses = among(column_name(source.response_column))
        responses = [name for name in responses if name not in prompt]
        prompt = prompt or [name for name in among(*REQUESTS) or ["text"] if name not in responses]
        if not (responses and prompt and among(*prompt) == prompt):
            return []
        extras = [name for name in extras if name not in prompt + responses]
        return [Layout("mapped", responses[0], prompt, extras, responses[1:])]

    found = [Layout("chat", name, [], among(*SYSTEM, "tools")) for name in among(*CONVERSATIONS)]
    if "prompt" in names and "completion" in names:
        found.append(Layout("completion", "completion", ["prompt"], extras))
    if "instruction" in names and "output" in names:
        found.append(Layout("chat", "output", among("instruction", "input", "context"), extras))
    if not found and (requests := among(*REQUESTS)) and (responses := among(*RESPONSES)):
        found.append(Layout("chat", responses[0], requests, extras, responses[1:]))
    if "story" in names:
        fields = [name for aliases in STORY_FIELDS.values() for name in among(*aliases)]
        found.append(Layout("story", "story", [], fields))
    if "text" in names:
        found.append(Layout("raw", "text"))
    return found
