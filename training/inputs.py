"""What a run starts from: its model, its tokenizer and its data."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedModel

from atom_hf import hardware, prompt_formats
from atom_hf.data.encoding import Encoder
from atom_hf.data.preview import preview
from atom_hf.data.records import Documents, Examples
from atom_hf.data.sources import EXAMPLES, VALIDATION, Source
from atom_hf.formats.configs import BUNDLED
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.generation import end_tokens, generate_text
from atom_hf.training import models
from atom_hf.training.data import format_1
from atom_hf.training.data.corpus import Data, prepare
from atom_hf.training.plan import sequence_length
from atom_hf.training.run_folder import RunFolder
from atom_hf.training.settings import Settings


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


def with_default_inputs(settings: Settings) -> Settings:
    if not settings.data and settings.task == "pretrain":
        raise AtomError("Give --data: text files, a folder or a hub data set. See --help.")
    if not settings.model and not settings.shape:
        start = {"model": BUNDLED} if settings.task == "sft" else {"shape": "mini"}
        settings = dataclasses.replace(settings, **start)  # type: ignore[arg-type]
    return dataclasses.replace(settings, data=settings.data or [EXAMPLES])


def load_inputs(settings: Settings, earlier: RunFolder | None) -> Inputs:
    """`earlier` is a run to resume, whose data is read as its format has it."""
    old = earlier if earlier and earlier.record()["format"] == 1 else None
    sources = _locate(settings, as_format_1=bool(old))
    start, encoder, length = _open_model(settings, sources, old)
    arguments = sources.train, sources.validation, encoder, length, settings.task == "sft"
    if old:
        seed = settings.trainer.get("data_seed", settings.trainer.get("seed", 42))
        data = format_1.prepare(*arguments, seed)
    else:
        data = prepare(*arguments, settings.trainer.get("data_seed", 0), start.seen)
    _record_prompt_format(encoder, data)
    return Inputs(sources, start, data, length)


def preview_inputs(settings: Settings) -> str:
    sources = _locate(settings)
    _, encoder, length = _open_model(settings, sources)
    form = Examples(length) if settings.task == "sft" else Documents()
    return "\n".join(preview(source, encoder, form) for source in sources.train)


def save_inputs(inputs: Inputs, folder: Path) -> None:
    """Writes what a checkpoint keeps of its inputs."""
    inputs.start.tokenizer.save_pretrained(folder)
    inputs.data.seen.write(folder)
    if not (folder / "generation_config.json").exists():  # peft saves none
        inputs.start.model.generation_config.save_pretrained(folder)


def _locate(settings: Settings, as_format_1: bool = False) -> Sources:
    train = settings.sources(settings.data)
    validation = settings.sources(settings.eval_data, training=False)
    text = settings.sources(settings.tokenizer_data)
    # The start of a hub data set is all that these need, so the rest is not downloaded.
    if settings.preview or (settings.max_tokens and len(train) == 1 and not as_format_1):
        train = [_streamed(source) for source in train]
    train = [_with_stream_budget(source, settings, len(train)) for source in train]
    if as_format_1:
        return Sources(*(list(map(format_1.locate, group)) for group in (train, validation, text)))
    examples = settings.task == "sft"
    train = [source.locate(examples) for source in train]
    validation = [source.locate(examples, VALIDATION) for source in validation]
    beside = [source.validation() for source in train if source.validation_files]
    return Sources(train, validation or beside, [source.locate() for source in text])


def _streamed(source: Source) -> Source:
    is_undecided = source.on_hub and source.streaming is None
    return dataclasses.replace(source, streaming=True) if is_undecided else source


def _with_stream_budget(source: Source, settings: Settings, sources: int) -> Source:
    """A stream may be endless, so it is read only as far as the run needs."""
    if not (source.streaming and source.on_hub) or source.tokens or source.records:
        return source
    if not settings.max_tokens and not settings.preview:
        raise AtomError(f"Streaming {source.path} needs a budget. Pass --max_tokens.")
    budget = settings.max_tokens // sources if settings.max_tokens else None
    return dataclasses.replace(source, tokens=budget)


def _open_model(
    settings: Settings, sources: Sources, format_1_run: RunFolder | None = None
) -> tuple[models.Start, Encoder, int]:
    """Also returns the sequence length."""
    if not settings.shape:
        start = models.from_weights(settings, any_tokenizer=bool(format_1_run))
    elif format_1_run and not settings.tokenizer:
        start = models.from_scratch(settings, format_1.tokenizer_of(format_1_run.path))
    else:
        text = sources.tokenizer or ([] if settings.task == "sft" else sources.train)
        tokenizer = models.new_tokenizer(settings, text, sources.validation)
        start = models.from_scratch(settings, tokenizer)
    model = start.model
    if hardware.is_sharded(settings.trainer) and model.config.model_type == "atom":
        raise AtomError(
            "FSDP would save an Atom without its code. Start from a plain Llama "
            "(`atom-hf export --format llama` writes one), or launch without FSDP."
        )
    encoder = Encoder(start.tokenizer, end_tokens(model, start.tokenizer))
    return start, encoder, sequence_length(settings, model.config.max_position_embeddings)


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


def sample(model: PreTrainedModel, inputs: Inputs) -> str:
    """The model's own continuation of a validation prompt, or of a document's first tokens."""
    data, tokenizer = inputs.data, inputs.start.tokenizer
    sequence = (data.validation if len(data.validation) else data.train)[0]
    is_example = "trained" in sequence
    prompt_tokens = int((sequence["trained"] > 0).argmax()) if is_example else 4
    prompt = tokenizer.decode(sequence["input_ids"][:prompt_tokens].tolist())
    text = generate_text(
        model.eval(),
        tokenizer,
        prompt.removeprefix(tokenizer.eos_token),
        max_new_tokens=200 if is_example else 80,
        temperature=0.7,
        top_k=50,
        seed=0,
    )
    return str(text)
