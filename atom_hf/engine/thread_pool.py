"""Compiles the kernels, once per machine, and runs them on a pool of threads."""

import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

import joblib
import numba
import numpy as np
import torch
from numba.core import event

from atom_hf.engine.layout import address, aligned_zeros
from atom_hf.engine.scheduler import QUEUE_LENGTH, work
from atom_hf.files import digest_files

logger = logging.getLogger(__name__)

MAX_THREADS = 8  # a step of a tiny model is too short to split further


class _CompileNotice(event.Listener):
    given = False

    def on_start(self, started: event.Event) -> None:
        if not self.given:
            logger.warning("Compiling atom-hf's CPU kernels, once for this machine...")
            self.given = True

    def on_end(self, ended: event.Event) -> None:
        pass


@cache
def _compiled_work() -> Callable[..., None]:
    # Numba keys its cache on this function alone, and on what it closes over.
    sources = digest_files(sorted(Path(__file__).parent.glob("*.py")))

    def entry(queue: int, thread: int, threads: int, job: int, program: int, length: int) -> None:
        if sources:
            work(queue, thread, threads, job, program, length)

    dispatcher = numba.njit(nogil=True)(entry)
    with suppress(RuntimeError):  # no folder is writable, so every process compiles
        dispatcher.enable_caching()
    with event.install_listener("numba:compile", _CompileNotice()):
        return dispatcher.compile((numba.int64,) * 6)


class ThreadPool:
    """Callers take turns, a program at a time. Workers spin only while there is work."""

    def __init__(self) -> None:
        self.reset()
        self.cores = min(joblib.cpu_count(), MAX_THREADS)  # which heeds a container's quota

    def reset(self) -> None:
        """Also after a fork, whose child has neither the threads nor their locks."""
        self._lock = threading.Lock()
        self._queue = aligned_zeros((QUEUE_LENGTH,), np.int64)
        self._queue_address = address(self._queue)
        self._executor = ThreadPoolExecutor(MAX_THREADS - 1, "atom-hf")
        self._workers: dict[int, Future[None]] = {}

    def run(self, job: int, program: int, length: int) -> None:
        """Runs that many steps from an address. The job needs scratch space for every core."""
        with self._lock:
            run, threads = _compiled_work(), min(torch.get_num_threads(), self.cores)
            for thread in range(1, threads):
                if thread not in self._workers or self._workers[thread].done():
                    self._wake(thread)
            run(self._queue_address, 0, threads, job, program, length)

    def _wake(self, thread: int) -> None:
        # The number is taken before the worker starts, so that even a Ctrl-C between the two
        # cannot leave two workers on one scratch space.
        worker = self._workers[thread] = Future()

        def serve() -> None:
            _compiled_work()(self._queue_address, thread, 0, 0, 0, 0)
            worker.set_result(None)

        with suppress(RuntimeError):  # the interpreter is closing, and the caller works alone
            self._executor.submit(serve)


THREAD_POOL = ThreadPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=THREAD_POOL.reset)
