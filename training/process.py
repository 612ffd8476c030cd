"""Keeps a library call from changing the process that made it."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from atom_hf.loading import without_progress_bars


@contextmanager
def restoring_process() -> Iterator[None]:
    """Undoes what the Trainer and accelerate do: they set variables, and seed every generator."""
    environment, python_rng, numpy_rng = dict(os.environ), random.getstate(), np.random.get_state()
    deterministic = torch.are_deterministic_algorithms_enabled()
    try:
        with torch.random.fork_rng(), without_progress_bars():
            yield
    finally:
        torch.use_deterministic_algorithms(deterministic)
        random.setstate(python_rng)
        np.random.set_state(numpy_rng)
        for name in os.environ.keys() - environment:
            del os.environ[name]
        os.environ.update(environment.items() - os.environ.items())
