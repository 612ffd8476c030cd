"""Refuses a model that cannot fit, before the system kills the process for trying."""

import math
from pathlib import Path

import psutil
from safetensors import safe_open

from atom_hf.modeling.errors import AtomError


def count_values(files: list[Path]) -> int:
    opened = [safe_open(file, "pt") for file in files]
    return sum(math.prod(one.get_slice(name).get_shape()) for one in opened for name in one.keys())  # noqa: SIM118


def require_memory(parameters: int, bytes_each: int, job: str, mend: str) -> None:
    needed, present = parameters * bytes_each, psutil.virtual_memory().total
    if needed > present:
        raise AtomError(
            f"{job} {parameters:,} parameters needs over {needed / 1e9:,.1f} GB of memory, and "
            f"this machine has {present / 1e9:,.1f}. {mend}"
        )
