"""Runs a program's steps on several threads.

The caller posts each step as numbered tasks, and any thread may claim one. It waits only for tasks
that were claimed, so a helper that is asleep or has lost its core holds nothing up.
"""

from typing import Any

from atom_hf.engine.attention import attend
from atom_hf.engine.layers import digest, embed, prepare, project
from atom_hf.engine.layout import (
    ATTEND,
    DIGEST,
    DIGEST_WORDS,
    EMBED,
    PREPARE,
    REMEMBER,
    SAMPLE,
    STEP,
)
from atom_hf.engine.machine import (
    announce,
    claim,
    give_way,
    increase,
    job_at,
    kernel,
    longs,
    observe,
    pause,
    step_at,
)
from atom_hf.engine.sampler import sample

# Places on the board. Tickets count up for ever; the finished ones have a cache line to themselves.
NEXT, LIMIT, JOB_AT, STEP_AT, UNITS, TASKS, FINISHED, BOARD = 0, 1, 2, 3, 4, 5, 16, 32
STEP_BYTES, DIGEST_FIELD = STEP.itemsize, 8 * (STEP.names or ()).index("digest")
SPINS = 1000  # then a waiting thread offers its core to others
PATIENCE = 6000  # then, after about a millisecond, a helper goes back to sleep


@kernel
def work(board: int, thread: int, threads: int, job: int, program: int, length: int) -> None:
    """Thread 0 leads the program to its end. The others help with any, until they fall idle."""
    posted, idle, index = longs(board), 0, 0
    while thread == 0 or idle < PATIENCE:
        ticket, limit = observe(board + 8 * NEXT), observe(board + 8 * LIMIT)
        step, share, tasks, units = 0, 0, 1, 0
        if ticket < limit:
            if not claim(board + 8 * NEXT, ticket):
                continue
            job, step, units, tasks = posted[JOB_AT], posted[STEP_AT], posted[UNITS], posted[TASKS]
            share = ticket - (limit - tasks)
        elif thread == 0 and observe(board + 8 * FINISHED) == limit:
            if index == length:
                return
            step, index = program + index * STEP_BYTES, index + 1
            units, tasks = _divide(job_at(job), step_at(step), threads)
            if tasks > 1:  # the leader keeps the first, so that each core keeps to the same weights
                posted[JOB_AT], posted[STEP_AT], posted[UNITS], posted[TASKS] = (
                    job,
                    step,
                    units,
                    tasks,
                )
                announce(board + 8 * LIMIT, limit + tasks - 1)
        else:
            idle += 1
            if idle < SPINS:
                pause()
            else:
                give_way()
            continue
        _run(job_at(job), step, units * share // tasks, units * (share + 1) // tasks, thread)
        if share:
            increase(board + 8 * FINISHED, 1)
        idle = 0


@kernel
def _divide(job: Any, step: Any, threads: int) -> tuple[int, int]:
    """(units, tasks). Larger steps are cut finer, which evens out cores of unequal speed."""
    kind, tasks = step.kind, threads * (4 if job.row_count > 1 and threads > 1 else 1)
    if kind in (EMBED, SAMPLE):
        units = job.segment_count
    elif kind in (ATTEND, REMEMBER):
        units = job.segment_count * job.key_heads
    elif kind == PREPARE:
        units, tasks = job.row_count, min(threads, job.row_count // 4)
    elif kind == DIGEST:
        units = -(-step.depth // DIGEST_WORDS)
    else:
        # A task's first panel comes unfetched, which only many rows or many panels make up for.
        units = step.panels
        tasks = tasks if job.row_count > 64 or units > 16 * tasks else threads
    return units, max(1, min(units, tasks))


@kernel
def _run(job: Any, address: int, begin: int, end: int, thread: int) -> None:
    step, scratch = step_at(address), job.scratch + thread * job.scratch_bytes
    if step.kind == EMBED:
        embed(job, step, begin, end)
    elif step.kind == PREPARE:
        prepare(job, step, begin, end)
    elif step.kind in (ATTEND, REMEMBER):
        attend(job, step, begin, end, scratch)
    elif step.kind == SAMPLE:
        sample(job, begin, end, scratch)
    elif step.kind == DIGEST:
        increase(address + DIGEST_FIELD, digest(step, begin, end))
    else:
        project(job, step, begin, end, scratch)
