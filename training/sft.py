"""Fine-tunes a model on prompts and responses.

Launch it with `accelerate launch` or `torchrun`. It takes the flags of `atom-hf sft`.
"""

import sys

from atom_hf.console import plain_errors
from atom_hf.training.harness import train

if __name__ == "__main__":
    with plain_errors():
        train("sft", sys.argv[1:])
