"""`atom-hf generate`."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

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

FILE_FLAGS = ("output", "prompt_column", "output_column", "encoding", "threshold", "probabilities")


def add_to(commands: Commands) -> None:
    summary = "answer a prompt or each row of a file, or continue a text"
    parser = add_command(commands, "generate", summary, _generate)
    parser.add_argument("prompt", nargs="?", help="default: standard input, if it is piped")
    parser.add_argument("--raw", action="store_true", help="continue the text, with no template")
    parser.add_argument("--stop", action="append", help="end before this text; may be repeated")
    add_answers(parser)
    add_model(parser)
    add_device(parser)
    add_sampling(parser)

    files = parser.add_argument_group("file to file")
    files.add_argument("--input", help="a table, JSON lines, or a text with a prompt on each line")
    files.add_argument("--output", type=Path, help="a new .jsonl, .csv, .tsv or .xlsx file")
    files.add_argument("--prompt_column", nargs="+", help="default: prompt, text or the like")
    files.add_argument("--output_column", help="the column to add (default: response)")
    files.add_argument("--encoding", help="of the input (default: utf-8)")
    files.add_argument("--threshold", type=float, help="leave a less probable label empty")
    files.add_argument("--probabilities", action="store_const", const=True, help="add each label's")


def _generate(options: Namespace) -> None:
    if options.input:
        return _answer_file(options)
    if given := [name for name in FILE_FLAGS if getattr(options, name) is not None]:
        raise AtomError(f"--{given[0]} is for a file of prompts, which --input names.")
    prompt = _piped() if options.prompt is None else options.prompt
    print_pieces(_pieces(options, prompt))


def _piped() -> str:
    with suppress(OSError):  # such as a closed one
        if sys.stdin and not sys.stdin.isatty():
            return "".join(piped_lines()).removesuffix("\n")
    return ""


def _pieces(options: Namespace, prompt: str) -> Iterator[str]:
    """A reply alone, or a continuation after its prompt."""
    from atom_hf.modeling.generation import stream_text
    from atom_hf.tasks.prompting import as_messages, continuation_lead

    allowed, settings = answers(options), sampling(options) | {"stop": options.stop}
    model, tokenizer = open_for_inference(options)
    lead = "" if options.raw else continuation_lead(tokenizer, prompt)
    if lead is not None and not allowed:
        _refuse_system(options)
        pieces = stream_text(model, tokenizer, lead + prompt, **settings)
        yield prompt + next(pieces, "")  # so that a notice comes before the text
        yield from pieces
        return
    if lead is None and not prompt.strip():
        raise AtomError("Give this model a prompt to answer, or pass --raw to let it write freely.")
    from atom_hf.tasks.responder import Responder

    responder = Responder(model, tokenizer, raw=options.raw, **allowed, **settings)
    yield from responder.stream(responder.prompt(as_messages(prompt, options.system), trusted=True))


def _refuse_system(options: Namespace) -> None:
    if options.system:
        raise AtomError("--system has no place in a text that is continued. Use a chat model.")


def _answer_file(options: Namespace) -> None:
    if options.prompt is not None or not options.output:
        raise AtomError("--input takes the place of a prompt, and needs --output.")
    from atom_hf import prompt_formats
    from atom_hf.data.sources import TEST, Source
    from atom_hf.tasks.file_to_file import Job, respond_to_file
    from atom_hf.tasks.responder import Responder

    reading = {"prompt_column": options.prompt_column, "encoding": options.encoding}
    source = Source.parse(options.input, streaming=True, **reading).locate(splits=TEST)
    allowed, settings = answers(options), sampling(options) | {"stop": options.stop}
    settings["threshold"] = (options.threshold or 0) if options.probabilities else options.threshold
    model, tokenizer = open_for_inference(options)
    opens_stories = prompt_formats.prompt_format(tokenizer) == "story" and not (
        options.raw or allowed
    )
    job = Job(
        source,
        options.output.expanduser(),
        identity=(_model_stamp(options.model), options.raw, allowed, settings),
        column=options.output_column or "response",
        system=options.system,
        all_probabilities=bool(options.probabilities),
        opens_stories=opens_stories,
    )
    raw = options.raw or opens_stories
    respond_to_file(Responder(model, tokenizer, raw=raw, **allowed, **settings), job)


def _model_stamp(model: str) -> object:
    """It changes if a folder is trained again."""
    if not (folder := Path(model).expanduser()).is_dir():
        return model
    weights = sorted(folder.glob("*.safetensors"))
    return str(folder.resolve()), [file.stat().st_mtime_ns for file in weights]
