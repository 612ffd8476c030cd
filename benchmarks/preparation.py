"""Time and memory of preparing the stories once and ten times over, beside the bare tokenizer."""

import contextlib
import json
import multiprocessing
import os
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
from tokenizers import Tokenizer

from atom_hf.data.encoding import Encoder
from atom_hf.data.sources import Source
from atom_hf.formats.tokenizer_files import load_tokenizer
from atom_hf.training.data.corpus import prepare
from benchmarks.contestants import table
from benchmarks.corpus import Corpus, read_stories


def _timed(text: Path, tokenizer_file: Path, cache: Path) -> float:
    os.environ["ATOM_HF_CACHE"] = str(cache)
    tokenizer, began = load_tokenizer(tokenizer_file), time.perf_counter()
    prepare([Source(str(text)).locate()], [], Encoder(tokenizer), 128, examples=False)
    return time.perf_counter() - began


def _in_new_process(*arguments: Path) -> tuple[float, float]:
    """Seconds, and peak megabytes of resident memory that no file backs."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        worker, peak = psutil.Process(pool.submit(os.getpid).result()), 0
        result = pool.submit(_timed, *arguments)
        while not result.done():
            memory = worker.memory_info()
            peak = max(peak, memory.rss - memory.shared)
            with contextlib.suppress(TimeoutError):
                result.result(timeout=0.05)
        return result.result(), peak / 1e6


def _bare_seconds(stories: list[str], tokenizer_file: Path) -> float:
    tokenizer, began = Tokenizer.from_file(str(tokenizer_file)), time.perf_counter()
    for start in range(0, len(stories), 1000):
        tokenizer.encode_batch_fast(stories[start : start + 1000], add_special_tokens=False)
    return time.perf_counter() - began


def measure(corpus: Corpus) -> None:
    stories, cache = read_stories(corpus.train), corpus.work / "preparation-cache"
    rows: list[list[object]] = []
    for copies in (1, 10):
        shutil.rmtree(cache, ignore_errors=True)
        text = corpus.work / "preparation.jsonl"
        with text.open("w") as file:
            for copy in range(copies):  # numbered, so that every document differs
                file.writelines(json.dumps({"text": f"{copy} {story}"}) + "\n" for story in stories)
        before = _bare_seconds(stories, corpus.tokenizer)
        seconds, peak = _in_new_process(text, corpus.tokenizer, cache)
        bare = (before + _bare_seconds(stories, corpus.tokenizer)) / 2 * copies
        again, _ = _in_new_process(text, corpus.tokenizer, cache)
        size = f"{text.stat().st_size / 1e6:.0f} MB"
        rows.append(
            [size, f"{seconds:.1f}", f"{peak:.0f}", f"{bare / seconds:.0%}", f"{again:.1f}"]
        )
    table(["Text", "Seconds", "Peak MB", "Of the bare tokenizer's speed", "Seconds again"], rows)
