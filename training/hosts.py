"""Lets the processes of one run act as one, on machines that may share no disk.

Every process must call these functions in the same order. With one process they exchange nothing.
"""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import cast

import torch.distributed as dist
from accelerate import PartialState

from atom_hf import hardware
from atom_hf.modeling.errors import AtomError
from atom_hf.training.manifest import file_names

logger = logging.getLogger(__name__)


class SharedError(AtomError):
    """One that every process raises."""


@dataclass(frozen=True)
class _Failure:
    message: str


def is_first() -> bool:
    return hardware.processes() == 1 or dist.get_rank() == 0


def join(use_cpu: bool | None, backend: str | None, seconds: int | None) -> None:
    """Waits that long for the other processes, then and at each later exchange."""
    size, device = hardware.processes(), hardware.device_type(use_cpu)
    timeout = timedelta(seconds=seconds) if seconds else dist.default_pg_timeout
    if size == 1 or dist.is_initialized():
        return
    if int(os.environ.get("LOCAL_WORLD_SIZE", size)) < size:
        logger.info(f"Waiting for all {size} processes to join.")
    try:
        # Compared first, since processes with unlike backends would wait for each other.
        store, rank, _ = next(dist.rendezvous("env://", timeout=timeout))
        store.set(f"atom-hf/device/{rank}", device)
        devices = [store.get(f"atom-hf/device/{other}").decode() for other in range(size)]
    except (ValueError, dist.DistError) as error:
        raise AtomError(
            f"The {size} processes did not join up ({error}). Launch each machine with torchrun, "
            "and look for an error on the others. --ddp_timeout sets the wait."
        ) from error
    _refuse_differences([{"the device": item} for item in devices], "Pass --device cpu to all.")
    try:
        PartialState(cpu=device == "cpu", backend=backend, timeout=timeout)
    except ValueError as error:
        raise AtomError(str(error)) from error


def gather[T](value: T) -> list[T]:
    """Each process's value, in rank order. Raises an error that one of them has shared instead."""
    if hardware.processes() == 1:
        return [value]
    values: list[object] = [None] * hardware.processes()
    dist.all_gather_object(values, value)
    for rank, item in enumerate(values):
        if isinstance(item, _Failure):
            is_common = all(other == item for other in values)
            raise SharedError(item.message if is_common else f"Process {rank}: {item.message}")
    return cast("list[T]", values)


def from_first[T](make: Callable[[], T]) -> T:
    """Only the first process calls `make`, and all get the result."""
    return cast("T", gather(make() if is_first() else None)[0])


@contextmanager
def sharing_errors() -> Iterator[None]:
    """An error in one process stops them all. The block may exchange data only through `gather`."""
    try:
        yield
    except (AtomError, OSError) as error:
        if hardware.processes() > 1 and not isinstance(error, SharedError):
            gather(_Failure(str(error)))  # which meets the others at their next exchange
        raise
    gather(None)


def require_same(facts: Mapping[str, object], mend: str) -> None:
    _refuse_differences(gather(facts), mend)


def _refuse_differences(facts: list[Mapping[str, object]], mend: str) -> None:
    first = facts[0]
    for rank, other in enumerate(facts):
        details = [
            f"{name} is {first.get(name)} in process 0 and {other.get(name)} in process {rank}"
            for name in {**first, **other}
            if first.get(name) != other.get(name)
        ]
        if details:
            raise SharedError(f"The processes disagree: {'; '.join(details[:4])}. {mend}")


def copy_from_first(folder: Path, copy: Path | None) -> None:
    """Sends the first process's `folder`, a file at a time, to those that name a `copy`."""
    for name in from_first(lambda: file_names(folder)):
        content = [(folder / name).read_bytes() if is_first() else b""]
        dist.broadcast_object_list(content)
        if copy:
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).write_bytes(content[0])


@contextmanager
def naming_lost_contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, dist.DistError) or "gloo/transport" in str(error)):
            raise
        raise AtomError(
            f"Lost contact with another process ({str(error).partition('\n')[0]}). Look for an "
            "error on the other machines, then run the same commands to go on."
        ) from error
