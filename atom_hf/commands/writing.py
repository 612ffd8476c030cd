"""`generate`, `story` and `playground`."""

import dataclasses
import json
from argparse import Namespace
from importlib.util import find_spec
from typing import Any

from atom_hf.commands.options import add_command, add_model, add_sampling, open_model, sampling
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.generation import stream_text
from atom_hf.stories.request import Request
from atom_hf.stories.text import FEATURES
from atom_hf.stories.writing import write_story


def add_to(commands: Any) -> None:
    story = add_command(commands, "story", "write a story that uses your words", _story)
    story.add_argument("--words", nargs="+", help="such as run,shiny,happy")
    story.add_argument("--features", nargs="+", help=f"any of {', '.join(FEATURES)}")
    story.add_argument("--summary")
    story.add_argument("--sentence", help="a sentence that must appear")
    story.add_argument("--json", action="store_true", help="also say how much help it needed")

    generate = add_command(commands, "generate", "continue a text", _generate)
    generate.add_argument("prompt", nargs="?", default="")
    generate.add_argument("--stop", action="append", help="end before this text; may be repeated")
    for parser in (story, generate):
        add_model(parser)
        add_sampling(parser)

    playground = add_command(commands, "playground", "try a model in the browser", _playground)
    add_model(playground)
    playground.add_argument("--host", default="127.0.0.1", help="default: this machine only")
    playground.add_argument("--port", type=int, help="default: the first free one from 7860")


def _story(options: Namespace) -> None:
    request = Request.parse(options.words, options.features, options.summary, options.sentence)
    model, tokenizer = open_model(options.model)
    story = write_story(model, tokenizer, **vars(request), **sampling(options))
    print(json.dumps(dataclasses.asdict(story)) if options.json else story.text)


def _generate(options: Namespace) -> None:
    model, tokenizer = open_model(options.model)
    pieces = stream_text(model, tokenizer, options.prompt, stop=options.stop, **sampling(options))
    print(options.prompt + next(pieces, ""), end="")  # so that a notice comes before the text
    for piece in pieces:
        print(piece, end="", flush=True)
    print()


def _playground(options: Namespace) -> None:
    if not find_spec("gradio"):
        raise AtomError('The playground needs Gradio: pip install "gradio>=6"')
    from atom_hf.playground import serve

    serve(*open_model(options.model), options.host, options.port)
