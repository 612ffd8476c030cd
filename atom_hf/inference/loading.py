"""Opens a model only to generate with it. A stock checkpoint then needs no torch."""

from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from atom_hf import prompt_formats
from atom_hf.devices import announce_device, why_generate_on_cpu
from atom_hf.engine.checkpoint import open_engine, read_safetensors, supports
from atom_hf.engine.scheduler import Engine
from atom_hf.formats.configs import ModelFolder
from atom_hf.formats.plain_tokenizer import read_plain_tokenizer
from atom_hf.formats.recorded_prompts import infer_prompt_format
from atom_hf.formats.sources import BUNDLED, is_local, locate
from atom_hf.memory import require_memory
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.interfaces import LanguageModel, TextTokenizer
from atom_hf.modeling.logits_processors import HARMLESS
from atom_hf.modeling.prompts import check_vocabulary
from atom_hf.modeling.sampling import Sampling
from atom_hf.modeling.strict_loading import read_json

# Any other field that changes the text is followed through transformers' own classes.
PLAIN_FIELDS = ("do_sample", "eos_token_id", "max_length", *(f.name for f in fields(Sampling)))


class PlainGenerationConfig(SimpleNamespace):
    def __init__(self, **settings: object) -> None:
        super().__init__(**dict.fromkeys(PLAIN_FIELDS) | settings)


class EngineModel:
    """A checkpoint's weights in the CPU engine: a `LanguageModel` that only generates."""

    def __init__(
        self, name: str, folder: ModelFolder, generation: dict[str, Any], quantize: str | None
    ) -> None:
        self.name_or_path, self._folder = name, folder
        self._engines: dict[str | None, Engine] = {}
        engine = self.engine(quantize)
        sizes = {"max_position_embeddings": engine.context, "vocab_size": engine.vocab_size}
        self.config = SimpleNamespace(**folder.config | sizes)
        self.generation_config = PlainGenerationConfig(**generation)

    def engine(self, quantize: str | None) -> Engine:
        if quantize not in self._engines:
            files = map(read_safetensors, self._folder.weights)
            arrays = {name: array for file in files for name, array in file.items()}
            self._engines[quantize] = open_engine(self._folder.config, arrays, quantize)
        return self._engines[quantize]


def load_for_inference(
    source: str | Path = BUNDLED,
    device: str | None = None,
    quantize: str | None = None,
    reason_for_cpu: str | None = None,
) -> tuple[LanguageModel, TextTokenizer]:
    """Gives the text that `load`'s pair would, and logs the device that it chose."""
    path = Path(locate(source))
    folder = None if (path / "adapter_config.json").exists() else ModelFolder.open(path)
    parameters = folder.parameters if folder else None
    device = announce_device(device, reason_for_cpu or why_generate_on_cpu(parameters, quantize))
    if device == "cpu" and folder and (pair := _without_torch(source, folder, quantize)):
        return pair
    from atom_hf.loading import load_merged

    return load_merged(source, path, device)


def _without_torch(
    source: str | Path, folder: ModelFolder, quantize: str | None
) -> tuple[LanguageModel, TextTokenizer] | None:
    """None for what takes `load` to translate, or to say what is wrong with it."""
    path = folder.path
    if not (settings_file := path / "generation_config.json").exists():
        return None
    stores_tied_head = (
        folder.config.get("tie_word_embeddings") and "lm_head.weight" in folder.shapes
    )
    if stores_tied_head or not (folder.is_stock and supports(folder.config)):
        return None
    require_memory(folder.parameters, 4, "Loading", "Use a smaller model.")
    try:
        generation, tokenizer = read_json(settings_file), read_plain_tokenizer(path)
        is_plain = isinstance(generation, dict) and all(
            name in PLAIN_FIELDS or HARMLESS.fullmatch(name) for name in generation
        )
        if tokenizer is None or not is_plain:
            return None
        model = EngineModel(str(path if is_local(source) else source), folder, generation, quantize)
    except AtomError:
        return None
    check_vocabulary(model.config, tokenizer)
    if prompt_formats.KEY not in tokenizer.init_kwargs:
        infer_prompt_format(tokenizer, path)
    return model, tokenizer
