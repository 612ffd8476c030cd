"""Writes a model card from a run's record, and knows whether someone has edited it since.

A card holds nothing that the model wrote, since a model can recite the text that it was trained on.
"""

import logging
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCardData
from jinja2 import Template
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from atom_hf.files import current_folder, digest, write_text
from atom_hf.formats.sources import BUNDLED
from atom_hf.modeling.errors import AtomError
from atom_hf.prompt_formats import chat_template_of, prompt_format
from atom_hf.run_record import read_recipe, read_record

logger = logging.getLogger(__name__)

CARD = "README.md"
CURVE = "loss.png"
PLACEHOLDER = "OWNER/NAME"  # until an upload knows the repo id
LOCAL_DATA = "local-files"  # in place of a path
STAMP = re.compile(r"(.*)<!-- Written by atom-hf, until it is edited: (\w+) -->\s*", re.DOTALL)
SHOWN_SETTINGS = (
    "task", "max_steps", "batch_size", "sequence_length", "optimizer", "optim", "input_noise",
    "learning_rate", "embedding_learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs",
    "warmup_steps", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm",
    "lora_rank", "lora_alpha", "word_weight", "grow_layers", "sampled_softmax", "seed",
)  # fmt: skip
# What the usage snippet asks of a model, by its prompt format.
REQUESTS = {
    "raw": "Once upon a time",
    "prompt": "Your prompt",
    "chat": "Tell me a short story.",
    "story": "Write a short story.\nWords: run, shiny, happy\nFeatures: Dialogue",
}


@dataclass(frozen=True)
class Run:
    """What a run recorded. Empty for a model that came some other way."""

    record: dict[str, Any] = field(default_factory=dict)
    recipe: dict[str, Any] = field(default_factory=dict)
    is_copy: bool = False  # whether the model has been converted or exported since


def stamped(text: str) -> str:
    return f"{text}<!-- Written by atom-hf, until it is edited: {digest(text)[:16]} -->\n"


def unedited_text(card: str) -> str | None:
    """A card's text without its stamp, or None if it is the user's."""
    match = STAMP.fullmatch(card.replace("\r\n", "\n"))
    return match[1] if match and digest(match[1])[:16] == match[2] else None


def is_replaceable(path: Path) -> bool:
    return not path.exists() or unedited_text(path.read_text("utf-8", "replace")) is not None


def write_card(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerFast,
    run: Run,
    folder: Path | None = None,
) -> str:
    """The card's text. Given the `folder` that it is for, it tells of GGUF files there."""
    names = sorted(file.name for file in folder.iterdir()) if folder else []
    gguf_files = [name for name in names if name.lower().endswith(".gguf")]
    is_adapter = hasattr(model, "peft_config")
    library = "gguf" if gguf_files else "peft" if is_adapter else "transformers"
    request = REQUESTS[prompt_format(tokenizer)]
    frame = tokenizer.apply_chat_template(
        [{"role": "user", "content": request}],
        chat_template=chat_template_of(tokenizer),
        add_generation_prompt=True,
        tokenize=False,
    )
    base = run.recipe.get("model")
    is_base_public = base in (None, BUNDLED) or _is_repo(base)
    source = Path(__file__).with_name("card.md.jinja").read_text(encoding="utf-8")
    template = Template(source, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    text = template.render(
        metadata=_metadata(run, library).to_yaml(),
        repo=PLACEHOLDER,
        config=model.config,
        parameters=model.num_parameters(),
        is_adapter=is_adapter,
        gguf_files=gguf_files,
        has_modelfile=any(name.endswith("Modelfile") for name in names),
        base=base if is_base_public else "a local model",
        prompt_format=prompt_format(tokenizer),
        request=request,
        frame=frame,
        record=run.record,
        is_copy=run.is_copy,
        results=run.record.get("results", {}),
        data=[(_data_name(report), report) for report in run.record.get("data", [])],
        settings={name: run.recipe[name] for name in SHOWN_SETTINGS if name in run.recipe},
        fenced=_fenced,
        code=_code,
    )
    return stamped(text)


def describe_copy(
    source: str, folder: Path, model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast
) -> None:
    """Gives a converted or exported copy of a run's model a card with the run's results."""
    run_folder = current_folder(Path(source).expanduser())
    try:
        record, recipe = read_record(run_folder), read_recipe(run_folder)
    except AtomError as error:
        logger.info(f"Writing no model card, since the run's record cannot be read: {error}")
        return
    if record and record["finished"] and recipe:
        text = write_card(model, tokenizer, Run(record, recipe, is_copy=True), folder)
        write_text(folder / CARD, text)
        if (run_folder / CURVE).exists():
            shutil.copyfile(run_folder / CURVE, folder / CURVE)


def _metadata(run: Run, library: str) -> ModelCardData:
    reports, results = run.record.get("data", []), run.record.get("results", {})
    trained_on = [_data_name(report) for report in reports if report["role"] == "train"]
    validated_on = [_data_name(report) for report in reports if report["role"] != "train"]
    base = run.recipe["model"] if _is_repo(run.recipe.get("model")) else None
    metadata = ModelCardData(
        base_model=base,
        datasets=sorted(set(trained_on) - {LOCAL_DATA}) or None,
        license=run.recipe.get("license", "unknown"),
        library_name=library,
        pipeline_tag="text-generation",
        tags=["atom-hf"],
    )
    if library == "gguf" and base:
        metadata["base_model_relation"] = "finetune"  # or the hub lists it as the base, quantised
    if library != "gguf" and "eval_loss" in results and reports:  # a GGUF file may be quantised
        name = (validated_on or trained_on)[0]
        score = EvalResult("text-generation", name, name, "loss", results["eval_loss"])
        metadata.model_name, metadata.eval_results = PLACEHOLDER, [score]
    return metadata


def _data_name(report: dict[str, Any]) -> str:
    path = report["source"].get("path")
    return str(path) if _is_repo(path) else LOCAL_DATA


def _is_repo(name: str | None) -> bool:
    # The record holds every local path in absolute form.
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name or ""))


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _code(value: object) -> str:
    return "`" + re.sub(r"[`|\s]+", " ", str(value)).strip() + "`"
