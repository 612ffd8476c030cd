"""The decoding peer: llama.cpp's own `llama_decode`, in a process of its own and with no sampling.

Takes a GGUF file, a thread count, a prompt length, a number of steps and the cases to run. Prints
tokens per second as JSON. Each figure is the best over flash attention on and off.
"""

import json
import sys
import time
from functools import partial
from typing import Any

import llama_cpp as lib

from benchmarks.timing import typical

BATCH, SHORT_PROMPT = 32, 4


def _rate(context: Any, rows: int, prompt: int, steps: int) -> float:
    lib.llama_memory_clear(lib.llama_get_memory(context), False)
    batch = lib.llama_batch_init(rows * prompt, 0, 1)
    began = time.perf_counter()
    for start, end in [(0, prompt), *((at, at + 1) for at in range(prompt, prompt + steps - 1))]:
        batch.n_tokens = 0
        for row in range(rows):
            for position in range(start, end):
                at, batch.n_tokens = batch.n_tokens, batch.n_tokens + 1
                batch.token[at], batch.pos[at] = 300 + row + position, position
                batch.n_seq_id[at], batch.seq_id[at][0], batch.logits[at] = (
                    1,
                    row,
                    position == end - 1,
                )
        assert lib.llama_decode(context, batch) == 0
    seconds = time.perf_counter() - began
    lib.llama_batch_free(batch)
    return rows * (steps if steps > 1 else prompt) / seconds


def measure(file: str, threads: int, prompt: int, steps: int, cases: list[str]) -> dict[str, float]:
    lib.llama_backend_init()
    model = lib.llama_model_load_from_file(file.encode(), lib.llama_model_default_params())
    shapes = {"stream": (1, SHORT_PROMPT, steps), "batch": (BATCH, SHORT_PROMPT, steps)}
    shapes["prefill"] = (1, prompt, 1)
    rates = dict.fromkeys(cases, 0.0)
    for case in cases:
        rows, length, count = shapes[case]
        for flash in (lib.LLAMA_FLASH_ATTN_TYPE_DISABLED, lib.LLAMA_FLASH_ATTN_TYPE_ENABLED):
            settings = lib.llama_context_default_params()
            settings.n_ctx, settings.n_seq_max = rows * (length + count), rows
            settings.n_threads = settings.n_threads_batch = threads
            settings.flash_attn_type = flash
            context = lib.llama_init_from_model(model, settings)
            _rate(context, rows, SHORT_PROMPT, 3)
            rates[case] = max(rates[case], typical(partial(_rate, context, *shapes[case])))
            lib.llama_free(context)
    return rates


if __name__ == "__main__":
    file, threads, prompt, steps, *cases = sys.argv[1:]
    print(json.dumps(measure(file, int(threads), int(prompt), int(steps), cases)))
