"""`atom-hf chat`."""

import logging
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress

from atom_hf.cli.console import piped_lines
from atom_hf.cli.options import (
    Commands,
    add_command,
    add_device,
    add_model,
    add_sampling,
    open_for_inference,
    sampling,
)
from atom_hf.cli.replies import add_answers, answers, print_pieces
from atom_hf.modeling.errors import AtomError

logger = logging.getLogger(__name__)

NOTES = {
    "raw": "A base model only continues your text. `atom-hf sft` teaches it to reply.",
    "story": "This model writes stories. `atom-hf story` asks for one in the way that it knows.",
    "prompt": "This model answers each message on its own.",
}


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "chat", "talk to a model", _chat)
    add_model(parser)
    add_answers(parser)
    add_device(parser)
    add_sampling(parser)


def _chat(options: Namespace) -> None:
    from atom_hf.tasks.prompting import Message, as_messages
    from atom_hf.tasks.responder import Responder

    allowed = answers(options)
    model, tokenizer = open_for_inference(options)
    responder = Responder(model, tokenizer, **allowed, **sampling(options))
    if note := NOTES.get(responder.prompter.format):
        logger.info(note)
    history: list[Message] = []
    is_terminal = sys.stdin.isatty()
    for line in _typed_lines() if is_terminal else (line.rstrip("\n") for line in piped_lines()):
        if line.strip() == "/exit":
            return
        if line.strip() == "/clear":
            history.clear()
        elif line.strip():
            asked = [*history, {"role": "user", "content": line}]
            try:
                reply = print_pieces(
                    responder.stream(responder.prompt(as_messages(asked, options.system)))
                )
            except (AtomError, KeyboardInterrupt) as stop:
                if not is_terminal:
                    raise
                logger.warning(f"error: {stop}" if isinstance(stop, AtomError) else "")
            else:
                history = [*asked, {"role": "assistant", "content": reply}]


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  It gives `input` editing and a history.

    end = "Ctrl-Z" if sys.platform == "win32" else "Ctrl-D"
    logger.info(f"/clear starts again, Ctrl-C stops a reply, and /exit or {end} leaves.")
    is_shown = sys.stdout.isatty()  # `input` would write its prompt among the results
    while True:
        try:
            yield input("> " * is_shown)
        except EOFError:
            print(file=sys.stderr)
            return
