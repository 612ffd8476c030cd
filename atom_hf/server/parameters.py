"""The bodies of requests. Each parameter is honoured, changes no answer, or is refused by name."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic_core import from_json

from atom_hf.modeling.sampling import listed
from atom_hf.server.errors import ApiError, unsupported
from atom_hf.task_record import JsonSchema

IGNORED = {
    *("model", "user", "safety_identifier", "metadata", "store", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt"),
    *("tools", "functions", "parallel_tool_calls"),  # a model may always answer without one
}
# Parameters that are accepted only with a value that asks for nothing.
NEUTRAL: dict[str, list[object]] = {
    "tool_choice": ["auto", "none"],
    "function_call": ["auto", "none"],
    "best_of": [1],
    "suffix": [""],
    "modalities": [["text"]],
    "reasoning_effort": ["none"],
    "verbosity": ["medium"],
    "audio": [],
    "moderation": [],
    "web_search_options": [],
    # Those of llama.cpp and vLLM:
    "min_p": [0],
    "typical_p": [1],
    "ignore_eos": [False],
}
MAX_STOPS, LONGEST_STOP = 16, 256  # each is looked for after every token
MAX_CHOICES = 128

Count = Annotated[int, Field(ge=0)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(max_length=LONGEST_STOP)]
TokenId = Annotated[str, Field(pattern="^[0-9]{1,9}$")]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class NamedSchema(_Strict):
    definition: JsonSchema | None = Field(None, alias="schema")


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StreamOptions(_Strict):
    include_usage: bool | None = None


class Parameters(_Strict):
    """What both routes take. None leaves a setting to the checkpoint."""

    model_config = ConfigDict(extra="forbid")

    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = {}
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: list[Stop] = Field([], max_length=MAX_STOPS)
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # Beyond OpenAI's, under vLLM's names:
    top_k: int | None = Field(None, ge=-1)
    repetition_penalty: float | None = Field(None, ge=0.1, le=10)
    min_tokens: Count = 0

    @field_validator("stop", mode="before")
    @classmethod
    def _list_stops(cls, value: object) -> list[object]:
        return [stop for stop in listed(value) if stop != ""]

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            given = from_json(body, allow_inf_nan=False, cache_strings=False)
        except ValueError as error:
            raise ApiError(f"The body is not JSON: {error}.") from None
        if not isinstance(given, dict):
            raise ApiError("The body must be a JSON object.")
        given = {name: value for name, value in given.items() if value is not None}
        if given.get("best_of") == given.get("n"):
            given.pop("best_of", None)
        for name in NEUTRAL.keys() & given.keys():
            if given.pop(name) not in NEUTRAL[name]:
                others = "".join(f", or give {value!r}" for value in NEUTRAL[name])
                raise unsupported(name, f"leave it out{others}.")
        try:
            return cls.model_validate({name: given[name] for name in given.keys() - IGNORED})
        except ValidationError as error:
            raise _refusal(error) from None

    @property
    def choice_count(self) -> int:
        return self.n

    @property
    def alternatives(self) -> int | None:
        """How many come with each log-probability. None if those are not wanted."""
        raise NotImplementedError

    @property
    def json_schema(self) -> JsonSchema | None:
        form = self.response_format
        if form is None or form.type == "text":
            return None
        if form.type == "json_object":
            return {"type": "object"}
        if form.json_schema is None or form.json_schema.definition is None:
            raise ApiError("response_format needs json_schema.schema.", "response_format")
        return form.json_schema.definition


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str = ""
    name: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: object) -> object:
        if not isinstance(content, list):
            return "" if content is None else content
        if not all(isinstance(part, dict) and type(part.get("text")) is str for part in content):
            raise ValueError("the model reads only parts of the type text")
        return "\n".join(part["text"] for part in content)

    def for_template(self) -> dict[str, Any]:
        role = {"developer": "system", "function": "tool"}.get(self.role, self.role)
        return self.model_dump(exclude_none=True) | {"role": role}


class ChatParameters(Parameters):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None


class TextParameters(Parameters):
    prompt: list[str | list[int]] = Field([""], max_length=MAX_CHOICES)
    echo: bool = False
    logprobs: Alternatives | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _list_prompts(cls, prompt: object) -> list[object]:
        def is_prompt(value: object) -> bool:
            is_ids = isinstance(value, list) and set(map(type, value)) == {int}
            return is_ids or isinstance(value, str)

        if is_prompt(prompt):
            return [prompt]
        if isinstance(prompt, list) and prompt and all(map(is_prompt, prompt)):
            return prompt
        raise ValueError("give a text, a list of token ids, or a list of either")

    @property
    def choice_count(self) -> int:
        return len(self.prompt) * self.n

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


def _refusal(error: ValidationError) -> ApiError:
    first = error.errors(include_input=False, include_url=False)[0]
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])
    param = "".join(parts).removeprefix(".")
    if first["type"] == "extra_forbidden":
        return ApiError(f"Unknown parameter: {param}.", param, "unknown_parameter")
    return ApiError(f"{param}: {first['msg'].removeprefix('Value error, ')}.", param)
