"""Schedules a program's steps on several threads, through a lock-free task queue.

The calling thread posts each step as numbered tasks, and any thread may claim one. It waits only
for tasks that were claimed, so a worker that is asleep or has lost its core holds nothing up.
"""

import numpy as np

from atom_hf.engine.kernels.attention import attend
from atom_hf.engine.kernels.intrinsics import (
    compare_exchange,
    fetch_add,
    fetch_max,
    job_at,
    kernel,
    load_acquire,
    longs,
    pause,
    sched_yield,
    step_at,
    store_release,
)
from atom_hf.engine.kernels.layers import digest, embed, gather, prepare, project, row_count
from atom_hf.engine.kernels.logprobs import score
from atom_hf.engine.kernels.packing import pack
from atom_hf.engine.kernels.sampler import sample
from atom_hf.engine.layout import (
    ATTEND,
    DIGEST,
    DIGEST_WORDS,
    EMBED,
    GATHER,
    PACK,
    PREPARE,
    QUEUE_LENGTH,
    SAMPLE,
    SCORE,
    STEP,
)

# The queue is an array of int64. Tickets count up for ever: those from NEXT to LIMIT are unclaimed.
NEXT, LIMIT, JOB_AT, STEP_AT, UNITS, TASKS = range(6)
FINISHED = QUEUE_LENGTH // 2  # the count of finished tickets has a cache line to itself
STEP_BYTES, RESULT_FIELD = STEP.itemsize, 8 * (STEP.names or ()).index("result")
SPINS = 1000  # then a waiting thread offers its core to others
IDLE_LIMIT = 6000  # then, after about a millisecond, a worker goes to sleep


@kernel
def work(queue: int, thread: int, threads: int, job: int, program: int, length: int) -> None:
    """Thread 0 runs a program to its end. The others take tasks until they have long been idle.

    One loop serves both, so that the kernels are compiled into one place.
    """
    posted, idle, index = longs(queue), 0, 0
    while thread == 0 or idle < IDLE_LIMIT:
        ticket, limit = load_acquire(queue + 8 * NEXT), load_acquire(queue + 8 * LIMIT)
        step, task, tasks, units = 0, 0, 1, 0
        if ticket < limit:
            if not compare_exchange(queue + 8 * NEXT, ticket, ticket + 1):
                continue
            job, step, units, tasks = posted[JOB_AT], posted[STEP_AT], posted[UNITS], posted[TASKS]
            task = ticket - (limit - tasks)
        elif thread == 0 and load_acquire(queue + 8 * FINISHED) == limit:
            if index == length:
                if job_at(job).repeats <= 1:
                    return
                job_at(job).repeats, index = job_at(job).repeats - 1, 0
            step, index = program + index * STEP_BYTES, index + 1
            units, tasks = _partition(job_at(job), step_at(step), threads)
            if not units:
                continue
            if tasks > 1:  # thread 0 keeps task 0, so that each core keeps to the same weights
                posted[JOB_AT], posted[STEP_AT] = job, step
                posted[UNITS], posted[TASKS] = units, tasks
                store_release(queue + 8 * LIMIT, limit + tasks - 1)
        else:
            idle += 1
            if idle < SPINS:
                pause()
            else:
                sched_yield()
            continue
        _run(job_at(job), step, units * task // tasks, units * (task + 1) // tasks, thread)
        if task:
            fetch_add(queue + 8 * FINISHED, 1)
        idle = 0


@kernel
def _partition(job: np.record, step: np.record, threads: int) -> tuple[int, int]:
    """(units, tasks). Larger steps are cut finer, which evens out cores of unequal speed."""
    kind, rows = step.kind, row_count(job, step)
    tasks = threads * (4 if rows > 1 and threads > 1 else 1)
    if kind in (EMBED, SCORE, SAMPLE):
        units = job.segment_count
        tasks = tasks if kind != EMBED else threads
    elif kind == ATTEND:
        units = job.segment_count * job.num_kv_heads
        if job.row_count > job.segment_count and threads > 1:  # a prompt's units outweigh the rest
            tasks = units
    elif kind == GATHER:
        units = min(1, job.row_count - job.output_count)
    elif kind == PREPARE:
        units, tasks = rows, min(threads, rows // 4)
    elif kind == DIGEST:
        units = -(-step.in_features // DIGEST_WORDS)
    elif kind == PACK:
        units = step.panels
    else:
        # A task's first panel comes unfetched, which only many rows or many panels make up for.
        units = step.panels if rows else 0
        tasks = tasks if rows > 64 or units > 16 * tasks else threads
    return units, max(1, min(units, tasks))


@kernel
def _run(job: np.record, address: int, begin: int, end: int, thread: int) -> None:
    step, scratch = step_at(address), job.scratch + thread * job.scratch_bytes
    if step.kind == EMBED:
        embed(job, step, begin, end)
    elif step.kind == PREPARE:
        prepare(job, step, begin, end)
    elif step.kind == ATTEND:
        attend(job, step, begin, end, scratch)
    elif step.kind == GATHER:
        gather(job, step)
    elif step.kind == SCORE:
        score(job, begin, end)
    elif step.kind == SAMPLE:
        sample(job, begin, end, scratch)
    elif step.kind == PACK:
        fetch_max(address + RESULT_FIELD, pack(step, begin, end, scratch))
    elif step.kind == DIGEST:
        fetch_add(address + RESULT_FIELD, digest(step, begin, end))
    else:
        project(job, step, begin, end, scratch)
