"""Runs one contestant as a whole process and keeps what it measured."""

import json
import os
import shutil
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from atom_hf import AtomConfig, AtomForCausalLM, hardware
from atom_hf.cli import console
from atom_hf.data.bpe import train_tokenizer
from atom_hf.data.sources import Source
from atom_hf.run_record import read_record
from benchmarks.corpus import Corpus

# Width, layers, heads, MLP width and context, from the model cards.
SHAPES = {"horizon": (320, 6, 5, 864, 128), "atom": (512, 8, 8, 1344, 512)}
SHAPES |= {"untuned": (384, 10, 8, 1056, 384), "small": (160, 5, 5, 448, 512)}  # and three of ours
SHAPES |= {"mini": (256, 4, 4, 768, 512)}
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"


@dataclass(frozen=True)
class Run:
    folder: Path
    started: float
    seconds: float
    peak_megabytes: float

    @property
    def steps(self) -> list[dict[str, Any]]:
        lines = map(json.loads, (self.folder / "log.jsonl").read_text().splitlines())
        return [line for line in lines if "loss" in line]

    @property
    def tokens(self) -> int:
        """That a run of ours trained on."""
        return int((read_record(self.folder) or {})["tokens"])

    def pace(self, tokens_per_step: float) -> float:
        """Tokens per second once it is running: after the first step, which compiles."""
        first, *others = self.steps
        return tokens_per_step * len(others) / (others[-1]["time"] - first["time"])


def run(program: list[str], folder: Path, **flags: object) -> Run:
    shutil.rmtree(folder, ignore_errors=True)
    command = [*program, "--output_dir", str(folder)]
    for name, value in flags.items():
        command += [f"--{name}", str(value)]
    return launch(command, folder)


def launch(words: list[str], folder: Path, env: dict[str, str] | None = None) -> Run:
    command = [sys.executable, *words]
    transcript = folder.with_name(f"{folder.name}.console")
    with transcript.open("w") as output:
        started = time.time()
        process = psutil.Popen(command, stdout=output, stderr=output, env=os.environ | (env or {}))
        # Sampled, because the system's own peak for a child starts from its parent's.
        peak = 0
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed. See {transcript}.")
    return Run(folder, started, time.time() - started, peak / 2**20)


def llama_config(corpus: Corpus, shape: str) -> Path:
    width, layers, heads, mlp, context = SHAPES[shape]
    config = {
        "model_type": "llama",
        "vocab_size": 8192,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "intermediate_size": mlp,
        "max_position_embeddings": context,
        "tie_word_embeddings": True,
    }
    path = corpus.work / f"{shape}.json"
    path.write_text(json.dumps(config))
    return path


def random_model(corpus: Corpus, shape: str) -> tuple[Any, Any]:
    """Untrained weights, which run as fast as trained ones, with a tokenizer of the stories."""
    config = AtomConfig(
        **json.loads(llama_config(corpus, shape).read_text()) | {"model_type": "atom"}
    )
    tokenizer = train_tokenizer([Source(str(corpus.train)).locate()], 8192, documents=10_000)
    return AtomForCausalLM(config).eval(), tokenizer


STOCK_SETTINGS = {
    "use_cpu": True,
    "bf16": hardware.cpu_has_bf16(),  # elsewhere it is emulated, and slower than fp32
    "optim": "adamw_torch_fused",
    "adam_beta2": 0.99,
    "weight_decay": 0.1,
    "warmup_steps": 0.1,
    "lr_scheduler_type": "linear",
    "save_strategy": "no",
    "logging_steps": 1,
    "disable_tqdm": True,
}


def stock_pretrain(corpus: Corpus, name: str, shape: str | None, **flags: object) -> Run:
    if shape:
        flags |= {
            "model": llama_config(corpus, shape),
            "tokens": corpus.tokens(corpus.train),
            "length": SHAPES[shape][-1],
        }
    script = Path(__file__).parent / "peers" / "stock_pretrain.py"
    return run([str(script)], corpus.work / name, **STOCK_SETTINGS | flags)


def ours(corpus: Corpus, name: str, task: str, **flags: object) -> Run:
    return run(["-m", "atom_hf", task], corpus.work / name, **flags)


def ours_from_scratch(corpus: Corpus, name: str, shape: str, **flags: object) -> Run:
    data = {"data": corpus.train, "eval_data": corpus.valid, "tokenizer": corpus.tokenizer}
    return ours(corpus, name, "pretrain", shape=shape, **data | flags)


def table(header: list[str], rows: list[list[object]]) -> None:
    print(console.table(header, rows), end="\n\n", flush=True)
