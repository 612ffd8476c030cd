"""Fine-tunes a model on prompts and responses.

Launch it with `accelerate launch` or `torchrun`. It takes the flags of `atom-hf sft`.
"""

import sys

from atom_hf.cli import main

if __name__ == "__main__":
    main(["sft", *sys.argv[1:]])
