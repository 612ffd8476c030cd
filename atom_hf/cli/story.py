"""`atom-hf story`."""

import dataclasses
import json
from argparse import Namespace

import atom_hf
from atom_hf.cli.options import Commands, add_command, add_model, add_sampling, open_model, sampling
from atom_hf.stories.request import Request
from atom_hf.stories.text import FEATURES


def add_to(commands: Commands) -> None:
    story = add_command(commands, "story", "write a story that uses your words", _story)
    story.add_argument("--words", nargs="+", action="extend", help="such as run,shiny,happy")
    story.add_argument(
        "--features", nargs="+", action="extend", help=f"any of {', '.join(FEATURES)}"
    )
    story.add_argument("--summary")
    story.add_argument("--sentence", help="a sentence that must appear")
    story.add_argument("--json", action="store_true", help="also say how much help it needed")
    add_model(story)
    add_sampling(story)


def _story(options: Namespace) -> None:
    request = Request.parse(options.words, options.features, options.summary, options.sentence)
    model, tokenizer = open_model(options.model)
    story = atom_hf.write_story(model, tokenizer, **vars(request), **sampling(options))
    print(json.dumps(dataclasses.asdict(story)) if options.json else story.text)
