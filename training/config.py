"""What a run is asked to do. Flags, recipes and keywords all become one `TrainingConfig`.

A setting that is None was not given, and is left to the plan. Each group's docstring is its
heading in `--help`, where settings with the same description share a line.
"""

import dataclasses
import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, model_validator

from atom_hf.data.config import ReadingConfig
from atom_hf.data.sources import Source
from atom_hf.hub.licenses import check_license
from atom_hf.modeling.errors import AtomError
from atom_hf.validation import Count, Many, Place, Seconds, unknown_flag

Task = Literal["pretrain", "sft"]
Device = Literal["auto", "cpu", "cuda", "mps"]  # CUDA_VISIBLE_DEVICES chooses among GPUs
LENGTHS = ("time", "max_tokens", "max_steps", "num_train_epochs")
NO_SHARDING = (
    "a model is never sharded: launch without it, and save memory with --gradient_checkpointing "
    "or --lora_rank"
)
UNSUPPORTED = {
    "auto_find_batch_size": "lower --per_device_train_batch_size; the batch size stays as it is",
    "batch_eval_metrics": "validation measures only the loss",
    "deepspeed": NO_SHARDING,
    "enable_jit_checkpoint": "SIGTERM already saves a checkpoint",
    "fsdp": NO_SHARDING,
    "greater_is_better": "validation measures only the loss",
    "ignore_data_skip": "a resumed run would see some data twice",
    "push_to_hub": "it would publish the whole run folder; upload the finished model instead",
    "resume_from_checkpoint": "run the same command again, and it resumes by itself",
    "save_on_each_node": "the first process saves, and sends the others what they resume from",
    "save_only_model": "such a checkpoint cannot be resumed",
    "train_sampling_strategy": "batches hold no padding, so the order is always a seeded shuffle",
    "use_liger_kernel": "training already fuses the head with its loss, as Liger does",
}


def _mapping_from_text(value: object) -> object:
    """A flag spells a mapping in JSON, or in YAML's flow style."""
    if not (isinstance(value, str) and value.startswith("{")):
        return value
    try:
        return json.loads(value)  # first, since YAML takes 1e-5 for text
    except ValueError:
        try:
            return yaml.safe_load(value)
        except yaml.YAMLError:
            raise ValueError("it should be a mapping, as in {name: value}") from None


