"""Tokens per second through `generate_text`, with sampling, beside llama.cpp and transformers."""

import os
import platform
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen, check_output
from typing import Any

import numpy as np
import psutil
import torch
from transformers import LlamaForCausalLM

import atom_hf
from atom_hf.engine.layout import aligned_zeros
from atom_hf.engine.speculative import WARMUP_TOKENS
from atom_hf.engine.weights import COMPRESSED_FROM
from atom_hf.formats.gguf_file import write_gguf
from benchmarks.contestants import SMOLLM2, random_model, table
from benchmarks.corpus import Corpus
from benchmarks.timing import TURN_SECONDS, in_turns, typical

SAMPLING: dict[str, Any] = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}
PROMPT, PROMPT_TOKENS, BATCH, ROUNDS = "Once upon a time", 4, 32, 9
# Tokens to write, and the length of the long prompt.
LENGTHS = {"horizon": (124, 120), "atom": (252, 500), "untuned": (200, 300), "smollm2": (64, 500)}
BYTES = {"q8_0": 1 + 2 / 32, "bf16": 2, "f32": 4}


def ours(
    pair: Any, prompt: Any, tokens: int, counted: int | None = None, **more: Any
) -> Callable[[], float]:
    def once() -> float:
        length: dict[str, Any] = {"max_new_tokens": tokens, "min_new_tokens": tokens}
        began = time.perf_counter()
        atom_hf.generate_text(pair[0], pair[1], prompt, **SAMPLING | length | more)
        return (counted or tokens) / (time.perf_counter() - began)

    # This packs the weights, and lets speculative decoding find its draft length.
    warm = 1 if more.get("quantize") else 2 * WARMUP_TOKENS
    atom_hf.generate_text(
        pair[0], pair[1], PROMPT, min_new_tokens=warm, max_new_tokens=warm, **more
    )
    return partial(typical, once, TURN_SECONDS)


def stock_rate(pair: Any, tokens: int) -> float:
    inputs, began = pair[1](PROMPT, return_tensors="pt"), time.perf_counter()
    length = {"max_new_tokens": tokens, "min_new_tokens": tokens}
    LlamaForCausalLM.generate(
        pair[0], **inputs, do_sample=True, pad_token_id=0, **SAMPLING | length
    )
    return tokens / (time.perf_counter() - began)


@contextmanager
def llama_cpp(corpus: Corpus, pair: Any, form: str) -> Iterator[Callable[..., float]]:
    file = corpus.work / f"decoding-{form}.gguf"
    write_gguf(pair[0], pair[1], file, form)
    words = ("-m", "benchmarks.peers.llama_cpp_decode", str(file), str(torch.get_num_threads()))
    with Popen(
        [sys.executable, *words], stdin=PIPE, stdout=PIPE, stderr=DEVNULL, text=True
    ) as peer:
        assert peer.stdout
        answers = peer.stdout
        if answers.readline() != "ready\n":
            raise SystemExit(f"llama.cpp could not open {file}. Is llama-cpp-python installed?")

        def rate(*case: int) -> float:
            print(*case, file=peer.stdin, flush=True)
            return float(answers.readline())

        yield rate
    file.unlink()


def settings_of(peers: dict[str, Any], *case: int) -> dict[str, Callable[[], float]]:
    return {
        f"llama.cpp {form}{', flash' * flash}": partial(rate, *case, flash)
        for form, rate in peers.items()
        for flash in (0, 1)
    }


