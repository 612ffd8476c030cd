"""Flags that several commands share. A slow import waits until the function that needs it."""

import dataclasses
import logging
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace, _AppendAction, _SubParsersAction
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args, get_origin

from atom_hf.devices import RULE, announce_device
from atom_hf.formats.sources import BUNDLED, is_local, locate
from atom_hf.modeling.sampling import Sampling

if TYPE_CHECKING:
    from pydantic import BaseModel
    from transformers import PreTrainedModel, PreTrainedTokenizerFast

    from atom_hf.data.sources import Source
    from atom_hf.modeling.interfaces import LanguageModel, TextTokenizer

logger = logging.getLogger(__name__)

DEVICE_NAMES = "cpu, cuda, cuda:N, mps or xpu"
type Commands = _SubParsersAction[ArgumentParser]


def add_command(
    commands: Commands, name: str, summary: str, run: Callable[[Namespace], None]
) -> ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.set_defaults(run=run, parser=parser)
    return parser


def parse(parser: ArgumentParser, arguments: Sequence[str]) -> Namespace:
    options, unknown = parser.parse_known_args(arguments)
    if unknown:
        from atom_hf.validation import unknown_flag

        raise unknown_flag(unknown[0], options.parser._option_string_actions)
    note_repeats(options.parser, arguments)
    return options


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--model", default=BUNDLED, help=f"a folder or repo id (default: {BUNDLED})"
    )


def shown_name(source: str) -> str:
    """A folder is named without its path, which a client or a visitor has no need to see."""
    return Path(source).resolve().name if is_local(source) else source


def add_device(parser: ArgumentParser) -> None:
    parser.add_argument("--device", type=_device_name, help=f"{DEVICE_NAMES} (default: {RULE})")


def _device_name(text: str) -> str:
    """So that a misspelling is refused before torch is imported."""
    if not re.fullmatch(r"auto|cpu|(cuda|mps|xpu)(:\d+)?", text):
        raise ArgumentTypeError(f"{text!r} is no device. Use {DEVICE_NAMES}.")
    return text


def open_model(
    source: str, device: str | None = None
) -> tuple[PreTrainedModel, PreTrainedTokenizerFast]:
    """A torch model, for what the CPU engine does not do."""
    from atom_hf.loading import load_merged

    return load_merged(source, Path(locate(source)), announce_device(device))


def open_for_inference(options: Namespace) -> tuple[LanguageModel, TextTokenizer]:
    from atom_hf.inference.loading import load_for_inference

    given = vars(options)
    return load_for_inference(options.model, given.get("device"), given.get("quantize"))


def add_quantize(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--quantize", choices=["int8"], help="round the weights, for speed on a CPU"
    )


def add_sampling(parser: ArgumentParser) -> None:
    for setting in dataclasses.fields(Sampling):
        parser.add_argument(f"--{setting.name}", type=type(setting.default))
    add_quantize(parser)
    parser.add_argument("--seed", type=int)


def sampling(options: Namespace) -> dict[str, Any]:
    names = [setting.name for setting in dataclasses.fields(Sampling)]
    return {name: getattr(options, name) for name in (*names, "quantize", "seed")}


def add_data(parser: ArgumentParser, required: bool = False) -> None:
    from atom_hf.data.config import ReadingConfig

    summary = "files, folders, globs or hub data sets"
    parser.add_argument("--data", nargs="+", action="extend", required=required, help=summary)
    add_fields(parser, ReadingConfig)


def reading(options: Namespace) -> dict[str, Any]:
    from atom_hf.data.config import ReadingConfig

    return {name: getattr(options, name) for name in ReadingConfig.model_fields}


def sources(options: Namespace) -> list[Source]:
    from atom_hf.data.config import ReadingConfig
    from atom_hf.data.sources import Source
    from atom_hf.validation import validated

    defaults = validated(ReadingConfig, reading(options)).source_defaults()
    return [Source.parse(path, streaming=True, **defaults).locate() for path in options.data]


def add_fields(parser: ArgumentParser, config: type[BaseModel]) -> None:
    """A flag for each field. Its words are left for the config to convert."""
    for name, field in config.model_fields.items():
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        kinds = get_args(field.annotation) or (field.annotation,)
        form: dict[str, Any] = {}
        if bool in kinds:
            form = {"nargs": "?", "const": True}
        elif get_origin(getattr(kinds[0], "__origin__", None)) is list:
            form = {"nargs": "+", "action": "extend"}
        parser.add_argument(*spellings, help=(field.description or "").replace("%", "%%"), **form)


def note_repeats(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    """A flag that takes a list gathers its values. Of any other, the last one counts."""
    flags = parser._option_string_actions
    named = (word.partition("=")[0] for word in arguments)
    for action, times in Counter(flags[name] for name in named if name in flags).items():
        if times > 1 and not isinstance(action, _AppendAction):
            logger.warning(f"--{action.dest} is given {times} times. Only the last counts.")
