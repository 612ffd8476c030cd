"""`convert` and `export`. Each result is read back and checked, and appears whole or not at all."""

import logging
from collections.abc import Callable
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaForCausalLM

from atom_hf.files import new_file, new_folder
from atom_hf.formats.adapters import merge_adapter
from atom_hf.formats.configs import is_stock, locate, read_config
from atom_hf.formats.llama import write_llama
from atom_hf.formats.scoring import PASSAGE
from atom_hf.loading import load
from atom_hf.modeling.errors import AtomError

logger = logging.getLogger(__name__)

# How far the logits may move, as a share of their spread, when the weights are stored so.
TOLERANCES = {"f32": 1e-4, "f16": 0.01, "bf16": 0.05, "q8_0": 0.1, "q4_0": 0.7}
DTYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
PROBE = f"Zo\u00eb's 12 foxes  ran \U0001f98a!\n{PASSAGE[:200]}"

# Is given the finished folder, before it appears, and its model and tokenizer as read back.
Finish = Callable[[Path, Any, Any], None]


class _Original:
    """A model with any adapter merged, and the logits that it had before that."""

    def __init__(self, source: str, **options: Any) -> None:
        model, self.tokenizer = load(source, **options)
        self.source = source
        self.ids = self._ids(self.tokenizer)[: model.config.max_position_embeddings]
        self.logits, self.model = self.logits_of(model), merge_adapter(model)

    @staticmethod
    def _ids(tokenizer: Any) -> list[int]:
        return list(tokenizer.encode(PROBE, add_special_tokens=False, verbose=False))

    @torch.no_grad()
    def logits_of(self, model: Any) -> Tensor:
        output = model.eval()(torch.tensor([self.ids]))
        if isinstance(output, dict):
            return output["logits"]
        return output if isinstance(output, Tensor) else output[0]

    def distance(self, logits: Tensor) -> float:
        expected = self.logits[:, -logits.shape[1] :]  # some model code gives only the last
        if logits.shape != expected.shape:
            return torch.inf
        return float((logits - expected).square().mean().sqrt() / expected.std(-1).mean())

    def check(self, precision: str, model: Any, tokenizer: Any = None) -> None:
        same_ids = tokenizer is None or self._ids(tokenizer) == self._ids(self.tokenizer)
        if not (same_ids and self.distance(self.logits_of(model)) <= TOLERANCES[precision]):
            what = "logits" if same_ids else "token ids"
            raise AtomError(
                f"As {precision}, {self.source} gives other {what}. Nothing was written."
            )

    def check_folder(self, precision: str, folder: Path, finish: Finish | None) -> None:
        self.check(precision, *(written := load(folder)))
        if finish:
            finish(folder, *written)


def convert(
    source: str,
    output: Path,
    dtype: str = "float32",
    trust_remote_code: bool = False,
    finish: Finish | None = None,
    **reading: Any,
) -> None:
    """Translates the layout and merges an adapter, giving a standard folder."""
    with new_folder(output) as staging:
        if reading and is_stock(locate(source), read_config(locate(source))):
            raise AtomError(f"{source} is in the standard layout: leave out --{min(reading)}.")
        original = _Original(source, **reading)
        if trust_remote_code:
            _compare_with_its_code(original)
        original.model.to(getattr(torch, dtype)).save_pretrained(staging)
        original.tokenizer.save_pretrained(staging)
        original.check_folder(DTYPES[dtype], staging, finish)


def _compare_with_its_code(original: _Original) -> None:
    source = locate(original.source)
    if "AutoModelForCausalLM" not in read_config(source).get("auto_map", {}):
        raise AtomError(f"{source} has no model code of its own. Leave out --trust_remote_code.")
    try:
        theirs = AutoModelForCausalLM.from_pretrained(
            source, trust_remote_code=True, use_safetensors=True, dtype=torch.float32
        )
        distance = original.distance(original.logits_of(theirs))
    except Exception as error:  # someone else's code may raise anything
        raise AtomError(
            f"The model code of {source} does not run here ({type(error).__name__}: {error}). "
            "Leave out --trust_remote_code to convert without comparing."
        ) from error
    if not distance <= TOLERANCES["f32"]:
        raise AtomError(
            f"The model code of {source} gives other logits (by {distance:.2g} of their spread), "
            "so nothing was written. See what it uses, and pass --rms_norm_eps or --rope_theta."
        )
    logger.info(f"Its own code gives the same logits, to {distance:.1g} of their spread.")


def export_llama(source: str, output: Path, precision: str, finish: Finish | None = None) -> None:
    dtypes = {short: name for name, short in DTYPES.items()}
    if precision not in dtypes:
        raise AtomError(f"--format llama takes {', '.join(dtypes)}. For {precision}, use gguf.")
    with new_folder(output) as staging:
        original = _Original(source)
        model = original.model.to(getattr(torch, dtypes[precision]))
        write_llama(model, original.tokenizer, staging)
        original.check_folder(precision, staging, finish)


def export_gguf(source: str, output: Path, precision: str, finish: Finish | None = None) -> None:
    """Writes model.gguf and Modelfile in a folder or, given NAME.gguf, NAME.Modelfile beside it."""
    if output.suffix.lower() == ".gguf":
        with new_file(output.with_suffix(".Modelfile")) as recipe, new_file(output) as file:
            _write_gguf(source, file, recipe, precision)
    else:
        with new_folder(output) as staging:
            written = _write_gguf(source, staging / "model.gguf", staging / "Modelfile", precision)
            if finish:
                finish(staging, *written)


def _write_gguf(source: str, file: Path, recipe: Path, precision: str) -> tuple[Any, Any]:
    from atom_hf.formats.gguf_file import modelfile, write_gguf  # slow to import

    original = _Original(source)
    write_gguf(original.model, original.tokenizer, file, precision)
    recipe.write_text(modelfile(original.model, original.tokenizer, file.name), encoding="utf-8")
    original.check(precision, model := read_gguf(file))
    return model, original.tokenizer


def read_gguf(file: Path) -> Any:
    """Through transformers' own reader, which shares no code with our writer."""
    with TemporaryDirectory() as alone:  # or it would take an adapter beside the file for its own
        Path(alone, file.name).symlink_to(file.resolve())
        with redirect_stderr(StringIO()):  # its progress bar heeds no setting
            return LlamaForCausalLM.from_pretrained(alone, gguf_file=file.name, dtype=torch.float32)
