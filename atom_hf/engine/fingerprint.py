"""Tells whether torch tensors have changed, mostly without reading them.

A write through `.data` or NumPy moves no version counter, so a tensor's identity is a hash of its
bytes. Once hashed, its storage is marked copy-on-write. Torch clears that mark before anything
gets a pointer that it could write through, and copies nothing, since the storage has no other
owner. So while the mark stands, the hash does.
"""

from contextlib import suppress
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from atom_hf.engine.layout import DIGEST, JOB, STEP, address
from atom_hf.engine.thread_pool import THREAD_POOL

Identity = tuple[int, int]  # an address, and the hash of what lies there
_MARKED: WeakKeyDictionary[torch.UntypedStorage, Identity] = WeakKeyDictionary()


def fingerprint(tensors: list[Tensor]) -> list[tuple[Identity, torch.dtype]]:
    """Takes contiguous tensors on the CPU, each a whole number of 32-bit words."""
    known = {id(tensor): _remembered(tensor) for tensor in tensors}
    if unknown := list({id(each): each for each in tensors if not known[id(each)]}.values()):
        steps, job = np.zeros(len(unknown), STEP), np.zeros(1, JOB)
        steps["kind"], steps["in_features"] = DIGEST, [tensor.nbytes // 4 for tensor in unknown]
        steps["weights"] = places = [tensor.data_ptr() for tensor in unknown]
        # Marked first, so that a write during the hashing shows next time.
        marked = [_mark(tensor) for tensor in unknown]
        THREAD_POOL.run(address(job), address(steps), len(steps))
        for index, tensor in enumerate(unknown):
            known[id(tensor)] = identity = places[index], int(steps["result"][index])
            if marked[index]:
                _MARKED[tensor.untyped_storage()] = identity
    return [(known[id(tensor)] or (0, 0), tensor.dtype) for tensor in tensors]


def _remembered(tensor: Tensor) -> Identity | None:
    storage = tensor.untyped_storage()
    identity = _MARKED.get(storage)
    stands = identity and tensor.nbytes == storage.nbytes() and _is_marked(tensor)
    return identity if stands else None


def _is_marked(tensor: Tensor) -> bool:
    return torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


def _mark(tensor: Tensor) -> bool:
    """Not if anything else refers to the memory, as a NumPy view with its own pointer would."""
    storage = tensor.untyped_storage()
    _MARKED.pop(storage, None)
    # These calls are private to torch, and refuse memory that is mapped, shared or borrowed.
    with suppress(AttributeError, RuntimeError), torch.no_grad():
        owners = torch._C._storage_Use_Count(storage._cdata)  # the tensor, and `storage`
        handles = tensor._use_count()  # type: ignore[attr-defined]
        if owners == 2 and handles == 1 and tensor.nbytes == storage.nbytes():
            torch._lazy_clone(tensor)
            return _is_marked(tensor)
    return False
