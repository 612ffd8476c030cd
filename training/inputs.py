"""What a run starts from: its model, its tokenizer and its data."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedTokenizerFast

from atom_hf import prompt_formats
from atom_hf.data.encoding import Encoder
from atom_hf.data.preview import preview
from atom_hf.data.records import Documents, Examples
from atom_hf.data.sources import EXAMPLES, VALIDATION, Source
from atom_hf.formats.configs import BUNDLED
from atom_hf.formats.tokenizer_files import load_tokenizer
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.generation import end_tokens
from atom_hf.training import hosts, models
from atom_hf.training.checkpoints import checkpoint_to_resume
from atom_hf.training.config import ShapeConfig, TrainingConfig
from atom_hf.training.data import format_1
from atom_hf.training.data.corpus import Data, prepare
from atom_hf.training.plan import sequence_length
from atom_hf.training.run_folder import RunFolder
from atom_hf.training.shapes import choose_shape
from atom_hf.training.task import record_task

TIDIED = "tidied_responses"  # in run.json. A run without it resumes on its responses as written.


@dataclass(frozen=True)
class Sources:
    train: list[Source]
    validation: list[Source]
    tokenizer: list[Source]


@dataclass(frozen=True)
class Inputs:
    sources: Sources
    start: models.Start
    data: Data
    length: int  # of a window, or of the longest example
    tidied: bool = True  # whether responses passed through `tidy_responses`


def with_default_inputs(config: TrainingConfig) -> TrainingConfig:
    if not config.data and config.task == "pretrain":
        raise AtomError("Give --data: text files, a folder or a hub data set. See --help.")
    is_from_scratch = config.shape or config.model_fields_set & set(ShapeConfig.model_fields)
    if config.task == "sft" and not is_from_scratch:
        config = config.with_defaults(model=BUNDLED)
    return config.with_defaults(data=[EXAMPLES], output_dir=f"runs/{config.task}")


def load_inputs(config: TrainingConfig, earlier: RunFolder | None) -> Inputs:
    """`earlier` is a run to resume, whose data is read as its format has it."""
    old = _if_format_1(earlier)
    sources = _locate(config, earlier.revisions() if earlier else {}, as_format_1=bool(old))
    start, encoder, length = _open_model(config, sources, earlier)
    encoder.tidies = not earlier or earlier.record().get(TIDIED, False)
    arguments = sources.train, sources.validation, encoder, length, config.task == "sft"
    if old:
        seed = config.seed if config.data_seed is None else config.data_seed
        data = format_1.prepare(*arguments, seed)
    else:
        data = prepare(*arguments, config.data_seed or 0, start.seen)
    _record_prompt_format(encoder, data)
    record_task(start, data if config.task == "sft" and encoder.tidies else None)
    return Inputs(sources, start, data, length, encoder.tidies)


def preview_inputs(config: TrainingConfig) -> str:
    sources = _locate(config, {})
    _, encoder, length = _open_model(config, sources)
    form = Examples(length) if config.task == "sft" else Documents()
    return "\n".join(preview(source, encoder, form) for source in sources.train)


def save_inputs(inputs: Inputs, folder: Path) -> None:
    """Writes what a checkpoint keeps of its inputs."""
    inputs.start.tokenizer.save_pretrained(folder)
    inputs.data.seen.write(folder)
    if not (folder / "generation_config.json").exists():  # peft saves none
        inputs.start.model.generation_config.save_pretrained(folder)


def _locate(
    config: TrainingConfig, revisions: dict[str, str], as_format_1: bool = False
) -> Sources:
    """`revisions` has the commits of hub data sets that name none."""

    def pinned(sources: list[Source]) -> list[Source]:
        return [
            dataclasses.replace(source, revision=source.revision or revisions.get(source.path))
            for source in sources
        ]

    train, text = pinned(config.sources(config.data)), pinned(config.sources(config.tokenizer_data))
    validation = pinned(config.sources(config.eval_data, training=False))
    # The start of a hub data set is all that these need, so the rest is not downloaded.
    if config.preview or (config.max_tokens and len(train) == 1 and not as_format_1):
        train = [_streamed(source) for source in train]
    train = [_with_stream_budget(source, config, len(train)) for source in train]
    if as_format_1:
        return Sources(*(list(map(format_1.locate, group)) for group in (train, validation, text)))
    examples = config.task == "sft"
    train = [source.locate(examples) for source in train]
    validation = [source.locate(examples, VALIDATION) for source in validation]
    beside = [source.validation() for source in train if source.validation_files]
    return Sources(train, validation or beside, [source.locate() for source in text])


def _streamed(source: Source) -> Source:
    is_undecided = source.on_hub and source.streaming is None
    return dataclasses.replace(source, streaming=True) if is_undecided else source


def _with_stream_budget(source: Source, config: TrainingConfig, sources: int) -> Source:
    """A stream may be endless, so it is read only as far as the run needs."""
    if not (source.streaming and source.on_hub) or source.tokens or source.records:
        return source
    if not config.max_tokens and not config.preview:
        raise AtomError(
            f"Streaming {source.path} needs a budget. Pass --max_tokens, or "
            f'--data "{{path: {source.path}, tokens: 20M}}".'
        )
    budget = config.max_tokens // sources if config.max_tokens else None
    return dataclasses.replace(source, tokens=budget)


def _open_model(
    config: TrainingConfig, sources: Sources, earlier: RunFolder | None = None
) -> tuple[models.Start, Encoder, int]:
    """Also returns the sequence length."""
    format_1_run = _if_format_1(earlier)
    if config.model:
        start = models.from_weights(config, earlier, any_tokenizer=bool(format_1_run))
    else:
        shape = hosts.from_first(lambda: choose_shape(config, sources.train))  # by its speed
        if format_1_run and not config.tokenizer:
            tokenizer = hosts.from_first(lambda: _tokenizer_of(format_1_run.path))
        else:
            text = sources.tokenizer or ([] if config.task == "sft" else sources.train)
            tokenizer = models.new_tokenizer(config, shape.vocab_size, text, sources.validation)
        start = models.from_scratch(config, shape, tokenizer)
    model = start.model
    encoder = Encoder(start.tokenizer, end_tokens(model, start.tokenizer))
    return start, encoder, sequence_length(config, model.config.max_position_embeddings)


def _if_format_1(run: RunFolder | None) -> RunFolder | None:
    return run if run and run.record()["format"] == 1 else None


def _tokenizer_of(run: Path) -> PreTrainedTokenizerFast:
    """The one that a run of format 1 trained, which today's rules would not give again."""
    is_finished = (run / "tokenizer.json").exists()
    return load_tokenizer(run if is_finished else checkpoint_to_resume(run) or run)


def _record_prompt_format(encoder: Encoder, data: Data) -> None:
    """Has the tokenizer carry the format that the model is about to learn."""
    tokenizer = encoder.tokenizer
    kinds = {kind for item in data.reports if item["role"] == "train" for kind in item["counts"]}
    trained: prompt_formats.PromptFormat
    template: str | None
    if "chat" in kinds:
        trained, template = "chat", encoder.renderers["chat"].template
    elif "mapped" in kinds:
        template = encoder.renderers["mapped"].template
        is_bare = template == prompt_formats.bare_template(tokenizer, prompt_formats.SEPARATOR)
        trained = "prompt" if is_bare else "chat"
    elif "story" in kinds:
        trained, template = "story", prompt_formats.story_template(tokenizer)
    elif "completion" in kinds:
        trained, template = "prompt", prompt_formats.bare_template(tokenizer)
    elif prompt_formats.prompt_format(tokenizer) == "chat":
        return  # a chat model that reads more text is still one
    else:
        trained, template = "raw", prompt_formats.own_template(tokenizer)
    prompt_formats.record_prompt_format(tokenizer, trained, template)
