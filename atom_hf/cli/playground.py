"""`atom-hf playground`."""

from argparse import Namespace
from importlib.util import find_spec

from atom_hf.cli.options import (
    Commands,
    add_command,
    add_device,
    add_model,
    open_for_inference,
    shown_name,
)
from atom_hf.modeling.errors import AtomError


def add_to(commands: Commands) -> None:
    playground = add_command(commands, "playground", "try a model in the browser", _playground)
    add_model(playground)
    add_device(playground)
    playground.add_argument("--host", default="127.0.0.1", help="default: this machine only")
    playground.add_argument("--port", type=int, help="default: the first free one from 7860")


def _playground(options: Namespace) -> None:
    if not find_spec("gradio"):
        raise AtomError('The playground needs Gradio: pip install "gradio>=6"')
    from atom_hf.playground import serve

    serve(*open_for_inference(options), shown_name(options.model), options.host, options.port)
