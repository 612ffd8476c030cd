"""The prompt template, and how a prompt becomes token ids. Training and inference share both."""

import re
from collections.abc import Sequence
from typing import Any

from .errors import AtomError

INSTRUCTION = "### Instruction:\n"
STORY = "\n### Story:\n"
RESPONSE = "\n### Response:\n"
HALF_CHARACTER = re.compile("[\ud800-\udfff]")  # a Python string can hold one; UTF-8 cannot


def story_prompt(
    words: str | Sequence[str] | None = None,
    features: str | Sequence[str] | None = None,
    summary: str | None = None,
    sentence: str | None = None,
) -> str:
    """The Atom template. Absent fields are left out, and each field stays on its one line."""
    fields = {"Words": words, "Features": features, "Summary": summary, "Random sentence": sentence}
    lines = ["Write a short story."]
    for label, value in fields.items():
        text = value if isinstance(value, str) else ", ".join(value or ())
        if text.strip():
            lines.append(f"{label}: {' '.join(text.split())}")
    return INSTRUCTION + "\n".join(lines) + STORY


def chat_template(heading: str) -> str:
    """The same frame as a chat template, which is the form that checkpoints store."""
    return (
        "{% for message in messages %}"
        "{% if message.role == 'assistant' %}{{ message.content + eos_token }}"
        "{% elif message.role == 'system' %}{{ message.content + '\\n' }}"
        f"{{% else %}}{{{{ {INSTRUCTION!r} + message.content + {heading!r} }}}}"
        "{% endif %}{% endfor %}"
    )


def leading_ids(tokenizer: Any) -> list[int]:
    """The ids that the tokenizer puts before any text, such as a BOS token."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    return list(encoded["input_ids"][: encoded["special_tokens_mask"].index(0)])


def open_sequence(ids: list[int], leading: list[int], end_id: int) -> list[int]:
    """Text ids as the start of a sequence. With no text, it starts where a document ended."""
    return (ids if ids[: len(leading)] == leading else leading + ids) or [end_id]


def check_vocabulary(config: Any, tokenizer: Any) -> None:
    if len(tokenizer) > config.vocab_size:
        raise AtomError(
            f"The tokenizer has {len(tokenizer):,} tokens but the model's embedding has only "
            f"{config.vocab_size:,} rows. Use the tokenizer that the model was trained with."
        )
