"""The routes, and the uvicorn server that runs them."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from atom_hf.engine.batching import MAX_RUNNING
from atom_hf.modeling.errors import AtomError
from atom_hf.server.errors import ApiError
from atom_hf.server.exchange import Endpoint
from atom_hf.server.guard import Access, Guard
from atom_hf.server.jobs import Queue
from atom_hf.server.limits import Limits
from atom_hf.server.model import ServedModel
from atom_hf.server.parameters import ChatParameters, TextParameters
from atom_hf.server.responses import ChatWriter, Json, TextWriter

ROUTES = "GET /health, GET /v1/models, POST /v1/completions and POST /v1/chat/completions"


def create_app(model: ServedModel, access: Access) -> FastAPI:
    queue = Queue(model.limits.max_queue)
    card: Json = {"id": model.name, "object": "model", "created": int(time.time())}
    card |= {"owned_by": "atom-hf", "max_model_len": model.completer.context}

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        # A label search holds a thread while it waits, so few threads would mean small batches.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(MAX_RUNNING))
        with model.completer.in_background():
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    app.add_middleware(Guard, access=access)
    for path, endpoint in {
        "/v1/chat/completions": Endpoint(model, queue, ChatParameters, ChatWriter),
        "/v1/completions": Endpoint(model, queue, TextParameters, TextWriter),
    }.items():
        app.add_route(path, endpoint, ["POST"])  # type: ignore[arg-type]

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok", "queue": len(queue)}

    @app.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}", response_model=None)
    async def retrieve_model(name: str) -> Json | Response:
        missing = ApiError(f"This server has only {model.name}.", "model", "model_not_found", 404)
        return card if name == model.name else missing.response()

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}. The routes are {ROUTES}."
        response = ApiError(message, status=error.status_code).response()
        response.headers.update(error.headers or {})
        return response

    return app


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise AtomError(f"Cannot listen: {error}. Pass another --port or --host.") from error
    # Connections inherit this. asyncio sets it only on the sockets that it opens itself.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A closed connection lingers until its last bytes are read, unless Linux is told to give up.
    if option := getattr(socket, "TCP_USER_TIMEOUT", None):
        listener.setsockopt(socket.IPPROTO_TCP, option, int(1000 * Limits.client_seconds))
    return listener


def create_server(model: ServedModel, access: Access) -> uvicorn.Server:
    """To be `run` on a listening socket. On SIGTERM it lets running requests finish."""
    model.completer.complete("", max_new_tokens=2, min_new_tokens=0).result()  # loads the kernels
    config = uvicorn.Config(
        create_app(model, access),
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        ws="none",
        timeout_graceful_shutdown=model.limits.shutdown_seconds,
    )
    return uvicorn.Server(config)
