"""Many clients at `atom-hf serve` for a long time, of whom some leave and some send rubbish."""

from __future__ import annotations

import asyncio
import json
import random
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.request import urlopen

import psutil

from atom_hf.cli.console import table
from benchmarks.load import OUR_SERVER, Answer, Json, ask, sent, started
from benchmarks.serving import Model, Workload

if TYPE_CHECKING:
    from benchmarks.corpus import Corpus

CLIENTS = 64
KNOWN_REQUESTS = 600  # whose tokens are several times what the prefix cache holds
PAUSE_SECONDS = 2.0  # at most, between one client's requests
ODDS = {"whole": 35, "streamed": 35, "abandoned": 15, "malformed": 10, "oversized": 5}
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


def _encoded(request: Json) -> bytes:
    return json.dumps(request).encode()


def _json_format(schema: Json) -> Json:
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


MALFORMED = [
    *(b'{"messages": [', b"\xff\xfe", b"[" * 5000, b"null", b'{"messages": 5}'),
    _encoded(HELLO | {"tool_choice": "required"}),
    _encoded(HELLO | {"temperature": -1}),
    _encoded(HELLO | _json_format({"type": "array", "uniqueItems": True})),
]
OVERSIZED = [
    _encoded(HELLO | {"user": "a" * 2**20}),
    _encoded(HELLO | {"max_tokens": 10**9}),
    _encoded({"messages": [{"role": "user", "content": "a long way " * 3000}]}),
    _encoded(HELLO | _json_format({"title": "a" * 10**5})),
]


def _text(answer: Answer) -> str:
    choices = (choice for part in answer.objects for choice in part["choices"])
    return "".join(each.get("message", each.get("delta")).get("content", "") for each in choices)


class Soak:
    def __init__(self, port: int, stories: Path) -> None:
        self.port, self.rng, self.is_over = port, random.Random(0), False
        self.outcomes: Counter[tuple[str, str]] = Counter()
        workload = Workload(stories, Model("atom-mini", 48, 1), seed=2)
        self.requests = [
            workload.take(1, shared=seed % 3 == 0)[0] | self._variant(seed) | {"seed": seed}
            for seed in range(KNOWN_REQUESTS)
        ]
        self.expected: list[str] = []

    def _variant(self, seed: int) -> Json:
        schema = _json_format({"type": "string", "maxLength": 10 + seed // 10})
        others = [schema, {"logprobs": True}, {"stop": " happy"}, {"presence_penalty": 1}]
        return others[seed % 10] if seed % 10 < len(others) else {}

    async def run(self, server: psutil.Process, minutes: int) -> list[float]:
        """Returns the server's memory after each minute, in MB."""
        memory = []
        for request in self.requests:  # each alone, for the answer that it must always get
            self.expected.append(_text(await ask(self.port, _encoded(request))))
        clients = asyncio.gather(*(self._client() for _ in range(CLIENTS)))
        for _ in range(minutes):
            for _ in range(60):  # by seconds, so that time spent suspended does not count
                await asyncio.sleep(1)
            memory.append(server.memory_info().rss / 2**20)
        self.is_over = True
        await clients
        return memory

    async def _client(self) -> None:
        while not self.is_over:
            (kind,) = self.rng.choices(list(ODDS), list(ODDS.values()))
            try:
                outcome = await self._call(kind)
            except (OSError, EOFError, ValueError) as error:
                outcome = type(error).__name__
            self.outcomes[kind, outcome] += 1
            await asyncio.sleep(self.rng.uniform(0, PAUSE_SECONDS))

    async def _call(self, kind: str) -> str:
        if kind in ("malformed", "oversized"):
            body = self.rng.choice(MALFORMED if kind == "malformed" else OVERSIZED)
            return str((await ask(self.port, body)).status)
        request = self.requests[number := self.rng.randrange(KNOWN_REQUESTS)]
        if kind == "abandoned":
            long = {"max_tokens": 2000, "stream": self.rng.random() < 0.5}
            async with sent(self.port, _encoded(request | long)):
                await asyncio.sleep(self.rng.uniform(0, 0.2))
            return "left"
        answer = await ask(self.port, _encoded(request | {"stream": kind == "streamed"}))
        if answer.status != 200:
            return str(answer.status)
        return "200, same text" if _text(answer) == self.expected[number] else "200, OTHER TEXT"


def soak(stories: Path, minutes: int) -> None:
    with started(OUR_SERVER) as (port, server):
        run = Soak(port, stories)
        memory = asyncio.run(run.run(server, minutes))
        with urlopen(f"http://127.0.0.1:{port}/health") as health:
            left = json.load(health)["queue"]
    rows = [[*key, f"{count:,}"] for key, count in sorted(run.outcomes.items())]
    print(table(["Request", "Outcome", "Count"], rows), end="\n\n")
    print(f"Memory by minute, MB: {', '.join(f'{size:.0f}' for size in memory)}")
    print(f"Left in the queue: {left}", end="\n\n", flush=True)


def measure(corpus: Corpus) -> None:
    soak(corpus.valid, minutes=10)
