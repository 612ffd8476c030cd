"""`convert` and `export`. Each result is read back and checked, and appears whole or not at all."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

from atom_hf.files import new_file, new_folder, write_text
from atom_hf.formats.adapters import merge_adapter
from atom_hf.formats.configs import ModelFolder, read_config
from atom_hf.formats.gguf_file import read_gguf, write_gguf
from atom_hf.formats.llama import write_llama
from atom_hf.formats.modelfile import modelfile
from atom_hf.formats.scoring import PASSAGE
from atom_hf.formats.sources import locate
from atom_hf.hub.card import describe_copy
from atom_hf.loading import load
from atom_hf.model_source import ModelSource, stored_model
from atom_hf.modeling.errors import AtomError

logger = logging.getLogger(__name__)

FORMATS = ("llama", "gguf")
# How far the logits may move, as a share of their spread, when the weights are stored so.
TOLERANCES = {"f32": 1e-4, "f16": 0.01, "bf16": 0.05, "q8_0": 0.1, "q4_0": 0.7}
PRECISIONS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}  # by torch's name
PROBE = f"Zo\u00eb's 12 foxes  ran \U0001f98a!\n{PASSAGE[:200]}"


@dataclass(frozen=True)
class ExportResult:
    path: Path  # the new folder, or the GGUF file
    files: tuple[Path, ...]  # all that were written


def convert(
    source: ModelSource,
    output: str | Path,
    *,
    dtype: Literal["float32", "float16", "bfloat16"] | torch.dtype = "float32",
    trust_remote_code: bool = False,
    rope: Literal["half", "interleaved"] | None = None,
    gate: Literal["first", "second"] | None = None,
    qkv: Literal["stacked", "by-head"] | None = None,
    rms_norm_eps: float | None = None,
    rope_theta: float | None = None,
) -> ExportResult:
    """Writes any model that `load` reads as a new standard folder, with an adapter merged.

    `trust_remote_code` runs the source's own model code, and requires the same logits of it. The
    keywords after that say how to read a foreign layout, as they do for `load`.
    """
    output, dtype_name = Path(output).expanduser(), str(dtype).removeprefix("torch.")
    _check_choice("dtype", dtype_name, *PRECISIONS)
    given = {
        "rope": rope,
        "gate": gate,
        "qkv": qkv,
        "rms_norm_eps": rms_norm_eps,
        "rope_theta": rope_theta,
    }
    layout = {name: value for name, value in given.items() if value is not None}
    with stored_model(source) as place, new_folder(output) as staging:
        reference = _Reference(place, **layout)
        if trust_remote_code:
            _compare_with_its_code(reference)
        reference.model.to(getattr(torch, dtype_name)).save_pretrained(staging)
        reference.tokenizer.save_pretrained(staging)
        _finish_folder(reference, staging, PRECISIONS[dtype_name])
    return ExportResult(output, tuple(sorted(output.iterdir())))


def export(
    source: ModelSource,
    output: str | Path,
    *,
    format: Literal["llama", "gguf"] = "gguf",
    quantize: Literal["f32", "f16", "bf16", "q8_0", "q4_0"] = "f32",
) -> ExportResult:
    """Writes a new folder that holds a stock Llama, or model.gguf and an Ollama Modelfile.

    For GGUF, `output` may also be NAME.gguf, which gets NAME.Modelfile beside it.
    """
    output, precision = Path(output).expanduser(), str(quantize).lower()
    _check_choice("format", format, *FORMATS)
    _check_choice("quantize", precision, *TOLERANCES)
    with stored_model(source) as place:
        if format == "llama":
            export_llama(place, output, precision)
        elif output.suffix.lower() == ".gguf":
            return ExportResult(output, _export_gguf_file(place, output, precision))
        else:
            _export_gguf_folder(place, output, precision)
    return ExportResult(output, tuple(sorted(output.iterdir())))


def _check_choice(name: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise AtomError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


class _Reference:
    """The source model with any adapter merged, and the logits that it had before that."""

    def __init__(self, source: str, **layout: str | float) -> None:
        self.source, self.folder = source, locate(source)
        if layout and ModelFolder.open(self.folder).is_stock:
            raise AtomError(f"{source} is in the standard layout: leave out --{min(layout)}.")
        model, self.tokenizer = load(self.folder, device=None, **layout)
        self.ids = self._ids(self.tokenizer)[: model.config.max_position_embeddings]
        self.logits = self._logits(model)
        self.model = merge_adapter(model)

    @staticmethod
    def _ids(tokenizer: PreTrainedTokenizerFast) -> list[int]:
        return list(tokenizer.encode(PROBE, add_special_tokens=False, verbose=False))

    @torch.no_grad()
    def _logits(self, model: PreTrainedModel) -> Tensor:
        output = model.eval()(torch.tensor([self.ids]))
        if isinstance(output, dict):
            return output["logits"]
        return output if isinstance(output, Tensor) else output[0]

    def distance(self, model: PreTrainedModel) -> float:
        """The RMS difference of a model's logits from these, as a share of their spread."""
        logits = self._logits(model)
        expected = self.logits[:, -logits.shape[1] :]  # some model code gives only the last
        if logits.shape != expected.shape:
            return torch.inf
        return float((logits - expected).square().mean().sqrt() / expected.std(-1).mean())

    def check_logits(self, model: PreTrainedModel, precision: str) -> None:
        if not self.distance(model) <= TOLERANCES[precision]:  # NaN fails too
            raise AtomError(
                f"As {precision}, {self.source} gives other logits. Nothing was written."
            )

    def check_ids(self, tokenizer: PreTrainedTokenizerFast) -> None:
        if self._ids(tokenizer) != self._ids(self.tokenizer):
            raise AtomError(f"Saved, {self.source} gives other token ids. Nothing was written.")


