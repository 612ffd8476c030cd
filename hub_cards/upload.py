"""Sends a model to the Hugging Face hub. It takes the arguments of `atom-hf upload`."""

import sys

from atom_hf.cli import main

if __name__ == "__main__":
    main(["upload", *sys.argv[1:]])
