"""Pre-training tokens per second, against stock Llama and the machine's own matmul rate."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
from huggingface_hub import hf_hub_download

from benchmarks.contestants import (
    SHAPES,
    SMOLLM2,
    Run,
    ours,
    ours_from_scratch,
    stock_pretrain,
    table,
)
from benchmarks.corpus import Corpus

STEP_TOKENS = 8192  # the default batch of a 20M-token run
ROUNDS = 3


def matmul_rate() -> float:
    """Floating-point operations per second on large bf16 matrices, over two seconds."""
    matrix, products = torch.randn(1024, 1024).bfloat16(), 0
    matrix @ matrix
    began = time.perf_counter()
    while (elapsed := time.perf_counter() - began) < 2:
        matrix @ matrix
        products += 1
    return products * 2 * 1024**3 / elapsed


def operations_per_token(shape: str) -> int:
    """The products of the forward and backward passes, with causal attention counted at half."""
    width, layers, _, mlp, context = SHAPES[shape]
    weights = layers * (4 * width**2 + 3 * width * mlp) + 8192 * width
    return 6 * weights + 6 * layers * width * context


def _split(step_tokens: int, tokens_at_once: int, length: int) -> dict[str, int]:
    return {
        "per_device_train_batch_size": tokens_at_once // length,
        "gradient_accumulation_steps": step_tokens // tokens_at_once,
    }


class Turn(NamedTuple):
    pace: float
    peak_megabytes: float
    matmul_rate: float


def _race(
    contestants: dict[str, Callable[[], Run]], default: str, step_tokens: int
) -> dict[str, list[Turn]]:
    """All run once. Then the best stock setting and our default take turns, as speeds drift."""

    def turn(name: str) -> Turn:
        before, run = matmul_rate(), contestants[name]()
        return Turn(run.pace(step_tokens), run.peak_megabytes, (before + matmul_rate()) / 2)

    turns = {name: [turn(name)] for name in contestants}
    best = max((name for name in turns if name.startswith("stock")), key=turns.__getitem__)
    for name in (best, default) * (ROUNDS - 1):
        turns[name].append(turn(name))
    return turns


def from_scratch(corpus: Corpus) -> None:
    for shape, steps in (("horizon", 13), ("atom", 8)):
        length = SHAPES[shape][-1]
        stock = partial(stock_pretrain, corpus, "throughput", shape, max_steps=steps)
        own = partial(
            ours_from_scratch, corpus, "throughput", shape, max_steps=steps, eval_tokens=length,
            batch_size=STEP_TOKENS // length, torch_compile=True, grow_layers=False,
            sampled_softmax=0,  # so that both sides do the same arithmetic
        )  # fmt: skip
        contestants: dict[str, Callable[[], Run]] = {
            f"stock, {size} tokens at once{', compiled' * compiled}": partial(
                stock, torch_compile=compiled, **_split(STEP_TOKENS, size, length)
            )
            for size, compiled in ((1024, False), (1024, True), (2048, True), (4096, True))
        }
        contestants["atom-hf, Muon (default)"] = own
        contestants["atom-hf, AdamW"] = partial(own, optimizer="adamw")
        runs = _race(contestants, "atom-hf, Muon (default)", STEP_TOKENS)
        best = max(median(t.pace for t in runs[name]) for name in runs if name.startswith("stock"))
        rows: list[list[object]] = []
        for name, turns in runs.items():
            pace = median(turn.pace for turn in turns)
            shares = [turn.pace * operations_per_token(shape) / turn.matmul_rate for turn in turns]
            shown = " / ".join(f"{share:.0%}" for share in shares)
            rows.append([name, f"{pace:,.0f}", f"{pace / best:.2f}x", shown])
        table([f"{shape.title()} shape", "Tokens/s", "Of best stock", "Of the bound"], rows)


def smollm2(corpus: Corpus) -> None:
    """The card's step: four windows of 1,024 tokens."""
    tokenizer = Path(hf_hub_download(SMOLLM2, "tokenizer.json"))
    tokens = corpus.tokens(corpus.valid, tokenizer, "<|endoftext|>")
    common = {"model": SMOLLM2, "max_steps": 3}
    stock = partial(stock_pretrain, corpus, "smollm2", None, tokens=tokens, length=1024, **common)
    own = partial(
        ours,
        corpus,
        "smollm2",
        "pretrain",
        data=corpus.valid,
        batch_size=4,
        eval_tokens=1,
        **common,
    )
    runs: dict[str, Callable[[], Run]] = {
        "stock, 1 window at once": partial(stock, **_split(4096, 1024, 1024)),
        "stock, 1 window at once, compiled": partial(
            stock, torch_compile=True, **_split(4096, 1024, 1024)
        ),
        "stock, 1 window at once, checkpointed": partial(
            stock, gradient_checkpointing=True, **_split(4096, 1024, 1024)
        ),
        "stock, 4 windows at once": partial(stock, **_split(4096, 4096, 1024)),
        "atom-hf": partial(own, torch_compile=True),
    }
    rows: list[list[object]] = []
    for name, turns in _race(runs, "atom-hf", 4096).items():
        paces = " / ".join(f"{turn.pace:,.0f}" for turn in turns)
        rows.append([name, paces, " / ".join(f"{turn.peak_megabytes:,.0f}" for turn in turns)])
    table(["SmolLM2-135M", "Tokens/s", "Peak MB"], rows)
