"""Pre-trains a model on plain text, from scratch or from weights.

Launch it with `accelerate launch` or `torchrun`. It takes the flags of `atom-hf pretrain`.
"""

import sys

from atom_hf.console import plain_errors
from atom_hf.training.harness import train

if __name__ == "__main__":
    with plain_errors():
        train("pretrain", sys.argv[1:])
