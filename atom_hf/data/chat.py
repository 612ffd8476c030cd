"""Conversations to text, exactly as the chat template renders them at inference."""

from collections.abc import Iterator
from typing import NamedTuple

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerFast

from atom_hf import prompt_formats
from atom_hf.data.examples import Example
from atom_hf.data.messages import Message
from atom_hf.modeling.errors import AtomError

PROBE = "\ue000"  # a character that no template writes


class Turn(NamedTuple):
    prompt: str  # all that the model is given before it replies
    reply: str
    end: str  # the token that closes the reply


def conversation_template(tokenizer: PreTrainedTokenizerFast, mapped: bool) -> str:
    """The model's own chat template. Without one, the shortest that suits the data."""
    own = prompt_formats.own_template(tokenizer)
    if own and not (mapped and prompt_formats.prompt_format(tokenizer) == "raw"):
        return own
    if mapped:
        return prompt_formats.bare_template(tokenizer, prompt_formats.SEPARATOR)
    return prompt_formats.instruction_template(tokenizer)


class Renderer:
    def __init__(self, tokenizer: PreTrainedTokenizerFast, template: str, ends: list[str]) -> None:
        self.tokenizer, self.template, self.ends = tokenizer, template, ends
        self.checked: set[tuple[object, ...]] = set()

    def turns(self, example: Example) -> Iterator[Turn]:
        """Each trained reply is rendered as the last message: a template may strip older ones."""
        self._check(example)
        for index in example.trained:
            prompt = self._render(example, example.messages[:index], add_generation_prompt=True)
            whole = self._render(example, example.messages[: index + 1])
            if whole.startswith(prompt):
                yield self._closed(example, prompt, whole[len(prompt) :])
            else:
                yield self._after_other_opening(example, index, prompt)

    def _after_other_opening(self, example: Example, index: int, prompt: str) -> Turn:
        """For a template that opens a new reply in a way of its own, such as with `<think>`."""
        *earlier, reply = example.messages[: index + 1]
        before, _, after = self._render(example, [*earlier, reply | {"content": PROBE}]).partition(
            PROBE
        )
        opening = prompt.removeprefix(before).strip()
        text = reply["content"]
        if opening and text.startswith(opening):
            text = text.removeprefix(opening).lstrip()
        return self._closed(example, prompt, text + after)

    def _closed(self, example: Example, prompt: str, rest: str) -> Turn:
        if not (found := [end for end in self.ends if end in rest]):
            raise AtomError(
                f"{example.where}: the model's chat template does not close a reply with an end "
                f"token ({', '.join(self.ends)}), so it would not learn to stop. Use "
                "prompt/completion columns."
            )
        end = min(found, key=rest.index)
        return Turn(prompt, rest.partition(end)[0], end)

    def _check(self, example: Example) -> None:
        """Refuses what the template would drop without a word."""
        messages = example.messages
        shape = (bool(example.tools), *((m["role"], "tool_calls" in m) for m in messages))
        if shape in self.checked:
            return
        plain = [{key: m[key] for key in m.keys() - {"tool_calls"}} for m in messages]
        whole = self._render(example, messages)
        dropped = []
        if plain != messages and self._render(example, plain) == whole:
            dropped.append("tool calls")
        if example.tools and self._render(example._replace(tools=None), messages) == whole:
            dropped.append("tools")
        probes = [message | {"content": f"{PROBE}{n}."} for n, message in enumerate(messages)]
        probed = self._render(example, probes)
        dropped += [
            f"{probe['role']} messages"
            for probe, message in zip(probes, messages, strict=True)
            if message["content"] and probe["content"] not in probed
        ]
        if dropped:
            raise AtomError(
                f"{example.where} has {dropped[0]}, which the model's chat template does not "
                "render. Remove them, or use a model whose template does."
            )
        self.checked.add(shape)

    def _render(self, example: Example, messages: list[Message], **options: bool) -> str:
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    messages, example.tools, chat_template=self.template, tokenize=False, **options
                )
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise AtomError(f"{example.where} does not fit the chat template: {error}") from error
