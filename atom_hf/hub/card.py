"""Writes a model card from a run's record, and knows whether someone has edited it since."""

import logging
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCardData
from jinja2 import Template

from atom_hf.files import digest
from atom_hf.formats.configs import BUNDLED
from atom_hf.modeling.generation import generate_text
from atom_hf.modeling.prompts import STORY, chat_template, story_prompt
from atom_hf.run_record import read_recipe, read_record

logger = logging.getLogger(__name__)

CARD = "README.md"
CURVE = "loss.png"
PLACEHOLDER = "OWNER/NAME"  # until an upload knows the repo id
STAMP = re.compile(r"(.*)<!-- Written by atom-hf, until it is edited: (\w+) -->\s*", re.DOTALL)
SHOWN_SETTINGS = (
    "task", "max_steps", "batch_size", "sequence_length", "optimizer", "optim", "moments",
    "learning_rate", "embedding_learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs",
    "warmup_steps", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm",
    "lora_rank", "lora_alpha", "word_weight", "seed",
)  # fmt: skip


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
    match = STAMP.fullmatch(card)
    return match[1] if match and digest(match[1])[:16] == match[2] else None


def is_replaceable(path: Path) -> bool:
    return not path.exists() or unedited_text(path.read_text("utf-8", "replace")) is not None


def _is_repo(name: str | None) -> bool:
    # The record holds every local path in absolute form.
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name or ""))


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _code(value: object) -> str:
    return "`" + re.sub(r"[`|\s]+", " ", str(value)).strip() + "`"


def write_card(model: Any, tokenizer: Any, run: Run, gguf_files: tuple[str, ...] = ()) -> str:
    """The sample comes from a fixed prompt, so that no row of the data is published."""
    record, recipe, results = run.record, run.recipe, run.record.get("results", {})
    reports = record.get("data", [])
    kinds = {kind for item in reports if item["role"] == "train" for kind in item["counts"]}
    prompt, prompt_format = "Once upon a time", None
    if tokenizer.chat_template and (not record or kinds & {"story", "chat"}):
        turn = [{"role": "user", "content": "Tell me a short story."}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
        if tokenizer.chat_template == chat_template(STORY):
            prompt = story_prompt(["run", "shiny", "happy"], ["Dialogue"])
        prompt_format = prompt
    sampling: dict[str, Any] = {
        "max_new_tokens": 300 if prompt_format else 80,
        "temperature": 0.7,
        "top_k": 50,
    }

    def name_of(item: dict[str, Any]) -> str:
        return str(item["source"]["path"]) if _is_repo(item["source"]["path"]) else "local-files"

    start = recipe.get("model")
    base = start if _is_repo(start) else None
    is_adapter = hasattr(model, "peft_config")
    judged = [item for item in reports if item["role"] != "train"] or reports
    scores = [
        EvalResult("text-generation", name_of(item), name_of(item), "loss", results["eval_loss"])
        for item in judged[: "eval_loss" in results and not gguf_files]  # which may be quantised
    ]
    metadata = ModelCardData(
        base_model=base,
        # Or the hub might list a GGUF file as the base model, quantised.
        base_model_relation="finetune" if base and gguf_files else None,
        datasets=sorted({name_of(i) for i in reports if i["role"] == "train"} - {"local-files"})
        or None,
        license=recipe.get("license", "unknown"),
        library_name="gguf" if gguf_files else "peft" if is_adapter else "transformers",
        pipeline_tag="text-generation",
        tags=["atom-hf"],
        model_name=PLACEHOLDER if scores else None,
        eval_results=scores or None,
    )
    source = Path(__file__).with_name("card.md.jinja").read_text(encoding="utf-8")
    text = Template(
        source, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    ).render(
        metadata=metadata.to_yaml(),
        repo=PLACEHOLDER,
        config=model.config,
        parameters=model.num_parameters(),
        is_adapter=is_adapter,
        gguf_files=gguf_files,
        base=start if base or start in (None, BUNDLED) else "a local model",
        prompt=prompt,
        prompt_format=prompt_format,
        sampling=sampling,
        sample=generate_text(model, tokenizer, prompt, seed=0, **sampling),
        record=record,
        is_copy=run.is_copy,
        results=results,
        data=[(name_of(item), item) for item in reports],
        settings={name: recipe[name] for name in SHOWN_SETTINGS if name in recipe},
        fenced=_fenced,
        code=_code,
    )
    return stamped(text)


def describe_copy(source: Path, folder: Path, model: Any, tokenizer: Any) -> None:
    """Gives a converted or exported copy of a run's model a card with the run's results."""
    try:
        record, recipe = read_record(source), read_recipe(source)
    except ValueError as error:
        logger.info(f"Writing no model card, since the run's record cannot be read: {error}")
        return
    if record and record["finished"] and recipe:
        gguf_files = tuple(file.name for file in folder.glob("*.gguf"))
        text = write_card(model, tokenizer, Run(record, recipe, is_copy=True), gguf_files)
        (folder / CARD).write_text(text, encoding="utf-8", newline="\n")
        if (source / CURVE).exists():
            shutil.copyfile(source / CURVE, folder / CURVE)
