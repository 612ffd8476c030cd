"""`atom-hf story`."""

import dataclasses
import json
from argparse import Namespace

from atom_hf.cli.options import (
    Commands,
    add_command,
    add_device,
    add_model,
    add_sampling,
    open_for_inference,
    sampling,
)
from atom_hf.stories.request import FIELDS, Request
from atom_hf.stories.text import FEATURES


def add_to(commands: Commands) -> None:
    story = add_command(commands, "story", "write a story that uses your words", _story)
    for flag, summary in {
        "--words": "such as Amara,lantern,brave",
        "--names": "the hero's first, such as Robin:girl (default: the capitalised words)",
        "--features": f"any of {', '.join(FEATURES)}",
    }.items():
        story.add_argument(flag, nargs="+", action="extend", help=summary)
    story.add_argument("--summary")
    story.add_argument("--sentence", help="a sentence that must appear")
    story.add_argument("--count", type=int, default=1, help="how many different stories")
    story.add_argument("--json", action="store_true", help="also say how much help it needed")
    add_model(story)
    add_device(story)
    add_sampling(story)


def _story(options: Namespace) -> None:
    from atom_hf.stories.writing import write_stories

    asked = {name: getattr(options, name) for name in FIELDS}
    Request.parse(**asked)  # so that a mistake is reported before the model loads
    model, tokenizer = open_for_inference(options)
    stories = write_stories(model, tokenizer, options.count, **asked, **sampling(options))
    if options.json:
        print(*(json.dumps(dataclasses.asdict(story)) for story in stories), sep="\n")
    else:
        print(*stories, sep="\n\n* * *\n\n")
