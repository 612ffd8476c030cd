"""Checks a GPU against the CPU, and times it beside the stock tools. It needs no data."""

import argparse
import tempfile
from pathlib import Path

import torch

from atom_hf import hardware
from benchmarks.contestants import table
from benchmarks.gpu import checks, speed
from benchmarks.gpu.bench import Bench

PARTS = ("checks", "training", "generation")


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args(words)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. With --device cpu, this runs at a small scale.")
    print(hardware.describe_hardware(options.device)["name"], "- torch", torch.__version__)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(options.device, Path(folder))
        found = list(checks.run(bench)) if "checks" in options.only else []
        rows: list[list[object]] = [
            [check.name, f"{check.value:.2g}", check.limit, "ok" if check.holds else "FAILED"]
            for check in found
        ]
        table(["Check", "Found", "At most", ""], rows)
        if "training" in options.only:
            speed.training(bench)
        if "generation" in options.only:
            speed.generation(bench)
    if not all(check.holds for check in found):
        raise SystemExit("A check failed.")


if __name__ == "__main__":
    main()
