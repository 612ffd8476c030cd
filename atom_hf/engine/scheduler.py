"""The engine's front: one scheduler for a model, shared by all who generate with it."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

from atom_hf.engine.batching import Batcher
from atom_hf.engine.driver import Driver
from atom_hf.engine.generation import Generation
from atom_hf.engine.sequence import Sequence
from atom_hf.engine.weights import Weights
from atom_hf.modeling.interfaces import Request

_ENGINES: WeakSet[Engine] = WeakSet()


class Engine:
    """Token ids in, token ids out. Whoever waits for a result runs the steps for everybody."""

    def __init__(self, weights: Weights) -> None:
        self.weights, self.batcher = weights, Batcher(weights)
        self.context, self.vocab_size = weights.shape.max_positions, weights.shape.vocab_size
        self._driver = Driver(self.batcher.step, self.batcher.tidy)
        self._arrivals: list[threading.Event] = []  # one for each background thread
        _ENGINES.add(self)

    def submit(self, request: Request) -> Generation:
        """Queues a request, from any thread."""
        return self.enqueue(request).generation

    def enqueue(self, request: Request, paced: bool = False) -> Sequence:
        """If it is paced, it pauses after one token, until its `pause_at` is raised."""
        sequence = Sequence(request, self.weights.shape, self._driver)
        if paced:
            sequence.pause_at = len(sequence.ids) + 1
        self.batcher.waiting.append(sequence)
        for arrival in self._arrivals:
            arrival.set()
        return sequence

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """Meanwhile a thread runs steps whenever there is work, so that nobody has to wait."""
        arrival, closing = threading.Event(), threading.Event()

        def serve() -> None:
            while not closing.is_set():
                self._driver.run_until(lambda: closing.is_set() or not self.batcher.has_work())
                arrival.wait()
                arrival.clear()

        thread = threading.Thread(target=serve, name="atom-hf scheduler", daemon=True)
        self._arrivals.append(arrival)
        thread.start()
        try:
            yield
        finally:
            self._arrivals.remove(arrival)
            closing.set()
            arrival.set()
            thread.join()

    def is_calling_hook(self) -> bool:
        """Whether this thread is inside one of its steps."""
        return self._driver.is_leader()


def _after_fork() -> None:
    for engine in _ENGINES:
        engine._driver.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