def _compare_with_its_code(reference: _Reference) -> None:
    source, folder = reference.source, reference.folder
    if "AutoModelForCausalLM" not in read_config(folder).get("auto_map", {}):
        raise AtomError(f"{source} has no model code of its own. Leave out --trust_remote_code.")
    try:
        theirs = AutoModelForCausalLM.from_pretrained(
            folder, trust_remote_code=True, use_safetensors=True, dtype=torch.float32
        )
        distance = reference.distance(theirs)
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


def _finish_folder(reference: _Reference, folder: Path, precision: str) -> None:
    model, tokenizer = load(folder)
    reference.check_ids(tokenizer)
    reference.check_logits(model, precision)
    describe_copy(reference.source, folder, model, tokenizer)


def export_llama(source: str, output: Path, precision: str) -> None:
    dtypes = {short: getattr(torch, name) for name, short in PRECISIONS.items()}
    if precision not in dtypes:
        raise AtomError(f"--format llama takes {', '.join(dtypes)}. For {precision}, use gguf.")
    with new_folder(output) as staging:
        reference = _Reference(source)
        write_llama(reference.model.to(dtypes[precision]), reference.tokenizer, staging)
        _finish_folder(reference, staging, precision)


def _export_gguf_folder(source: str, output: Path, precision: str) -> None:
    with new_folder(output) as staging:
        reference = _Reference(source)
        _write_checked_gguf(reference, staging / "model.gguf", precision)
        _write_modelfile(reference, staging / "Modelfile", "model.gguf")
        describe_copy(source, staging, reference.model, reference.tokenizer)


def _export_gguf_file(source: str, output: Path, precision: str) -> tuple[Path, ...]:
    beside = output.with_suffix(".Modelfile")
    with new_file(output) as staging:
        reference = _Reference(source)
        _write_checked_gguf(reference, staging, precision)
        _write_modelfile(reference, beside, output.name)
    return tuple(file for file in (output, beside) if file.exists())


def _write_checked_gguf(reference: _Reference, file: Path, precision: str) -> None:
    write_gguf(reference.model, reference.tokenizer, file, precision)
    reference.check_logits(read_gguf(file), precision)


def _write_modelfile(reference: _Reference, file: Path, gguf_name: str) -> None:
    if text := modelfile(reference.model, reference.tokenizer, gguf_name):
        with new_file(file) as staging:
            write_text(staging, text)
    else:
        logger.warning(
            "Writing no Modelfile: this chat template does more than put fixed text around each "
            "message, so Ollama would prompt the model differently. llama.cpp runs it as it is."
        )
