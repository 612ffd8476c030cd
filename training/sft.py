"""Fine-tunes a model on prompts and responses.

Launch it with `accelerate launch` or `torchrun`. It takes the flags of `atom-hf sft`.
"""

import runpy
import sys

if __name__ == "__main__":
    sys.argv.insert(1, "sft")
    runpy.run_module("atom_hf", run_name="__main__")
