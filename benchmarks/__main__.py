"""Runs the benchmarks, ours and the peers', and prints their tables."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import (
    accuracy,
    decoding,
    interfaces,
    planner,
    preparation,
    scheduling,
    serving,
    sft,
    soak,
    stories,
    throughput,
    time_to_loss,
    tricks,
)
from benchmarks.contestants import SMOLLM2
from benchmarks.corpus import Corpus

PARTS: dict[str, Callable[[Corpus], None]] = {
    "preparation": preparation.measure,
    "throughput": throughput.from_scratch,
    "sft": sft.measure,
    "smollm2": throughput.smollm2,
    "time-to-loss": partial(time_to_loss.measure, time_to_loss.HORIZON),
    "time-to-loss-mini": partial(time_to_loss.measure, time_to_loss.MINI),
    "shakespeare": planner.shakespeare,
    "planner-time": planner.longer,
    "planner-settings": planner.other_settings,
    "extension": planner.extension,
    "decoding": decoding.measure,
    "scheduling": scheduling.measure,
    "serving": serving.measure,
    "soak": soak.measure,
    "engine-accuracy": accuracy.engine,
    "stories": stories.measure,
    "generate": partial(interfaces.generate_and_pipeline, "atom-mini", 3),
    "generate-smollm2": partial(interfaces.generate_and_pipeline, SMOLLM2, 1),
    "startup": interfaces.startup,
    "interfaces": interfaces.measure,
    "tricks": tricks.measure,
    "start": tricks.start,
    "shortcuts": tricks.shortcuts,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of stories; see docs/benchmarks.md")
    parser.add_argument("--work", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    for part in options.only:
        PARTS[part](Corpus(options.data, options.work))
