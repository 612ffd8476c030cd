"""A web page for trying a model. What the user or the model writes is shown only as text."""

import html
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gradio as gr
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.generation import Options, stream_text
from atom_hf.stories.request import Request
from atom_hf.stories.text import FEATURES
from atom_hf.stories.writing import write_story

FRAME_SECONDS = 0.04
FRAME_CHARACTERS = 24
USERS_AT_ONCE = 4
STYLE = """
#story p { white-space: pre-wrap; font-size: 1.05rem; line-height: 1.6; min-height: 16rem }
#story mark { background: #fed7aa; color: black; border-radius: 0.2em }
"""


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


def _settings(temperature: float, top_k: int, top_p: float, seed: str) -> Options:
    if seed.strip() and not seed.strip().isdecimal():
        raise AtomError("The seed must be a whole number, or empty.")
    chosen = int(seed) if seed.strip() else None
    return {"temperature": temperature, "top_k": int(top_k), "top_p": top_p, "seed": chosen}


def build(model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast) -> gr.Blocks:
    def tell(
        words: str, features: list[str], sentence: str, *sliders: Any
    ) -> Iterator[tuple[str, str]]:
        with _shown_errors():
            request = Request.parse(words, features, None, sentence)
            story = write_story(model, tokenizer, **vars(request), **_settings(*sliders))
        # The story is chosen among whole candidates, so it is shown once it is known to pass.
        for end in range(FRAME_CHARACTERS, len(story.text), FRAME_CHARACTERS):
            yield highlighted(story.text[:end], request), ""
            time.sleep(FRAME_SECONDS)
        yield highlighted(story.text, request), f"Seed {story.seed}. Help needed: {story.help}."

    def go_on(text: str, length: int, *sliders: Any) -> Iterator[str]:
        with _shown_errors():
            settings, shown = _settings(*sliders), 0.0
            settings["max_new_tokens"] = int(length)
            for piece in stream_text(model, tokenizer, text, **settings):
                text += piece
                if time.monotonic() - shown > FRAME_SECONDS:
                    shown = time.monotonic()
                    yield text
        yield text

    with gr.Blocks(title="atom-hf playground", analytics_enabled=False) as page:
        gr.Markdown("# atom-hf playground")
        with gr.Tab("Write a story"), gr.Row():
            with gr.Column(scale=2):
                words = gr.Textbox("run, shiny, happy", label="Words", info="Separated by commas")
                features = gr.CheckboxGroup(list(FEATURES), label="Features")
                sentence = gr.Textbox(label="Sentence", info="Optional. It will appear as written.")
                write = gr.Button("Write", variant="primary")
            with gr.Column(scale=3):
                story = gr.HTML("<p></p>", elem_id="story", container=True, padding=True)
                details = gr.Textbox(label="Details", interactive=False)
        with gr.Tab("Continue a text"), gr.Row():
            with gr.Column(scale=2):
                start = gr.Textbox("Once upon a time", label="Beginning", lines=4)
                length = gr.Slider(1, 1000, 200, step=1, label="New tokens")
                proceed = gr.Button("Continue", variant="primary")
            result = gr.Textbox(label="Text", lines=12, interactive=False, scale=3)
        with gr.Row():
            sliders = [
                gr.Slider(0, 2, 0.7, step=0.05, label="Temperature"),
                gr.Slider(0, 200, 50, step=1, label="Top-k"),
                gr.Slider(0.05, 1, 1, step=0.05, label="Top-p"),
                gr.Textbox(label="Seed", placeholder="Random"),
            ]
        inputs = [words, features, sentence, *sliders]
        gr.on([write.click, words.submit], tell, inputs, [story, details], show_progress="minimal")
        gr.on([proceed.click], go_on, [start, length, *sliders], result, show_progress="minimal")
    return page.queue(default_concurrency_limit=USERS_AT_ONCE)


def serve(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, host: str, port: int | None
) -> None:
    fonts = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])
    build(model, tokenizer).launch(
        server_name=host, server_port=port, share=False, theme=fonts, css=STYLE, footer_links=[]
    )