def reads_per_second(size: float) -> float:
    """How often all threads together can read that many bytes, over and over."""
    memory = torch.from_numpy(aligned_zeros((int(size) // 4,), np.float32)).fill_(1)

    def once() -> float:
        began = time.perf_counter()
        memory.sum()
        return 1 / (time.perf_counter() - began)

    return typical(once, TURN_SECONDS)


def compare(corpus: Corpus, name: str, processes: ExitStack) -> Iterator[list[object]]:
    pair = atom_hf.load(SMOLLM2) if name == "smollm2" else random_model(corpus, name)
    (tokens, prompt), size = LENGTHS[name], pair[0].num_parameters()

    def race(case: str, own: Any, others: dict[str, Any], rounds: int, width: float = 0) -> Any:
        bound = {"bound": partial(reads_per_second, size * width)} if width else {}
        rates = in_turns({"ours": own} | others | bound, rounds)
        rate, best = rates["ours"], max(others, key=rates.__getitem__)
        figures = f"{rate:,.0f}", best, f"{rates[best]:,.0f}", f"{rate / rates[best]:.2f}x"
        return [name, case, *figures, f"{rate / rates['bound']:.0%}" if width else ""]

    peers = {}
    # SmolLM2's weights are bf16 already. The others are rounded to it once fp32 has been timed.
    for form in ("bf16", "q8_0") if name == "smollm2" else ("f32", "bf16", "q8_0"):
        if form == "bf16":
            pair[0].bfloat16().float()
        quantize = "int8" if form == "q8_0" else None
        peers[form] = processes.enter_context(llama_cpp(corpus, pair, form))
        case, own = f"{quantize or form}, one stream", ours(pair, PROMPT, tokens, quantize=quantize)
        others = settings_of({form: peers[form]}, 1, PROMPT_TOKENS, tokens)
        width = 1.5 if form == "bf16" and size >= COMPRESSED_FROM else BYTES[form]
        yield race(case, own, others, ROUNDS, width)
        if len(peers) == 1:
            yield race(case, own, {"transformers": partial(stock_rate, pair, tokens)}, 3)
    cases: dict[str, Any] = {"prefill": ((" the" * prompt, 1, prompt), (1, prompt, 1))}
    if name != "smollm2":
        cases["batch"] = ([PROMPT] * BATCH, tokens, BATCH * tokens), (BATCH, PROMPT_TOKENS, tokens)
        for form in ("f16", "q4_0"):
            peers[form] = processes.enter_context(llama_cpp(corpus, pair, form))
    for case, (own_case, peer_case) in cases.items():
        others = settings_of(peers, *peer_case)
        heat = in_turns(others, 1)
        finalists = {key: others[key] for key in sorted(heat, key=heat.__getitem__)[-3:]}
        yield race(f"int8, {case}", ours(pair, *own_case, quantize="int8"), finalists, 3)


def under_stress(corpus: Corpus) -> list[list[object]]:
    """The Horizon shape in int8, each case beside its own yardstick."""
    pair = random_model(corpus, "horizon")
    stream, threads = partial(ours, pair, PROMPT, quantize="int8"), torch.get_num_threads()
    usual = stream(124)
    far = in_turns({"four": stream(4 * 128), "one": usual}, ROUNDS)
    cases = {"Four context lengths, against one": (far["four"], far["one"])}
    torch.set_num_threads(1)
    alone = typical(usual)
    torch.set_num_threads(threads)
    with Popen([sys.executable, "-c", "while True: pass"]) as hog:
        try:
            cases["One core kept busy, against one thread"] = typical(usual), alone
        finally:
            hog.kill()
    if platform.machine() == "x86_64":
        command = [sys.executable, "-m", "benchmarks.decoding", corpus.folder, corpus.work]
        limits = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
        printed = check_output(command, env=os.environ | limits)  # type: ignore[arg-type]
        cases["AVX2 only, against all features"] = float(printed), typical(usual)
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
    rows: list[list[object]] = []
    for name in LENGTHS:
        with ExitStack() as processes:
            rows += compare(corpus, name, processes)
    table(header, rows)
    table(["Horizon shape, int8", "Result"], under_stress(corpus))


if __name__ == "__main__":
    horizon = random_model(Corpus(*map(Path, sys.argv[1:])), "horizon")
    print(typical(ours(horizon, PROMPT, 124, quantize="int8")))
