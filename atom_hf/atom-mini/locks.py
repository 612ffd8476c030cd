"""Holds a lock so that Ctrl-C cannot leave it held."""

from __future__ import annotations

from collections.abc import Callable
from threading import RLock
from typing import TypeVar

T = TypeVar("T")


def holding(lock: RLock, work: Callable[..., T], *arguments: object) -> T:
    """As `with lock`, which Python 3.14 can interrupt between acquiring and its body."""
    try:
        lock.acquire()
        return work(*arguments)
    finally:
        try:  # noqa: SIM105, as `suppress` would be one more place for an interrupt
            lock.release()
        except RuntimeError:  # it was interrupted while waiting
            pass
