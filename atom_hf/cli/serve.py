"""`atom-hf serve`."""

import gc
import logging
import os
import signal
import sys
from argparse import Namespace
from importlib.util import find_spec

from atom_hf.cli.options import (
    Commands,
    add_command,
    add_device,
    add_model,
    add_quantize,
    open_for_inference,
    shown_name,
)
from atom_hf.modeling.errors import AtomError
from atom_hf.server.limits import Limits

logger = logging.getLogger(__name__)

LIMITS = {
    "max_tokens": "the most new tokens that a request may ask for",
    "max_queue": "the most choices that run or wait",
    "max_body_bytes": "the largest request",
}


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "serve", "serve a model through OpenAI's API", _serve)
    add_model(parser)
    add_device(parser)
    add_quantize(parser)
    parser.add_argument("--host", default="127.0.0.1", help="default: this machine only")
    parser.add_argument("--port", type=int, default=8000, help="default: 8000; 0 is any free one")
    parser.add_argument("--api_key", help="that clients must send (default: $ATOM_HF_API_KEY)")
    parser.add_argument(
        "--allowed_hosts", nargs="+", default=[], help="host names by which clients reach it"
    )
    for name, summary in LIMITS.items():
        default = getattr(Limits, name)
        parser.add_argument(
            f"--{name}", type=int, default=default, help=f"{summary} (default: {default})"
        )


def _serve(options: Namespace) -> None:
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise AtomError("The server needs FastAPI and uvicorn: pip install fastapi uvicorn")
    from atom_hf.server.app import create_server, listen
    from atom_hf.server.guard import KEY_VARIABLE, Access
    from atom_hf.server.model import ServedModel

    limits = {name: getattr(options, name) for name in LIMITS}
    if wrong := [name for name, value in limits.items() if value < 1]:
        raise AtomError(f"--{wrong[0]} must be 1 or more.")
    key = options.api_key or os.environ.get(KEY_VARIABLE)
    access = Access(options.host, key, options.allowed_hosts)
    with listen(options.host, options.port) as listener:  # first, as loading takes longer to fail
        name = shown_name(options.model)
        model = ServedModel(name, *open_for_inference(options), options.quantize, Limits(**limits))
        server = create_server(model, access)
        gc.freeze()  # or each full collection would pause every stream to go through the imports
        # uvicorn raises the signal again once the last request has finished.
        signal.signal(signal.SIGTERM, lambda *unused: sys.exit())
        host = f"[{options.host}]" if ":" in options.host else options.host
        logger.info(f"Serving {name} at http://{host}:{listener.getsockname()[1]}/v1")
        server.run([listener])
