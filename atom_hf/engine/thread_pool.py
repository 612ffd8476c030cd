"""Runs the kernels on a pool of threads."""

import math
import os
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from atom_hf.engine.compiler import compiled_work
from atom_hf.engine.layout import QUEUE_LENGTH, address, aligned_zeros
from atom_hf.modeling.locks import holding

MAX_THREADS = 8  # a step of a tiny model is too short to split further
CGROUP = Path("/sys/fs/cgroup")
QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # versions 2 and 1


def usable_cores() -> int:
    """Within the process's affinity and a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1, MAX_THREADS]
    for names in QUOTA_FILES:
        with suppress(OSError, ValueError):  # there is no such file, or the quota is "max"
            quota, period = " ".join((CGROUP / name).read_text() for name in names).split()
            if int(quota) > 0:
                limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


class ThreadPool:
    """Callers take turns, a program at a time. Workers spin only while there is work."""

    def __init__(self) -> None:
        self.reset()
        self.cores = usable_cores()
        wanted = os.environ.get("OMP_NUM_THREADS", "")
        self._default_threads = max(1, int(wanted)) if wanted.isdecimal() else self.cores

    def reset(self) -> None:
        """Also after a fork, whose child has neither the threads nor their locks."""
        self._lock = threading.RLock()
        self._queue = aligned_zeros((QUEUE_LENGTH,), np.int64)
        self._queue_address = address(self._queue)
        self._executor = ThreadPoolExecutor(MAX_THREADS - 1, "atom-hf")
        self._workers: dict[int, Future[None]] = {}

    def run(self, job: int, program: int, length: int) -> None:
        """Runs that many steps from an address. The job needs scratch space for every core."""
        holding(self._lock, self._run, job, program, length)

    def _run(self, job: int, program: int, length: int) -> None:
        run, threads = compiled_work(), min(self._wanted_threads(), self.cores)
        for thread in range(1, threads):
            if thread not in self._workers or self._workers[thread].done():
                self._wake(thread)
        run(self._queue_address, 0, threads, job, program, length)

    def _wanted_threads(self) -> int:
        """Torch's setting, in a program that has imported it."""
        setting = getattr(sys.modules.get("torch"), "get_num_threads", None)
        return setting() if setting else self._default_threads

    def _wake(self, thread: int) -> None:
        # The number is taken before the worker starts, so that even a Ctrl-C between the two
        # cannot leave two workers on one scratch space.
        worker = self._workers[thread] = Future()

        def serve() -> None:
            compiled_work()(self._queue_address, thread, 0, 0, 0, 0)
            worker.set_result(None)

        with suppress(RuntimeError):  # the interpreter is closing, and the caller works alone
            self._executor.submit(serve)


THREAD_POOL = ThreadPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=THREAD_POOL.reset)
