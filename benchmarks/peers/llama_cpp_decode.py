"""The decoding peer: llama.cpp's own `llama_decode`, in a process of its own and with no sampling.

Takes a GGUF file and a thread count. Once it has printed "ready", it answers each line of input
(rows, prompt length, steps, and 1 for flash attention) with tokens per second.
"""

import sys
import time
from functools import partial
from typing import Any

import llama_cpp as lib

from benchmarks.timing import TURN_SECONDS, typical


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


def serve(file: str, threads: int) -> None:
    lib.llama_backend_init()
    model = lib.llama_model_load_from_file(file.encode(), lib.llama_model_default_params())
    print("ready", flush=True)
    for line in sys.stdin:
        rows, prompt, steps, flash = map(int, line.split())
        settings = lib.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max = rows * (prompt + steps), rows
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = (
            lib.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash else lib.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        context = lib.llama_init_from_model(model, settings)
        _rate(context, rows, prompt, min(steps, 16))
        rate = typical(partial(_rate, context, rows, prompt, steps), TURN_SECONDS)
        lib.llama_free(context)
        print(rate, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))
