"""Refuses a model that cannot fit, before the system kills the process for trying."""

import psutil

from atom_hf.modeling.errors import AtomError


def require_memory(parameters: int, bytes_each: int, job: str, mend: str) -> None:
    needed, present = parameters * bytes_each, psutil.virtual_memory().total
    if needed > present:
        raise AtomError(
            f"{job} {parameters:,} parameters needs over {needed / 1e9:,.1f} GB of memory, and "
            f"this machine has {present / 1e9:,.1f}. {mend}"
        )
