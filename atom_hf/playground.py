"""A web page for trying a model. What the user or the model writes is shown only as text."""

import html
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import gradio as gr

from atom_hf import prompt_formats
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.generation import stream_text
from atom_hf.modeling.interfaces import LanguageModel, TextTokenizer
from atom_hf.stories.request import Request
from atom_hf.stories.text import FEATURES
from atom_hf.stories.writing import Writer
from atom_hf.tasks.chat import stream_chat

FRAME_SECONDS = 0.04
FRAME_CHARACTERS = 12
USERS_AT_ONCE = 8
STYLE = """
#story p { white-space: pre-wrap; font-size: 1.05rem; line-height: 1.6; min-height: 16rem }
#story mark { background: #fed7aa; color: black; border-radius: 0.2em }
"""
COPY_STORY = "() => navigator.clipboard.writeText(document.querySelector('#story p').innerText)"
NO_STORIES = "This model was not trained to write stories from words. Try the other tabs."
ITEM = re.compile(r'["\u201c\u201d]([^"\u201c\u201d]*)["\u201c\u201d]|([^\s,;"\u201c\u201d]+)')


@dataclass
class Visitor:
    """Counts one visitor's requests, so that a later one, or Stop, ends the one in progress."""

    requests: int = 0

    def interrupt(self) -> None:
        self.requests += 1

    def until_interrupted[T](self, frames: Iterator[T]) -> Iterator[T]:
        self.interrupt()
        own = self.requests
        with _shown_errors():
            for frame in frames:
                if self.requests != own:
                    return
                yield frame


def split_words(text: str) -> list[str]:
    """At commas, semicolons and spaces. A quoted phrase stays whole."""
    return [phrase or word for phrase, word in ITEM.findall(text)]


def highlighted(text: str, request: Request) -> str:
    """HTML, in which only the marks are markup."""
    matches = [match for pattern in request.patterns.values() for match in pattern.finditer(text)]
    pieces, done = [], 0
    for start, end in sorted((match.span() for match in matches), key=lambda at: (at[0], -at[1])):
        if start >= done:
            pieces += [_inert(text[done:start]), f"<mark>{_inert(text[start:end])}</mark>"]
            done = end
    return f"<p>{''.join(pieces)}{_inert(text[done:])}</p>"


def _inert(text: str) -> str:
    """Gradio runs HTML through templates, so their signs are escaped as well."""
    return html.escape(text).translate({ord(sign): f"&#{ord(sign)};" for sign in "{}$`\\"})


@contextmanager
def _shown_errors() -> Iterator[None]:
    try:
        yield
    except AtomError as error:
        raise gr.Error(_inert(str(error)), print_exception=False) from error  # shown as HTML


def _settings(temperature: float, top_k: int, top_p: float, seed: str) -> dict[str, Any]:
    chosen = int(seed) if seed.strip() else None
    return {"temperature": temperature, "top_k": int(top_k), "top_p": top_p, "seed": chosen}


def _growing(text: str, pieces: Iterator[str]) -> Iterator[str]:
    """The text so far, a frame at a time."""
    shown = 0.0
    for piece in pieces:
        text += piece
        if time.monotonic() - shown > FRAME_SECONDS:
            shown = time.monotonic()
            yield text
    yield text


def _bubbles(turns: list[tuple[str, str]]) -> list[dict[str, str]]:
    """Even with Markdown off, a chat shows its messages as HTML."""
    return [{"role": role, "content": _inert(text)} for role, text in turns]


def _verdict(attempt: Callable[[], object], message: str) -> dict[str, Any]:
    """For Gradio to show beside a field."""
    try:
        attempt()
    except AtomError, ValueError:
        return gr.validate(False, message)
    return gr.validate(True, "")


def _check_seed(*inputs: Any) -> list[dict[str, Any]]:
    """The seed is every tab's last input."""
    seed = _verdict(lambda: int(inputs[-1].strip() or 0), "Use a whole number, or leave it empty.")
    return [*[gr.validate(True, "")] * (len(inputs) - 1), seed]


