"""Pre-trains a model on plain text, from scratch or from weights.

Launch it with `accelerate launch` or `torchrun`. It takes the flags of `atom-hf pretrain`.
"""

import runpy
import sys

if __name__ == "__main__":
    sys.argv.insert(1, "pretrain")
    runpy.run_module("atom_hf", run_name="__main__")
