"""The way a model was trained to be prompted, which its tokenizer's files record."""

from typing import TYPE_CHECKING, Literal, get_args

from atom_hf.modeling.prompts import REPLY, RESPONSE, STORY, leading_ids
from atom_hf.modeling.prompts import chat_template as headed_template

if TYPE_CHECKING:
    from atom_hf.modeling.interfaces import TextTokenizer

# "raw" continues text. "prompt" answers a bare prompt, with at most a separator after it.
PromptFormat = Literal["raw", "prompt", "chat", "story"]
KEY = "prompt_format"  # in tokenizer_config.json, which adapters and checkpoints have too
SEPARATOR = "\t"  # one token in any vocabulary and, unlike a line break, seldom inside a cell
UNMARKED_REPLY = "{% if message.role == 'assistant' %}{{ message.content + eos_token }}"


def prompt_format(tokenizer: TextTokenizer) -> PromptFormat:
    """As recorded or, for a model that was trained elsewhere, as its chat template suggests."""
    recorded: PromptFormat = tokenizer.init_kwargs.get(KEY, "")
    if recorded in get_args(PromptFormat):
        return recorded
    if not tokenizer.chat_template:
        return "raw"
    return "story" if is_story_template(tokenizer.get_chat_template()) else "chat"


def record_prompt_format(
    tokenizer: TextTokenizer, trained: PromptFormat, template: str | None
) -> None:
    tokenizer.init_kwargs[KEY] = trained
    if not tokenizer.chat_template or template != tokenizer.get_chat_template():
        tokenizer.chat_template = template


def chat_template_of(tokenizer: TextTokenizer) -> str:
    """The template that prompts the model as it was trained. Every export uses this one."""
    if prompt_format(tokenizer) == "raw" or not tokenizer.chat_template:
        return bare_template(tokenizer)
    return with_reply_marks(tokenizer.get_chat_template())


def with_reply_marks(template: str) -> str:
    """Our templates of format 1 did not mark the assistant's tokens."""
    return template.replace(UNMARKED_REPLY, REPLY)


def own_template(tokenizer: TextTokenizer) -> str | None:
    """The tokenizer's chat template, unless it only frames a story or a bare prompt."""
    template = str(tokenizer.get_chat_template()) if tokenizer.chat_template else None
    is_bare = template in (bare_template(tokenizer), bare_template(tokenizer, SEPARATOR))
    return None if not template or is_bare or is_story_template(template) else template


def is_story_template(template: str) -> bool:
    return repr(STORY) in template


def story_template(tokenizer: TextTokenizer) -> str:
    return _bos_prefix(tokenizer) + headed_template(STORY)


def instruction_template(tokenizer: TextTokenizer) -> str:
    """For conversations, where the model has no template of its own."""
    return _bos_prefix(tokenizer) + headed_template(RESPONSE)


def bare_template(tokenizer: TextTokenizer, separator: str = "") -> str:
    """Each prompt as it is written, and then the separator."""
    return _bos_prefix(tokenizer) + (
        f"{{% for message in messages %}}{REPLY}"
        "{% elif message.role == 'system' %}{{ message.content + '\\n' }}"
        f"{{% else %}}{{{{ message.content + {separator!r} }}}}"
        "{% endif %}{% endfor %}"
    )


def _bos_prefix(tokenizer: TextTokenizer) -> str:
    """`apply_chat_template` adds no BOS token, so the template writes the one that others get."""
    tokens = tokenizer.convert_ids_to_tokens(leading_ids(tokenizer))
    return "".join(f"{{{{ {token!r} }}}}" for token in tokens)
