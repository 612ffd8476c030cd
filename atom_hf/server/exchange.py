"""One request for completions, from its first byte to its last."""

import asyncio
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from atom_hf.modeling.errors import AtomError
from atom_hf.server.errors import ApiError, internal_error
from atom_hf.server.jobs import Job, Queue
from atom_hf.server.model import ServedModel
from atom_hf.server.parameters import Parameters
from atom_hf.server.responses import Writer, event
from atom_hf.server.token_bytes import TokenBytes

QUICK_BYTES = 4096  # a shorter body is tokenised in about the time that a thread takes to wake
JSON = [(b"content-type", b"application/json")]
EVENTS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Endpoint:
    """An ASGI app, so that it sees a client leave whether or not the response is streamed."""

    def __init__(
        self, model: ServedModel, queue: Queue, parameters: type[Parameters], writer: type[Writer]
    ) -> None:
        self.model, self.queue, self.limits = model, queue, model.limits
        self.parameters, self.writer, self.tokens = parameters, writer, TokenBytes(model.backend)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        output = _Output(send, self.limits.client_seconds)
        with suppress(ClientDisconnect):
            try:
                await self._answer(Request(scope, receive), output)
            except ClientDisconnect:
                raise
            except Exception as error:
                refusal = error if isinstance(error, ApiError) else internal_error(error)
                if output.has_begun:
                    await output.write(event(refusal.body), is_last=True)
                else:
                    await refusal.response()(scope, receive, send)

    async def _answer(self, http: Request, output: _Output) -> None:
        body = await self._read(http)
        request = self.parameters.parse(body)
        with closing(self.queue.admit(request.choice_count, request.stream)) as job:
            is_slow = len(body) > QUICK_BYTES or request.response_format or self.model.is_task
            prepare = partial(self.model.choices, request, job.notify)
            try:
                job.start(await _call(prepare, bool(is_slow) or request.choice_count > 1))
            except AtomError as error:
                raise ApiError(str(error)) from None
            # With the body read, the only message left to receive is the disconnect.
            watcher = asyncio.ensure_future(http.receive())
            watcher.add_done_callback(lambda _: job.close())
            try:
                await self._respond(job, self.writer(self.model.name, request, self.tokens), output)
            finally:
                watcher.cancel()

    async def _read(self, http: Request) -> bytes:
        body, most = bytearray(), self.limits.max_body_bytes
        too_large = partial(ApiError, f"A body can be at most {most:,} bytes.", status=413)
        if int(http.headers.get("content-length", 0)) > most:
            raise too_large()
        try:
            async with asyncio.timeout(self.limits.client_seconds):
                async for part in http.stream():
                    body += part
                    if len(body) > most:
                        raise too_large()
        except TimeoutError:
            raise ApiError("The body took too long to arrive.", status=408) from None
        return bytes(body)

    async def _respond(self, job: Job, writer: Writer, output: _Output) -> None:
        is_scored = writer.request.alternatives is not None
        if not writer.request.stream:
            if deltas := [delta async for some in job.deltas() for delta in some]:
                body = await _call(partial(writer.whole, deltas), is_scored)
                await output.begin([*JSON, (b"content-length", b"%d" % len(body))])
                await output.write(body, is_last=True)
            return
        # The headers wait for the first chunk, so that an early failure still has its status.
        async for deltas in job.deltas():
            if not output.has_begun:
                await output.begin(EVENTS)
            await output.write(await _call(partial(writer.chunks, deltas), is_scored))
        if output.has_begun:
            await output.write(writer.last_chunks(job.choices), is_last=True)


class _Output:
    """Gives up on a client that has stopped reading."""

    def __init__(self, send: Send, seconds: float) -> None:
        self._send, self._seconds, self.has_begun = send, seconds, False

    async def begin(self, headers: list[tuple[bytes, bytes]]) -> None:
        self.has_begun = True
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, body: bytes, is_last: bool = False) -> None:
        message = {"type": "http.response.body", "body": body, "more_body": not is_last}
        try:
            async with asyncio.timeout(self._seconds):
                await self._send(message)
        except TimeoutError, OSError:
            raise ClientDisconnect from None


async def _call[T](function: Callable[[], T], is_slow: bool) -> T:
    return await asyncio.to_thread(function) if is_slow else function()
