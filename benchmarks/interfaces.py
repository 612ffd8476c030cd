"""How fast each way in is: `generate`, `pipeline`, a whole command, and then every interface."""

import json
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, check_output
from typing import Any

import psutil
import torch
import transformers as hf

import atom_hf
from atom_hf.data.sources import EXAMPLES
from atom_hf.exporting import export_llama
from atom_hf.formats.gguf_file import write_gguf
from benchmarks.contestants import SMOLLM2, launch, random_model, table
from benchmarks.corpus import Corpus, read_stories
from benchmarks.timing import in_turns, typical

PROMPT, TOKENS = "Once upon a time", 200
SAMPLING: dict[str, Any] = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}
SAMPLED = SAMPLING | {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}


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
            ["generate", PROMPT, "--min_new_tokens", n, "--max_new_tokens", n],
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
    model, tokenizer = atom_hf.load()
    llama = hf.LlamaForCausalLM.from_pretrained(given.mini)
    length = dict.fromkeys(("max_new_tokens", "min_new_tokens"), 40 * given.scale)
    inputs = tokenizer(PROMPT, return_tensors="pt")
    stock = partial(llama.generate, **inputs, **length)
    pipeline: Any = hf.pipeline
    pipelines = [pipeline("text-generation", one, tokenizer=tokenizer) for one in (model, llama)]
    ours, theirs = (partial(one, PROMPT, **length) for one in pipelines)
    autos = (hf.AutoModelForCausalLM, hf.AutoTokenizer)
    return {
        "`load`, 3M parameters": (
            partial(atom_hf.load, given.model),
            lambda: [auto.from_pretrained(given.llama) for auto in autos],
        ),
        "`generate_text`, 40 tokens": (
            partial(model.generate_text, tokenizer, PROMPT, **length),
            stock,
        ),
        "`stream_text`, 40 tokens": (
            lambda: list(model.stream_text(tokenizer, PROMPT, **length)),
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


def generate_and_pipeline(source: str, rounds: int, corpus: Corpus) -> None:
    """The same calls on our class and on transformers' own, with the same fp32 weights."""
    hf.logging.set_verbosity_error()
    model, tokenizer = atom_hf.load(source)
    llama = source if source == SMOLLM2 else str(corpus.work / "stock-llama")
    if llama != source:
        shutil.rmtree(llama, ignore_errors=True)
        export_llama(source, Path(llama), "f32")
    stock = hf.LlamaForCausalLM.from_pretrained(llama, dtype=torch.float32)
    inputs, pipeline = tokenizer(PROMPT, return_tensors="pt"), hf.pipeline
    calls = {"`model.generate`": [partial(one.generate, **inputs) for one in (model, stock)]}
    calls["`pipeline`"] = [
        partial(pipeline("text-generation", one, tokenizer=tokenizer, device="cpu"), PROMPT)
        for one in (model, stock)
    ]
    rows: list[list[object]] = []
    for name, pair in calls.items():
        ours, theirs = (partial(call, do_sample=True, **SAMPLED) for call in pair)
        ours(), ours(), theirs(min_new_tokens=4, max_new_tokens=4)  # packing, and other first costs
        timers = {"ours": ours, "theirs": theirs}
        seconds = in_turns(
            {key: partial(typical, partial(_seconds, call)) for key, call in timers.items()}, rounds
        )
        rates = [f"{TOKENS / value:,.1f}" for value in seconds.values()]
        rows.append([source, name, *rates, f"{seconds['theirs'] / seconds['ours']:.1f}x"])
    table(["Model", f"{TOKENS} sampled tokens", "Tokens/s", "Stock Llama's", "Ratio"], rows)


def _peak_megabytes(command: list[str]) -> float:
    """From a run of its own, as sampling this often slows it."""
    process, peak = psutil.Popen(command, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL), 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, process.memory_info().rss)
        time.sleep(0.001)
    return peak / 1e6


def startup(corpus: Corpus) -> None:
    """Whole processes on atom-mini, with warm caches."""
    if not shutil.which("llama-completion"):
        raise SystemExit("This needs llama.cpp's llama-completion on the PATH.")
    write_gguf(*atom_hf.load(), gguf := corpus.work / "startup.gguf", "f32")
    peer = ["llama-completion", "-m", str(gguf), "-t", str(torch.get_num_threads()), "-p", PROMPT]
    peer += "--temp {temperature} --top-k {top_k} --top-p {top_p}".format(**SAMPLING).split()
    peer += ["--min-p", "0", "--ignore-eos", "-no-cnv"]
    ours = [sys.executable, "-m", "atom_hf"]
    yardstick = "from transformers import LlamaForCausalLM"
    commands = {
        f"`{yardstick}`": [sys.executable, "-c", yardstick],
        "`atom-hf --help`": [*ours, "--help"],
        "`atom-hf story`": [*ours, "story", "--words", "cat,moon,brave", "--seed", "0"],
    }
    for count in (TOKENS, 1):  # one token shows the start alone, however llama.cpp was built
        settings = SAMPLING | {"min_new_tokens": count, "max_new_tokens": count}
        flags = [f"--{name}={value}" for name, value in settings.items()]
        commands[f"`atom-hf generate`, {count} new"] = [*ours, "generate", PROMPT, *flags]
        commands[f"`llama-completion`, {count} new"] = [*peer, "-n", str(count)]
    peaks = {name: _peak_megabytes(command) for name, command in commands.items()}
    timers: dict[str, Callable[[], float]] = {
        name: partial(_seconds, partial(check_output, command, stdin=DEVNULL, stderr=DEVNULL))
        for name, command in commands.items()
    }
    seconds = in_turns(timers, 3)
    rows: list[list[object]] = [
        [name, f"{value:.2f}", f"{value / seconds[f'`{yardstick}`']:.1%}", f"{peaks[name]:.0f}"]
        for name, value in seconds.items()
    ]
    table(["Whole process", "Seconds", "Of the import", "Peak MB"], rows)