class Playground:
    def __init__(self, model: LanguageModel, tokenizer: TextTokenizer) -> None:
        self.model, self.tokenizer = model, tokenizer

    @property
    def writes_stories(self) -> bool:
        """The published Atom knows the template, but does not record that."""
        is_recorded = prompt_formats.KEY in self.tokenizer.init_kwargs
        if not is_recorded and getattr(self.model.config, "model_type", None) == "atom":
            return True
        return prompt_formats.prompt_format(self.tokenizer) in ("story", "chat")

    def page(self, name: str) -> gr.Blocks:
        with gr.Blocks(title="atom-hf playground", analytics_enabled=False) as page:
            gr.HTML(f"<h1>atom-hf playground</h1><p id=model>Model: <b>{_inert(name)}</b></p>")
            self.visitor = gr.State(Visitor())
            self.sliders = [
                gr.Slider(0, 2, 0.7, step=0.05, label="Temperature", render=False),
                gr.Slider(0, 200, 50, step=1, label="Top-k", render=False),
                gr.Slider(0.05, 1, 1, step=0.05, label="Top-p", render=False),
                gr.Textbox(label="Seed", placeholder="Random", render=False),
            ]
            with gr.Tab("Write a story"):
                self._story_tab() if self.writes_stories else gr.Markdown(NO_STORIES)
            with gr.Tab("Chat"):
                self._chat_tab()
            with gr.Tab("Continue a text"):
                self._continue_tab()
            with gr.Row():
                for slider in self.sliders:
                    slider.render()
        return page.queue(default_concurrency_limit=USERS_AT_ONCE)

    def _buttons(
        self,
        label: str,
        frames: Callable[..., Iterator[Any]],
        inputs: list[Any],
        outputs: list[Any],
        validator: Callable[..., list[dict[str, Any]]] = _check_seed,
    ) -> None:
        """One that starts `frames`, as Enter in the first input does, and one that stops it."""

        def run(visitor: Visitor, *values: Any) -> Iterator[Any]:
            yield from visitor.until_interrupted(frames(*values))

        with gr.Row():
            start, stop = gr.Button(label, variant="primary"), gr.Button("Stop")
        stop.click(Visitor.interrupt, self.visitor, show_progress="hidden")
        gr.on(
            [start.click, inputs[0].submit],
            run,
            [self.visitor, *inputs, *self.sliders],
            outputs,
            validator=validator,
            trigger_mode="multiple",
            show_progress="minimal",
        )

    def _story_tab(self) -> None:
        story = gr.HTML("<p></p>", elem_id="story", container=True, padding=True, render=False)
        details = gr.Textbox(label="Details", interactive=False, render=False)
        with gr.Row():
            with gr.Column(scale=2):
                hint = 'A name has a capital: Robin, or Robin:girl. Quote a phrase: "ice cream".'
                inputs = [
                    gr.Textbox("Amara, lantern, brave", label="Words", info=hint),
                    gr.CheckboxGroup(list(FEATURES), label="Features"),
                    gr.Textbox(label="Sentence", info="Optional. It will appear as written."),
                ]
                self._buttons("Write", self._tell, inputs, [story, details], self._check_story)
            with gr.Column(scale=3):
                story.render()
                gr.Button("Copy").click(None, js=COPY_STORY)
                details.render()

    def _writer(self, words: str, features: list[str], sentence: str, **settings: Any) -> Writer:
        request = Request.parse(split_words(words), features, None, sentence)
        return Writer(self.model, self.tokenizer, request, settings)

    def _check_story(self, *inputs: Any) -> list[dict[str, Any]]:
        _, words, features, sentence, *_ = inputs
        verdicts = _check_seed(*inputs)
        are_words = all(re.search(r"\w", word) for word in split_words(words))
        why = (
            "These do not fit in one story. Try fewer."
            if are_words
            else "Each word needs a letter."
        )
        verdicts[1] = _verdict(lambda: self._writer(words, features, ""), why)
        if verdicts[1]["is_valid"]:
            why = "A story cannot hold this sentence. Try a shorter or plainer one."
            verdicts[3] = _verdict(lambda: self._writer(words, features, sentence), why)
        return verdicts

    def _tell(
        self, words: str, features: list[str], sentence: str, *sliders: Any
    ) -> Iterator[tuple[str, str]]:
        yield "<p></p>", ""
        settings = _settings(*sliders)
        seed = settings.pop("seed")
        writer = self._writer(words, features, sentence, **settings)
        (story,) = writer.stories(1, seed)
        # It is chosen among whole candidates, so it is shown only once it has won.
        for end in range(FRAME_CHARACTERS, len(story.text), FRAME_CHARACTERS):
            yield highlighted(story.text[:end], writer.request), ""
            time.sleep(FRAME_SECONDS)
        details = f"Seed {story.seed}. The best of {story.candidates} stories."
        yield highlighted(story.text, writer.request), details

    def _chat_tab(self) -> None:
        history = gr.Chatbot(label="Conversation", render_markdown=False, buttons=[])
        message, system = gr.Textbox(label="Message"), gr.Textbox(label="System prompt")
        self._buttons("Send", self._reply, [message, system, history], [message, history])

    def _reply(
        self, message: str, system: str, history: list[dict[str, Any]], *sliders: Any
    ) -> Iterator[tuple[object, list[dict[str, str]]]]:
        if not message.strip():
            return
        turns = [(turn["role"], html.unescape(turn["content"][0]["text"])) for turn in history]
        turns.append(("user", message))
        messages = [{"role": role, "content": text} for role, text in turns]
        settings = _settings(*sliders)
        pieces = stream_chat(
            self.model, self.tokenizer, messages, system=system or None, **settings
        )
        yield "", _bubbles(turns)
        for reply in _growing("", pieces):
            yield gr.skip(), _bubbles([*turns, ("assistant", reply)])

    def _continue_tab(self) -> None:
        text = gr.Textbox(label="Text", lines=12, interactive=False, buttons=["copy"], render=False)
        with gr.Row():
            with gr.Column(scale=2):
                start = gr.Textbox("Once upon a time", label="Beginning", lines=4)
                length = gr.Slider(1, 1000, 200, step=1, label="New tokens")
                self._buttons("Continue", self._go_on, [start, length], [text])
            with gr.Column(scale=3):
                text.render()

    def _go_on(self, text: str, length: int, *sliders: Any) -> Iterator[str]:
        settings = _settings(*sliders)
        settings["max_new_tokens"] = int(length)
        yield from _growing(text, stream_text(self.model, self.tokenizer, text, **settings))


def serve(
    model: LanguageModel, tokenizer: TextTokenizer, name: str, host: str, port: int | None
) -> None:
    fonts = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])
    Playground(model, tokenizer).page(name).launch(
        server_name=host, server_port=port, share=False, theme=fonts, css=STYLE, footer_links=[]
    )
