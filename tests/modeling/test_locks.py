import signal
from threading import RLock

import pytest

from atom_hf.modeling.locks import holding


def test_an_interrupt_at_any_moment_leaves_no_lock_held():
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    for moment in range(300):  # a plain `with` leaves about four in ten held, on Python 3.14
        lock = RLock()
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 1e-4 + moment * 1e-6)
            while True:
                holding(lock, int)
        with pytest.raises(RuntimeError, match="un-acquired"):
            lock.release()
    signal.signal(signal.SIGALRM, before)
