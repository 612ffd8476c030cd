"""Writes an Ollama Modelfile, whose Go template gives the same prompts as the chat template."""

import json
from dataclasses import dataclass

from jinja2 import TemplateError
from transformers import LlamaForCausalLM, PreTrainedTokenizerFast

from atom_hf.modeling.prompts import leading_ids
from atom_hf.modeling.sampling import Sampling
from atom_hf.prompt_formats import chat_template_of

CONTENT = "\ue000"  # stands for a message's text; a private-use character is in no template
# Text and conversations that show up a template which trims, rewrites, numbers or moves messages.
PROBE = ' \n<think>a</think> Zo\u00eb\'s <b> & "{turn}"\r\n\n '
CONVERSATIONS = (
    ("user",),
    ("system", "user"),
    ("user", "assistant", "user"),
    ("system", "user", "assistant", "user", "assistant", "user"),
    ("user", "assistant", "system", "user"),
)


@dataclass(frozen=True)
class ChatFrame:
    """A chat template that only puts fixed text around each message."""

    openings: dict[str, str]  # by the first message's role, as there may be a default system prompt
    prefixes: dict[str, str]  # by role
    suffixes: dict[str, str]
    generation_prompt: str

    def render(self, roles: tuple[str, ...], texts: list[str]) -> str:
        turns = zip(roles, texts, strict=True)
        body = "".join(self.prefixes[role] + text + self.suffixes[role] for role, text in turns)
        return self.openings[roles[0]] + body + self.generation_prompt


def modelfile(
    model: LlamaForCausalLM, tokenizer: PreTrainedTokenizerFast, gguf_name: str
) -> str | None:
    """The file's text, or None if Ollama would not prompt the model as its chat template does."""
    if not (frame := _chat_frame(tokenizer)):
        return None
    bos = "".join(tokenizer.convert_ids_to_tokens(leading_ids(tokenizer)))
    sampling = Sampling.resolve(model.generation_config, {})
    parameters = {
        "num_ctx": model.config.max_position_embeddings,
        "num_predict": sampling.max_new_tokens,
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "repeat_penalty": sampling.repetition_penalty,
    }
    lines = [f"FROM ./{gguf_name}", f'TEMPLATE """{_go_template(frame, bos)}"""']
    lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    return "\n".join(lines) + "\n"


def _chat_frame(tokenizer: PreTrainedTokenizerFast) -> ChatFrame | None:
    """Finds the frame by rendering short conversations, and checks it on longer ones."""
    template = chat_template_of(tokenizer)

    def render(*roles: str, texts: list[str] | None = None, prompt: bool = False) -> str:
        turns = zip(roles, texts or [CONTENT] * len(roles), strict=True)
        messages = [{"role": role, "content": text} for role, text in turns]
        return tokenizer.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=prompt, tokenize=False
        )

    try:
        question, exchange = render("user"), render("user", "assistant")
        turns = {"assistant": exchange.removeprefix(question)}
        for role in ("system", "user"):
            turns[role] = render("user", "assistant", role).removeprefix(exchange)
        frame = ChatFrame(
            openings={role: render(role).removesuffix(turns[role]) for role in ("system", "user")},
            prefixes={role: turn.partition(CONTENT)[0] for role, turn in turns.items()},
            suffixes={role: turn.partition(CONTENT)[2] for role, turn in turns.items()},
            generation_prompt=render("user", prompt=True).removeprefix(question),
        )
        for roles in CONVERSATIONS:
            texts = [PROBE.format(turn=turn) for turn in range(len(roles))]
            if frame.render(roles, texts) != render(*roles, texts=texts, prompt=True):
                return None
    except TemplateError:  # such as one that refuses a system message
        return None
    return None if "strftime_now" in template else frame  # today's date is no fixed text


def _go_template(frame: ChatFrame, bos: str) -> str:
    """A last message of the assistant's is left open, which is how Ollama continues a reply."""

    def turn(role: str) -> str:
        return _go_text(frame.prefixes[role]) + "{{ .Content }}" + _go_text(frame.suffixes[role])

    # Ollama adds the BOS token itself, whether or not the text starts with one.
    opening = {role: _go_text(text.removeprefix(bos)) for role, text in frame.openings.items()}
    lines = [
        "{{- range $index, $_ := .Messages }}",
        "{{- $last := eq (len (slice $.Messages $index)) 1 }}",
        '{{- if and (eq $index 0) (eq .Role "system") }}' + opening["system"],
        "{{- else if eq $index 0 }}" + opening["user"] + "{{ end }}",
        '{{- if and $last (eq .Role "assistant") }}',
        _go_text(frame.prefixes["assistant"]) + "{{- .Content }}{{ break }}{{ end }}",
        '{{- if eq .Role "system" }}' + turn("system"),
        '{{- else if eq .Role "assistant" }}' + turn("assistant"),
        "{{- else }}" + turn("user") + "{{ end }}",
        "{{- if $last }}" + _go_text(frame.generation_prompt) + "{{ end }}",
        "{{- end }}",
    ]
    return "\n".join(lines)


def _go_text(text: str) -> str:
    """As a string literal, which neither Go's actions nor a change of line endings can affect."""
    quoted = json.dumps(text, ensure_ascii=False)
    # Ollama's parser drops the characters that do not print.
    literal = "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in quoted)
    return f"{{{{- {literal} }}}}" if text else ""
