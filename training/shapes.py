"""The shape of a model from scratch: a preset or a file, or the one that suits the text and budget.

The rules are fitted to the runs in docs/benchmarks.md.
"""

import math
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from atom_hf.data.documents import read_passages
from atom_hf.data.rows import Report
from atom_hf.data.sources import Source
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.strict_loading import read_json
from atom_hf.training import cost
from atom_hf.training.config import ShapeConfig, TrainingConfig
from atom_hf.training.plan import SMALLEST_BATCH
from atom_hf.training.repeats import default_tokens, useful_epochs
from atom_hf.validation import Count, validated


class Shape(BaseModel):
    """The fields of a Llama's config.json. Those that are not named here are handed on."""

    model_config = ConfigDict(frozen=True, extra="allow")

    hidden_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    intermediate_size: Count
    max_position_embeddings: Count
    vocab_size: Count = 8192

    @property
    def layer_parameters(self) -> int:
        per_layer = self.hidden_size * (4 * self.hidden_size + 3 * self.intermediate_size)
        return self.num_hidden_layers * per_layer


def _shape(*sizes: int) -> Shape:
    return Shape(**dict(zip(Shape.model_fields, sizes, strict=True)))


PRESETS = {
    "mini": _shape(256, 4, 4, 768, 512, 4096),
    "horizon": _shape(320, 6, 5, 864, 128, 8192),
    "atom": _shape(512, 8, 8, 1344, 512, 8192),
}
# What the planner chooses from, smallest first.
LADDER = (
    _shape(96, 2, 2, 288, 512, 2048),
    _shape(128, 2, 2, 384, 512, 4096),
    _shape(128, 4, 2, 384, 512, 4096),
    _shape(192, 4, 3, 576, 512, 4096),
    _shape(256, 4, 4, 768, 512, 4096),
    _shape(320, 6, 5, 864, 512, 8192),
    _shape(512, 8, 8, 1344, 512, 8192),
    _shape(768, 12, 12, 2048, 1024, 16384),
)
TOKENS_PER_PARAMETER = 1.25  # of the layers, at least
TOKENS_PER_ENTRY, SMALLEST_VOCABULARY = 100, 2048  # of text, for each entry of the vocabulary
BYTES_PER_TOKEN = 3.5  # roughly, before there is a tokenizer
MEASURED_BYTES = 2**25  # of a source; past that, its files' sizes will do
HUB_BYTES = 2**31  # for a hub data set, which is not read twice


def choose_shape(config: TrainingConfig, sources: list[Source]) -> Shape:
    """Flags such as --hidden_size change the shape that was named or planned."""
    sizes = config.model_dump(include=set(ShapeConfig.model_fields), exclude_none=True)
    if config.shape:
        base = _named(config.shape)
    elif config.hidden_size:
        base = min(LADDER, key=lambda rung: abs(rung.hidden_size - sizes["hidden_size"]))
    else:
        base = _planned(config, sum(map(_text_tokens, sources)))
    if not config.shape and config.sequence_length:
        sizes.setdefault(
            "max_position_embeddings", max(base.max_position_embeddings, config.sequence_length)
        )
    if (width := sizes.get("hidden_size", base.hidden_size)) != base.hidden_size:
        head_dim = next((size for size in (64, 32, 16) if width % size == 0), width)
        sizes = {"num_attention_heads": width // head_dim, "intermediate_size": 3 * width} | sizes
    return base.model_copy(update=sizes)


def _named(name: str) -> Shape:
    if name in PRESETS:
        return PRESETS[name]
    if not Path(name).is_file():
        raise AtomError(f"--shape {name} is neither a config file nor one of {', '.join(PRESETS)}.")
    given = read_json(Path(name))
    for ignored in ("model_type", "architectures", "dtype", "torch_dtype"):
        given.pop(ignored, None)
    return validated(Shape, given, f"In {name}, ")


def _planned(config: TrainingConfig, text_tokens: float) -> Shape:
    """The largest shape that the run can give enough tokens, counting only useful repeats."""
    useful = useful_epochs(text_tokens) * text_tokens
    entries = 2 ** int(math.log2(max(SMALLEST_VOCABULARY, text_tokens / TOKENS_PER_ENTRY)))
    ladder = [
        rung.model_copy(update={"vocab_size": min(rung.vocab_size, entries)}) for rung in LADDER
    ]

    def is_well_trained(shape: Shape) -> bool:
        parameters = shape.layer_parameters + shape.vocab_size * shape.hidden_size
        if config.time:
            rate = cost.tokens_per_second(config, parameters, shape.vocab_size, shape.hidden_size)
            tokens = cost.training_seconds(config.time) * rate
        elif config.max_steps:
            batch = (config.batch_size or 0) * shape.max_position_embeddings
            tokens = config.max_steps * (batch or SMALLEST_BATCH)
        elif config.num_train_epochs:
            tokens = config.num_train_epochs * text_tokens
        else:
            tokens = config.max_tokens or default_tokens(text_tokens)
        return min(tokens, useful) >= TOKENS_PER_PARAMETER * shape.layer_parameters

    return next(filter(is_well_trained, reversed(ladder)), ladder[0])


def _text_tokens(source: Source) -> float:
    size = 0 if source.files else HUB_BYTES
    for passage in read_passages(source, Report()) if source.files else ():
        if (size := size + len(passage.text.encode())) > MEASURED_BYTES:
            size = max(size, sum(file.stat().st_size for file in source.files))
            break
    return min(size / BYTES_PER_TOKEN, source.tokens or math.inf)
