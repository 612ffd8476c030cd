"""What a model that was tuned for a task may answer, which its tokenizer's files record."""

from typing import Any, Protocol

from tokenizers import Tokenizer

LABELS, SCHEMA = "task_labels", "task_json_schema"  # keys of tokenizer_config.json
JsonSchema = dict[str, Any]


class FastTokenizer(Protocol):
    """The part of transformers' tokenizer that needs no transformers."""

    init_kwargs: dict[str, Any]

    @property
    def backend_tokenizer(self) -> Tokenizer: ...


def recorded_labels(tokenizer: FastTokenizer) -> list[str] | None:
    return tokenizer.init_kwargs.get(LABELS)


def recorded_schema(tokenizer: FastTokenizer) -> JsonSchema | None:
    return tokenizer.init_kwargs.get(SCHEMA)


def is_task_model(tokenizer: FastTokenizer) -> bool:
    return bool(recorded_labels(tokenizer) or recorded_schema(tokenizer))


def record_answers(
    tokenizer: FastTokenizer, labels: list[str] | None, schema: JsonSchema | None
) -> None:
    """Replaces what an earlier stage of training recorded."""
    for key, value in ((LABELS, labels), (SCHEMA, schema)):
        tokenizer.init_kwargs.pop(key, None)
        if value:
            tokenizer.init_kwargs[key] = value
