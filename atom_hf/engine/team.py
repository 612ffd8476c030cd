"""Compiles the kernels, once per machine, and keeps the threads that run them."""

import os
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import joblib
import numba
import numpy as np
import torch
from numba.core import event

from atom_hf.engine.layout import address, aligned_zeros
from atom_hf.engine.sharing import BOARD, work
from atom_hf.files import digest_files

MOST_THREADS = 8  # a step of a tiny model is too short to share further


class _Notice(event.Listener):
    given = False

    def on_start(self, started: Any) -> None:
        if not self.given:
            print("Compiling atom-hf's CPU kernels, once for this machine...", file=sys.stderr)
            self.given = True

    def on_end(self, ended: Any) -> None:
        pass


@cache
def _compiled() -> Any:
    # Numba keys its cache on this function alone, and on what it closes over.
    sources = digest_files(sorted(Path(__file__).parent.glob("*.py")))

    def enter(board: int, thread: int, threads: int, job: int, program: int, length: int) -> None:
        if sources:
            work(board, thread, threads, job, program, length)

    function: Any = numba.njit(nogil=True)(enter)
    with suppress(RuntimeError):  # no folder is writable, so every process compiles
        function.enable_caching()
    with event.install_listener("numba:compile", _Notice()):
        return function.compile((numba.int64,) * 6)


class Team:
    """Callers take turns, a program at a time. Helpers spin only while there is work about."""

    def __init__(self) -> None:
        self.reset()
        self.cores = min(joblib.cpu_count(), MOST_THREADS)  # which heeds a container's quota

    def reset(self) -> None:
        """Also after a fork, whose child has neither the threads nor their locks."""
        self.turn = threading.Lock()
        self.board = aligned_zeros((BOARD,), np.int64)
        self.board_address = address(self.board)
        self.pool = ThreadPoolExecutor(MOST_THREADS - 1, "atom-hf")
        self.helpers: dict[int, Future[None]] = {}

    def run(self, job: int, program: int, length: int) -> None:
        """Runs that many steps from an address. The job needs scratch space for every core."""
        with self.turn:
            enter, threads = _compiled(), min(torch.get_num_threads(), self.cores)
            for thread in range(1, threads):
                if thread not in self.helpers or self.helpers[thread].done():
                    self._wake(enter, thread)
            enter(self.board_address, 0, threads, job, program, length)

    def _wake(self, enter: Any, thread: int) -> None:
        # The place is taken before the helper starts, so that even a Ctrl-C between the two
        # cannot leave two of them on one scratch space.
        place = self.helpers[thread] = Future()

        def assist() -> None:
            enter(self.board_address, thread, 0, 0, 0, 0)
            place.set_result(None)

        with suppress(RuntimeError):  # the interpreter is closing, and the caller works alone
            self.pool.submit(assist)


TEAM = Team()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=TEAM.reset)
