from functools import partial
from threading import RLock

import pytest

from atom_hf.modeling.locks import holding
from tests.support import interrupt_after, posix_only


def hold_again_and_again(lock):
    while True:
        holding(lock, int)


@posix_only
def test_an_interrupt_at_any_moment_leaves_no_lock_held():
    for moment in range(300):  # a plain `with` leaves about four in ten held, on Python 3.14
        lock = RLock()
        interrupt_after(1e-4 + moment * 1e-6, partial(hold_again_and_again, lock))
        with pytest.raises(RuntimeError, match="un-acquired"):
            lock.release()