Entry = Annotated[Place | dict[str, object], BeforeValidator(_mapping_from_text)]
Options = Annotated[dict[str, object], BeforeValidator(_mapping_from_text)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
# YAML reads "no" as false.
Strategy = Annotated[str, BeforeValidator(lambda value: "no" if value is False else value)]


class ModelConfig(BaseModel):
    """Model"""

    model: Place | None = Field(None, description="start from a folder, a repo id or atom-mini")
    shape: Place | None = Field(None, description="or from scratch: mini, horizon, atom or a file")
    lora_rank: Count | None = Field(None, description="train a LoRA adapter")
    lora_alpha: Positive | None = Field(None, description="train a LoRA adapter")
    tokenizer: Place | None = Field(None, description="default: the model's, or a new one")
    tokenizer_data: Many[Entry] | None = Field(None, description="for a new one")
    tokenizer_documents: Count | None = Field(None, description="for a new one")
    special_tokens: Many[str] | None = Field(None, description="for a new one")


class ShapeConfig(BaseModel):
    """Sizes from scratch (default: to suit the text and the run's length)"""

    hidden_size: Count | None = Field(None, description="")
    num_hidden_layers: Count | None = Field(None, description="")
    num_attention_heads: Count | None = Field(None, description="")
    num_key_value_heads: Count | None = Field(None, description="")
    intermediate_size: Count | None = Field(None, description="")
    max_position_embeddings: Count | None = Field(None, description="")
    vocab_size: Count | None = Field(None, description="")


class DataConfig(BaseModel):
    """Data"""

    data: Many[Entry] | None = Field(None, description="files, folders, globs or hub data sets")
    eval_data: Many[Entry] | None = Field(None, description="default: 5% of --data is held out")
    eval_tokens: Count | None = Field(None, description="the most tokens to validate on")
    streaming: bool | None = Field(None, description="read hub data without downloading it all")
    preview: bool = Field(False, description="show a few records, and train nothing")


class OptimizationConfig(BaseModel):
    """Training"""

    time: Seconds | None = Field(None, description="the run's length, such as 10m")
    max_tokens: Count | None = Field(None, description="or any of these")
    max_steps: Count | None = Field(None, description="or any of these")
    num_train_epochs: Positive | None = Field(None, description="or any of these")
    sequence_length: Count | None = Field(None, description="tokens in a window or example")
    batch_size: Count | None = Field(None, description="sequences a step, over all processes")
    optimizer: Literal["muon", "adamw"] | None = Field(None, description="muon or adamw")
    learning_rate: Positive | None = Field(None, description="the second: with muon")
    embedding_learning_rate: Positive | None = Field(None, description="the second: with muon")
    input_noise: float | None = Field(None, ge=0, le=1, description="for repeats; 0 turns it off")
    grow_layers: bool | None = Field(None, description="shortcuts from scratch; 0 turns each off")
    sampled_softmax: int | None = Field(
        None, ge=0, description="shortcuts from scratch; 0 turns each off"
    )
    word_weight: Count | None = Field(None, description="of a story's requested words")
    device: Device | None = Field(None, description="default: a GPU if there is one")
    threads: Count | None = Field(None, description="per process (default: all cores)")


class OutputConfig(BaseModel):
    """Output"""

    output_dir: Place | None = Field(None, description="default: runs/pretrain or runs/sft")
    dry_run: bool = Field(False, description="show the plan, its time and its memory")
    overwrite: bool = Field(False, description="replace the run that is there")
    license: str | None = Field(None, description="for the model card, such as apache-2.0")


class TrainerConfig(BaseModel):
    """The other `TrainingArguments` that the plan reads or chooses"""

    seed: Seed = 42
    data_seed: Seed | None = None
    per_device_train_batch_size: Count | None = None
    per_device_eval_batch_size: Count | None = None
    gradient_accumulation_steps: Count | None = None
    dataloader_drop_last: bool | None = None
    optim: str | None = None
    lr_scheduler_type: str | None = None
    lr_scheduler_kwargs: Options | None = None
    warmup_steps: float | None = Field(None, ge=0, allow_inf_nan=False)
    weight_decay: float | None = None
    adam_beta1: float | None = None
    adam_beta2: float | None = None
    adam_epsilon: float | None = None
    use_cpu: bool | None = None
    ddp_backend: str | None = None
    ddp_timeout: Count | None = None
    label_smoothing_factor: float | None = Field(None, ge=0, le=1)
    bf16: bool | None = None
    fp16: bool | None = None
    torch_compile: bool | None = None
    activation_checkpointing: bool | None = None
    gradient_checkpointing: bool | None = None  # the library's older name for the same
    eval_strategy: Strategy | None = None
    eval_steps: float | None = None
    save_strategy: Strategy | None = None
    save_steps: float | None = None
    logging_strategy: Strategy | None = None
    load_best_model_at_end: bool | None = None
    save_total_limit: int | None = None


GROUPS = (ModelConfig, ShapeConfig, DataConfig, ReadingConfig, OptimizationConfig, OutputConfig)


class TrainingConfig(
    ModelConfig,
    ShapeConfig,
    DataConfig,
    ReadingConfig,
    OptimizationConfig,
    OutputConfig,
    TrainerConfig,
):
    """Takes any other field of `TrainingArguments` too, and hands it on to the Trainer."""

    model_config = ConfigDict(frozen=True, extra="allow", coerce_numbers_to_str=True)

    task: Task
    timed_lengths: list[tuple[int, int]] | None = None  # in the recipe of a run under --time
    from_recipe: frozenset[str] = frozenset()  # such a value may be fitted to a smaller run
    model_was_loaded: bool = False  # so `model` is a temporary copy

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.model and self.shape:
            raise AtomError("Give --model (from weights) or --shape (from scratch), not both.")
        if self.model and (sizes := sorted(self.model_fields_set & set(ShapeConfig.model_fields))):
            raise AtomError(f"--{sizes[0]} shapes a new model. Leave out --model to use it.")
        if len(lengths := [name for name in LENGTHS if getattr(self, name)]) > 1:
            raise AtomError(f"--{' and --'.join(lengths)} each set the run's length. Give one.")
        if self.bf16 and self.fp16:
            raise AtomError("Give --bf16 or --fp16, not both.")
        if self.license:
            check_license(self.license)
        if extra := self.model_extra:
            extra |= {name: _training_argument(name, value) for name, value in extra.items()}
        return self

    @property
    def lora_scale(self) -> float | None:
        return self.lora_rank and (self.lora_alpha or 2.0 * self.lora_rank)

    def changed(self, **changes: object) -> Self:
        return self.model_copy(update=changes)

    def with_defaults(self, **defaults: object) -> Self:
        unset = [name for name in defaults if getattr(self, name, None) is None]
        return self.changed(**{name: defaults[name] for name in unset})

    def training_arguments(self) -> dict[str, object]:
        """The settings that `TrainingArguments` takes."""
        return self.model_dump(include=set(_training_argument_types()), exclude_none=True)

    def sources(self, entries: Sequence[object] | None, training: bool = True) -> list[Source]:
        defaults = self.source_defaults() | {"streaming": self.streaming}
        if not training:
            defaults |= {"split": None, "exclude": None}
        return [Source.parse(entry, **defaults) for entry in entries or ()]


def _training_argument_types() -> dict[str, Any]:
    from transformers import TrainingArguments  # slow to import

    return {field.name: field.type for field in dataclasses.fields(TrainingArguments)}


def _training_argument(name: str, value: object) -> object:
    """The value, in the type that `TrainingArguments` declares for it."""
    if name not in (types := _training_argument_types()):
        known = (*TrainingConfig.model_fields, *types)
        raise unknown_flag(f"--{name}", [f"--{other}" for other in known])
    if name in UNSUPPORTED and str(value).lower() not in ("none", "false", "0", "", "random"):
        raise AtomError(f"--{name} is not supported: {UNSUPPORTED[name]}.")
    try:
        return None if name in UNSUPPORTED else TypeAdapter(types[name]).validate_python(value)
    except ValueError as error:
        raise AtomError(f"--{name} cannot be {value!r}: it takes {types[name]}.") from error
