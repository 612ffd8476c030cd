"""Lets the threads that wait for results take turns at running the steps (leader/followers).

A lone caller thus pays for no hand-over between threads. Claims and wake-ups rest on single dict
operations rather than on a lock, which a Ctrl-C or a finaliser could find held.
"""

from collections.abc import Callable
from threading import Lock, get_ident

from atom_hf.modeling.errors import AtomError

RECHECK_SECONDS = 0.1  # in case the leader was interrupted while handing over


class Driver:
    def __init__(self, step: Callable[[], None], tidy: Callable[[], None]) -> None:
        self._step, self._tidy = step, tidy
        self.reset()

    def reset(self) -> None:
        """Also after a fork, whose child has none of the other threads."""
        self._turn: dict[str, int] = {}
        self._followers: dict[Lock, Callable[[], bool]] = {}

    def is_leader(self) -> bool:
        return self._turn.get("leader") == get_ident()

    def run_until(self, ready: Callable[[], bool]) -> None:
        """Runs steps, or sleeps while another thread does."""
        if ready():
            return
        if self.is_leader():
            raise AtomError("A hook cannot wait for the engine that is calling it.")
        thread = get_ident()
        try:
            while not ready():
                if self._turn.setdefault("leader", thread) == thread:
                    self._step()
                    self._wake()
                else:
                    self._follow(ready)
        finally:
            self._leave(thread)

    def tidy(self) -> None:
        """Frees what ended requests hold, unless a leader is about to. Never waits."""
        if not self._turn:
            thread = get_ident()
            try:
                if self._turn.setdefault("leader", thread) == thread:
                    self._tidy()
            finally:
                self._leave(thread)

    def _follow(self, ready: Callable[[], bool]) -> None:
        gate = Lock()
        gate.acquire()
        try:
            self._followers[gate] = ready
            if self._turn and not ready():
                gate.acquire(timeout=RECHECK_SECONDS)
        finally:
            self._followers.pop(gate, None)

    def _leave(self, thread: int) -> None:
        if self._turn.get("leader") == thread:
            self._turn.clear()
        if not self._turn:
            self._wake(successor=True)

    def _wake(self, successor: bool = False) -> None:
        """The followers whose wait is over and, if asked, one more to lead."""
        for gate, ready in self._followers.copy().items():
            if not ready():
                if not successor:
                    continue
                successor = False
            if self._followers.pop(gate, None):
                gate.release()
