"""The prompt template, and how a prompt becomes token ids. Training and inference share both."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .errors import AtomError
from .sampling import listed

if TYPE_CHECKING:
    from .interfaces import LanguageModel, TextTokenizer

INSTRUCTION = "### Instruction:\n"
STORY = "\n### Story:\n"
RESPONSE = "\n### Response:\n"
# The marks tell `return_assistant_tokens_mask`, and so TRL, which tokens carry loss.
REPLY = (
    "{% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content + eos_token }}{% endgeneration %}"
)
SURROGATE = re.compile("[\ud800-\udfff]")  # a Python string can hold one; UTF-8 cannot
LONGEST_TOKEN = 128  # characters; so a huge text is not tokenised only to be cut or dropped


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
        f"{{% for message in messages %}}{REPLY}"
        "{% elif message.role == 'system' %}{{ message.content + '\\n' }}"
        f"{{% else %}}{{{{ {INSTRUCTION!r} + message.content + {heading!r} }}}}"
        "{% endif %}{% endfor %}"
    )


def leading_ids(tokenizer: TextTokenizer) -> list[int]:
    """The ids that the tokenizer puts before any text, such as a BOS token."""
    ids, text = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    return ids[: ids.index(text[0])] if text else []


def end_tokens(model: LanguageModel, tokenizer: TextTokenizer) -> list[int]:
    ids = listed(tokenizer.eos_token_id) + listed(model.generation_config.eos_token_id)
    if not ids:
        raise AtomError("Neither the tokenizer nor the model names an end token (eos_token).")
    return list(dict.fromkeys(ids))


def open_sequence(ids: list[int], leading: list[int], end_id: int) -> list[int]:
    """Text ids as the start of a sequence. With no text, it starts where a document ended."""
    return (ids if ids[: len(leading)] == leading else leading + ids) or [end_id]


def needs_token_healing(prompt: str, tokenizer: TextTokenizer) -> bool:
    """Whether it ends in a space that is no part of how the model was trained to be prompted."""
    if not prompt.endswith(" ") or tokenizer.init_kwargs.get("prompt_format") == "prompt":
        return False
    from jinja2 import TemplateError

    turn = [{"role": "user", "content": "\ue000"}]
    try:
        chat = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    except (ValueError, TemplateError):  # it has no template, or none for a lone turn
        return True
    generation_prompt = chat.rpartition("\ue000")[2]
    return not (generation_prompt and prompt.endswith(generation_prompt))


def check_vocabulary(config: Any, tokenizer: TextTokenizer) -> None:
    if len(tokenizer) > config.vocab_size:
        raise AtomError(
            f"The tokenizer has {len(tokenizer):,} tokens but the model's embedding has only "
            f"{config.vocab_size:,} rows. Use the tokenizer that the model was trained with."
        )
