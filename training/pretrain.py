"""Pre-trains a model on plain text, from scratch or from weights.

Launch it with `accelerate launch` or `torchrun`. It takes the flags of `atom-hf pretrain`.
"""

import sys

from atom_hf.cli import main

if __name__ == "__main__":
    main(["pretrain", *sys.argv[1:]])
