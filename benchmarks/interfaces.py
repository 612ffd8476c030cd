"""Every command and public function, on a small input and on one ten times larger."""

import json
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import transformers as hf

import atom_hf
from atom_hf.data.sources import EXAMPLES
from atom_hf.exporting import export_llama
from benchmarks.contestants import launch, random_model, table
from benchmarks.corpus import Corpus, read_stories
from benchmarks.timing import typical


@dataclass(frozen=True)
class Inputs:
    scale: int
    stories: Path  # 100 or 1,000
    text: Path  # 1,000 or 10,000
    model: Path  # 3M or 30M parameters
    llama: Path  # the same, as a stock Llama
    mini: Path  # atom-mini, as a stock Llama
    output: Path


def prepare(corpus: Corpus, scale: int) -> Inputs:
    folder = corpus.work / f"interfaces-{scale}"
    shutil.rmtree(folder, ignore_errors=True)
    names = ("stories.jsonl", "text.jsonl", "model", "llama", "mini", "output")
    inputs = Inputs(scale, *(folder / name for name in names))
    for part in random_model(corpus, "small" if scale == 1 else "atom"):
        part.save_pretrained(inputs.model)
    export_llama(str(inputs.model), inputs.llama, "f32")
    export_llama("atom-mini", inputs.mini, "f32")
    stories = [json.dumps({"text": story}) + "\n" for story in read_stories(corpus.train)]
    inputs.stories.write_text("".join(stories[-100 * scale :]))
    inputs.text.write_text("".join(stories[-1000 * scale :]))
    return inputs


def commands(given: Inputs) -> dict[str, tuple[list[Any], list[Any]]]:
    """Each command's words, and its peer's."""
    n, out, words = 50 * given.scale, given.output, ["cat", "moon", "brave", "soup", "wind"]
    run = ["--max_tokens", 10_000 * given.scale, "--output_dir", out]
    export = ["export", given.model, out, "--format"]
    return {
        "`--help`": (["--help"], []),
        "`generate`, 50 tokens": (
            ["generate", "Once upon a time", "--min_new_tokens", n, "--max_new_tokens", n],
            ["generate", given.mini, n],
        ),
        "`story`, 1 word": (
            ["story", "--words", *(words + [f"{w}let" for w in words])[: given.scale]],
            [],
        ),
        "`tokenizer`, 1,000 stories": (
            ["tokenizer", "--data", given.text, "--output_dir", out],
            [],
        ),
        "`annotate`, 1,000 stories": (
            ["annotate", "--data", given.text, "--output", out / "a.jsonl"],
            [],
        ),
        "`pretrain`, 10k tokens": (
            ["pretrain", "--model", "atom-mini", "--data", given.stories, *run],
            [],
        ),
        "`sft`, 10k tokens": (["sft", "--data", EXAMPLES, *run], []),
        "`eval perplexity`, 100 stories": (
            ["eval", "perplexity", "--data", given.stories],
            ["perplexity", given.mini, given.stories],
        ),
        "`eval stories`, 5 stories": (
            ["eval", "stories", "--data", given.stories, "--stories", 5 * given.scale],
            [],
        ),
        "`convert`, 3M parameters": (["convert", given.model, out], []),
        "`export` to Llama, 3M": ([*export, "llama"], []),
        "`export` to GGUF q8_0, 3M": ([*export, "gguf", "--quantize", "q8_0"], []),
        "`upload --dry_run`, 3M": (["upload", given.model, "owner/name", "--dry_run"], []),
    }


def functions(given: Inputs) -> dict[str, tuple[Callable[[], Any], Callable[[], Any] | None]]:
    (model, tokenizer), (llama, _) = atom_hf.load(), atom_hf.load(given.mini)
    length = dict.fromkeys(("max_new_tokens", "min_new_tokens"), 40 * given.scale)
    inputs = tokenizer("Once upon a time", return_tensors="pt")
    stock = partial(llama.generate, **inputs, **length)
    pipeline: Any = hf.pipeline
    pipelines = [pipeline("text-generation", one, tokenizer=tokenizer) for one in (model, llama)]
    ours, theirs = (partial(one, "Once upon a time", **length) for one in pipelines)
    autos = (hf.AutoModelForCausalLM, hf.AutoTokenizer)
    return {
        "`load`, 3M parameters": (
            partial(atom_hf.load, given.model),
            lambda: [auto.from_pretrained(given.llama) for auto in autos],
        ),
        "`generate_text`, 40 tokens": (
            partial(model.generate_text, tokenizer, "Once upon a time", **length),
            stock,
        ),
        "`stream_text`, 40 tokens": (
            lambda: list(model.stream_text(tokenizer, "Once upon a time", **length)),
            stock,
        ),
        "`model.generate`, 40 tokens": (partial(model.generate, **inputs, **length), stock),
        "`pipeline`, 40 tokens": (ours, theirs),
        "`write_story`, 1 story": (
            lambda: [
                atom_hf.write_story(model, tokenizer, "cat, moon, brave", seed=n)
                for n in range(given.scale)
            ],
            None,
        ),
    }


def _seconds(function: Callable[[], Any]) -> float:
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def measure(corpus: Corpus) -> None:
    rows: dict[str, list[object]] = {}
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    for given in (prepare(corpus, 1), prepare(corpus, 10)):
        cache = {"ATOM_HF_CACHE": str(given.output.with_name("cache"))}  # which starts empty
        for name, (ours, theirs) in commands(given).items():
            for program, words in (
                ("atom_hf", ours),
                ("benchmarks.peers.plain_transformers", theirs),
            ):
                shutil.rmtree(given.output, ignore_errors=True)
                run = (
                    launch(["-m", program, *map(str, words)], given.output, cache)
                    if words
                    else None
                )
                cell = f"{run.seconds:.1f} s, {run.peak_megabytes:,.0f} MB" if run else ""
                rows.setdefault(name, [name]).append(cell)
        for name, pair in functions(given).items():
            for function in pair:
                cell = f"{1000 * typical(partial(_seconds, function)):,.0f} ms" if function else ""
                rows.setdefault(name, [name]).append(cell)
    table(["Interface", "Small", "Peer", "Ten times larger", "Peer"], list(rows.values()))
