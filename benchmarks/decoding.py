"""Tokens per second through `generate_text`, with sampling, beside llama.cpp and transformers."""

import json
import os
import platform
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

import atom_hf
from atom_hf.engine.drafting import WARM_TOKENS
from atom_hf.engine.layout import aligned_zeros
from atom_hf.formats.gguf_file import write_gguf
from benchmarks.contestants import SMOLLM2, random_model, table
from benchmarks.corpus import Corpus
from benchmarks.timing import typical

SAMPLING: dict[str, Any] = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}
PROMPT, BATCH = "Once upon a time", 32
# Tokens to write, and the length of the long prompt.
LENGTHS = {"horizon": (124, 120), "atom": (252, 500), "untuned": (200, 300), "smollm2": (64, 500)}
BYTES = {"q8_0": 1 + 2 / 32, "bf16": 2, "f32": 4}


def rate(pair: Any, prompt: Any, tokens: int, counted: int | None = None, **more: Any) -> float:
    def once() -> float:
        length: dict[str, Any] = {"max_new_tokens": tokens, "min_new_tokens": tokens}
        began = time.perf_counter()
        atom_hf.generate_text(pair[0], pair[1], prompt, **SAMPLING | length | more)
        return (counted or tokens) / (time.perf_counter() - began)

    # This packs the weights and, if they are unrounded, lets the engine find its pace.
    warm = 1 if more.get("quantize") else 2 * WARM_TOKENS
    atom_hf.generate_text(
        pair[0], pair[1], PROMPT, min_new_tokens=warm, max_new_tokens=warm, **more
    )
    return typical(once)


def stock_rate(pair: Any, tokens: int) -> float:
    inputs, began = pair[1](PROMPT, return_tensors="pt"), time.perf_counter()
    length = {"max_new_tokens": tokens, "min_new_tokens": tokens}
    pair[0].generate(**inputs, do_sample=True, pad_token_id=0, **SAMPLING | length)
    return tokens / (time.perf_counter() - began)


def peer_rates(corpus: Corpus, pair: Any, name: str, form: str, *cases: str) -> dict[str, float]:
    file = corpus.work / "decoding.gguf"
    write_gguf(pair[0], pair[1], file, form)
    tokens, prompt = LENGTHS[name]
    words = (file, torch.get_num_threads(), prompt, tokens, *cases)
    command = [sys.executable, "-m", "benchmarks.peers.llama_cpp_decode", *map(str, words)]
    return dict(json.loads(subprocess.run(command, capture_output=True, check=True).stdout))


def reads_per_second(size: float) -> float:
    """How often all threads together can read that many bytes, over and over."""
    memory = torch.from_numpy(aligned_zeros((int(size) // 4,), np.float32)).fill_(1)

    def once() -> float:
        began = time.perf_counter()
        memory.sum()
        return 1 / (time.perf_counter() - began)

    return typical(once, 0.2)


def compare(corpus: Corpus, name: str) -> list[list[object]]:
    pair = atom_hf.load(SMOLLM2) if name == "smollm2" else random_model(corpus, name)
    (tokens, prompt), size = LENGTHS[name], pair[0].num_parameters()
    rows: list[list[object]] = []

    def add(case: str, ours: float, peer: str, theirs: float, width: float = 0) -> None:
        bound = f"{ours / reads_per_second(size * width):.0%}" if width else ""
        rows.append(
            [name, case, f"{ours:,.0f}", peer, f"{theirs:,.0f}", f"{ours / theirs:.2f}x", bound]
        )

    cases = ("stream", "prefill") if name == "smollm2" else ("stream", "prefill", "batch")
    peers = {}
    # SmolLM2's weights are bf16 already. The others are rounded to it once fp32 has been timed.
    for form in ("bf16", "q8_0") if name == "smollm2" else ("f32", "bf16", "q8_0"):
        if form == "bf16":
            pair[0].bfloat16().float()
        quantize = "int8" if form == "q8_0" else None
        peers[form] = peer_rates(corpus, pair, name, form, *cases)
        ours = rate(pair, PROMPT, tokens, quantize=quantize)
        case = f"{quantize or form}, one stream"
        add(case, ours, f"llama.cpp {form}", peers[form]["stream"], BYTES[form])
        if len(peers) == 1:
            add(case, ours, "transformers", stock_rate(pair, tokens))
    if "batch" in cases:
        peers |= {
            form: peer_rates(corpus, pair, name, form, *cases[1:]) for form in ("f16", "q4_0")
        }
    int8 = partial(rate, pair, quantize="int8")
    ours_by_case = {
        "prefill": partial(int8, " the" * prompt, 1, prompt),
        "batch": partial(int8, [PROMPT] * BATCH, tokens, BATCH * tokens),
    }
    for case in cases[1:]:
        best = max(peers, key=lambda form: peers[form][case])
        add(f"int8, {case}", ours_by_case[case](), f"llama.cpp {best}", peers[best][case])
    return rows


def under_stress(corpus: Corpus) -> list[list[object]]:
    """The Horizon shape in int8, each case beside its own yardstick."""
    pair = random_model(corpus, "horizon")
    stream, threads = partial(rate, pair, PROMPT, quantize="int8"), torch.get_num_threads()
    usual = stream(124)
    cases = {"Four context lengths, against one": (stream(4 * 128), usual)}
    torch.set_num_threads(1)
    alone = stream(124)
    torch.set_num_threads(threads)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as hog:
        try:
            cases["One core kept busy, against one thread"] = stream(124), alone
        finally:
            hog.kill()
    if platform.machine() == "x86_64":
        command = [sys.executable, "-m", "benchmarks.decoding", corpus.folder, corpus.work]
        limits = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
        printed = subprocess.check_output(command, env=os.environ | limits)  # type: ignore[arg-type]
        cases["AVX2 only, against all features"] = float(printed), usual
    rows: list[list[object]] = [
        [k, f"{a:,.0f} tokens/s, {a / b:.2f}x"] for k, (a, b) in cases.items()
    ]
    resident = []
    for calls in (50, 1000):
        for _ in range(calls):
            atom_hf.generate_text(pair[0], pair[1], PROMPT, max_new_tokens=4, quantize="int8")
        resident.append(psutil.Process().memory_info().rss)
    return [*rows, ["Memory gained in 1,000 calls", f"{(resident[1] - resident[0]) / 1e6:.1f} MB"]]


def measure(corpus: Corpus) -> None:
    header = ["Shape", "Case", "atom-hf", "Peer", "Peer's", "Ratio", "Of memory bound"]
    table(header, [row for name in LENGTHS for row in compare(corpus, name)])
    table(["Horizon shape, int8", "Result"], under_stress(corpus))


if __name__ == "__main__":
    horizon = random_model(Corpus(*map(Path, sys.argv[1:])), "horizon")
    print(rate(horizon, PROMPT, 124, quantize="int8"))
