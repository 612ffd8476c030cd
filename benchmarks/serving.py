"""`atom-hf serve` beside llama.cpp's `llama-server`, which should be built for this processor."""

from __future__ import annotations

import json
import os
import random
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from statistics import median
from subprocess import check_call
from typing import TYPE_CHECKING

from atom_hf.cli.console import table
from atom_hf.engine.thread_pool import usable_cores
from benchmarks.load import OUR_SERVER, Json, Load, run_load, started

if TYPE_CHECKING:
    from benchmarks.corpus import Corpus

CLIENTS = 16
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0}
SYSTEM_WORDS = 150
# Our flags, and the GGUF precisions of the same width, of which llama-server gets the faster.
WIDTHS = {16: ([], ["f16", "bf16"]), 8: (["--quantize", "int8"], ["q8_0"])}


@dataclass(frozen=True)
class Model:
    name: str
    new_tokens: int  # on average; a request asks for from half to one and a half times as many
    requests: int  # in one round, for each client


MODELS = [Model("atom-mini", 128, 4), Model("HuggingFaceTB/SmolLM2-135M-Instruct", 48, 1)]


class Workload:
    """Chat requests that never repeat, so that only the template and system prompt are cached."""

    def __init__(self, stories_file: Path, model: Model, seed: int) -> None:
        lines = stories_file.read_text(encoding="utf-8").splitlines()
        text = " ".join(json.loads(line)["text"] for line in lines)
        self.system = " ".join(text.split()[:SYSTEM_WORDS])
        self.words = sorted(set(re.findall(" ([a-z]{4,}) ", text)))
        self.model, self.rng = model, random.Random(seed)

    def take(self, count: int, shared: bool, new_tokens: int | None = None) -> list[Json]:
        return list(islice(self._requests(shared, new_tokens or self.model.new_tokens), count))

    def _requests(self, shared: bool, new_tokens: int) -> Iterator[Json]:
        while True:
            words = ", ".join(self.rng.sample(self.words, 3))
            user = {"role": "user", "content": f"Write a short story.\nWords: {words}"}
            yield SAMPLING | {
                "messages": [{"role": "system", "content": self.system}] * shared + [user],
                "max_tokens": self.rng.randint(new_tokens // 2, new_tokens * 3 // 2),
                "stream": True,
                "stream_options": {"include_usage": True},
            }


def gguf(work: Path, model: Model, precision: str) -> Path:
    folder = work / f"serving-{Path(model.name).name}-{precision}"
    if not folder.exists():
        flags = ["--format", "gguf", "--quantize", precision]
        check_call([sys.executable, "-m", "atom_hf", "export", model.name, folder, *flags])
    return folder / "model.gguf"


def llama_server(settings: Iterable[str], clients: int) -> list[str]:
    fixed = f"--parallel {clients} --ctx-size {512 * clients} --log-disable"
    flags = chain.from_iterable(setting.split(" ", 1) for setting in settings)
    return [os.environ.get("LLAMA_SERVER", "llama-server"), *fixed.split(), *flags]


def best_settings(stories: Path, work: Path, model: Model, width: int, clients: int) -> list[str]:
    """Tries each alternative in turn and keeps it if it is faster. Kept in `work` between runs."""
    cores = usable_cores()
    choices = [
        [f"--model {gguf(work, model, precision)}" for precision in WIDTHS[width][1]],
        ["--flash-attn on", "--flash-attn off"],
        ["--kv-unified", "--no-kv-unified"][: 1 + (clients > 1)],
        [f"--threads {count}" for count in sorted({cores, max(1, cores - 1)}, reverse=True)],
        ["--cache-ram 0", "--cache-ram 8192"],
        ["", "--backend-sampling"],
    ]
    file = work / f"serving-{Path(model.name).name}-{width}-{clients}.json"
    known: dict[str, float] = json.loads(file.read_text()) if file.exists() else {}

    def rate(settings: list[str]) -> float:
        if (key := " ".join(settings)) not in known:
            workload = Workload(stories, model, seed=0)
            with started(llama_server(filter(None, settings), clients)) as (port, _):
                run_load(port, workload.take(1, False, 4), 1)
                requests = workload.take(max(2, clients), False, model.new_tokens // 2)
                known[key] = run_load(port, requests, clients).tokens_per_second
            file.write_text(json.dumps(known, indent=1))
        return known[key]

    best = [options[0] for options in choices]
    for place, options in enumerate(choices):
        best = max(([*best[:place], each, *best[place + 1 :]] for each in options), key=rate)
    return list(filter(None, best))


def compare(
    stories: Path, work: Path, model: Model, width: int, rounds: int
) -> Iterator[list[str]]:
    """The servers take turns at the same requests. Each figure is the median of the rounds."""
    workload = Workload(stories, model, seed=1)
    with started([*OUR_SERVER, "--model", model.name, *WIDTHS[width][0]]) as (ours, _):
        for clients, shared in ((CLIENTS, False), (CLIENTS, True), (1, False)):
            settings = best_settings(stories, work, model, width, clients)
            print(f"llama-server, {clients} clients: {' '.join(settings)}", file=sys.stderr)
            with started(llama_server(settings, clients)) as (theirs, _):
                loads: dict[int, list[Load]] = {ours: [], theirs: []}
                for port in loads:  # so that each of llama-server's slots holds the system prompt
                    run_load(port, workload.take(clients, shared, 4), clients)
                for _ in range(rounds):
                    requests = workload.take(max(4, clients * model.requests), shared)
                    for port, found in loads.items():
                        found.append(run_load(port, requests, clients))
            case = [Path(model.name).name, str(width), f"{clients}{', system prompt' * shared}"]
            yield [*case, *_figures(loads[ours], loads[theirs])]


def _figures(ours: list[Load], theirs: list[Load]) -> list[str]:
    for own, other in zip(ours, theirs, strict=True):
        if not other.prompt_tokens.items() <= own.prompt_tokens.items():
            raise SystemExit("The two servers turned the same messages into different prompts.")
    rates, waits, costs = (
        [median(getattr(load, name) for load in loads) for loads in (ours, theirs)]
        for name in ("tokens_per_second", "first_text_p95", "own_cores")
    )
    return [
        *(f"{rate:,.0f}" for rate in rates),
        f"{rates[0] / rates[1]:.2f}x",
        " / ".join(f"{1000 * wait:,.0f}" for wait in waits),
        " / ".join(f"{cost:.0%}" for cost in costs),
    ]


def measure(corpus: Corpus, rounds: int = 3) -> None:
    header = ["Model", "Bits", "Clients", "Ours, tokens/s", "llama-server", "Ratio"]
    header += ["First token at p95, ms", "Load generator, of a core"]
    cases = [(model, width) for model in MODELS for width in WIDTHS]
    rows = [row for case in cases for row in compare(corpus.valid, corpus.work, *case, rounds)]
    print(table(header, rows), end="\n\n", flush=True)
