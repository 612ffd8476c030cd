"""A load generator on bare sockets, so that it takes little from the server that it measures."""

import asyncio
import json
import socket
import sys
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from subprocess import DEVNULL
from typing import Any
from urllib.request import urlopen

import numpy as np
import psutil

Json = dict[str, Any]
OUR_SERVER = [sys.executable, "-m", "atom_hf", "serve", "--device", "cpu"]


@contextmanager
def started(command: Sequence[object]) -> Iterator[tuple[int, psutil.Popen]]:
    """A server's port on loopback, and its process, once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [*map(str, command), "--port", str(port)]
    with psutil.Popen(words, stdout=DEVNULL, stderr=DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.05)
            else:
                raise SystemExit(f"{' '.join(words)} stopped.")
            yield port, process
        finally:
            process.kill()


@dataclass(frozen=True)
class Answer:
    status: int
    body: bytes
    first_text: float | None  # seconds from sending to the first text of a stream

    @property
    def objects(self) -> list[Json]:
        """The one JSON object, or a stream's."""
        parts = (part.removeprefix(b"data: ") for part in self.body.split(b"\n\n"))
        return [json.loads(part) for part in parts if part.startswith(b"{")]


@asynccontextmanager
async def sent(port: int, body: bytes) -> AsyncIterator[asyncio.StreamReader]:
    """A chat request, on a connection of its own: llama-server closes each after a stream."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n"
    head += b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n" % len(body)
    try:
        writer.write(head + body)
        yield reader
    finally:
        writer.transport.abort()


async def ask(port: int, body: bytes) -> Answer:
    began, first_text, parts = time.perf_counter(), None, []
    async with sent(port, body) as reader:
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        if b"transfer-encoding: chunked" in head:
            while size := int(await reader.readline(), 16):
                parts.append((await reader.readexactly(size + 2))[:-2])
                if first_text is None and _has_text(parts[-1]):
                    first_text = time.perf_counter() - began
        else:
            length = head.partition(b"content-length:")[2].partition(b"\r\n")[0]
            parts.append(await reader.readexactly(int(length)))
    return Answer(int(head.split()[1]), b"".join(parts), first_text)


def _has_text(chunk: bytes) -> bool:
    return chunk.count(b'"content":"') > chunk.count(b'"content":""')


@dataclass(frozen=True)
class Load:
    tokens_per_second: float
    first_text_p95: float  # seconds
    own_cores: float  # that the load generator took
    prompt_tokens: dict[int, int]  # by request


def run_load(port: int, requests: Sequence[Json], clients: int) -> Load:
    """Each client takes the next streamed request as soon as it has read its last."""
    bodies = enumerate([json.dumps(request).encode() for request in requests])
    answers: dict[int, Answer] = {}

    async def client() -> None:
        for number, body in bodies:
            answers[number] = await ask(port, body)

    async def run() -> None:
        await asyncio.gather(*(client() for _ in range(clients)))

    began, used = time.perf_counter(), time.process_time()
    asyncio.run(run())
    seconds, used = time.perf_counter() - began, time.process_time() - used
    if failed := [answer for answer in answers.values() if answer.status != 200]:
        raise SystemExit(f"A request failed: {failed[0].body[:300]!r}")
    tokens, lengths = 0, {}
    for number, answer in answers.items():
        if usage := (chunks := answer.objects)[-1].get("usage"):
            tokens += usage["completion_tokens"]
            lengths[number] = usage["prompt_tokens"]
        else:  # llama-server, which sends a chunk for each token, ends a few streams with an error
            print(f"A stream ended with {chunks[-1]}", file=sys.stderr)
            tokens += len(chunks)
    waits = [answer.first_text for answer in answers.values() if answer.first_text]
    return Load(tokens / seconds, float(np.percentile(waits, 95)), used / seconds, lengths)
