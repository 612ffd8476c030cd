"""Continuous batching (Yu et al. 2022, "Orca"): sequences join and leave between steps.

Each step gives every running sequence its next token, and fills the rest of the pass with pieces
of prompts (chunked prefill; Agrawal et al. 2023, arXiv 2308.16369).
"""

import time
from collections import deque

from atom_hf.engine.batch import MAX_ROWS, Batch
from atom_hf.engine.kv_cache import KVCache
from atom_hf.engine.layout import PAGE
from atom_hf.engine.sequence import Sequence
from atom_hf.engine.speculative import Speculator
from atom_hf.engine.weights import Weights
from atom_hf.modeling.errors import AtomError

MAX_RUNNING = 64
MAX_LIVE_BYTES = 2**31  # of keys and values, beyond which new requests wait
CACHE_BYTES = (2**26, 2**29)  # the prefix cache holds a whole context, within these bounds
WORTH_WAITING = 8  # tokens that a prompt in this pass is about to cache for a new request
# With no hook to call, the kernel takes several steps before Python sees the tokens.
BURST_SECONDS, MAX_BURST = 0.004, 32

Plan = list[tuple[Sequence, int]]  # with the number of tokens to feed


class Batcher:
    """Any thread may add to `waiting`. One at a time calls the methods."""

    def __init__(self, weights: Weights) -> None:
        self.batch = Batch(weights)
        least, most = (size // self.batch.page_bytes for size in CACHE_BYTES)
        pages = min(max(weights.shape.max_positions // PAGE + 1, least), most)
        self.cache = KVCache(self.batch.page_bytes, pages)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._plan: Plan = []
        self._speculator = Speculator(self.batch) if weights.speculates else None
        self._burst = 1
        self._is_whole = True  # False while a step runs, and after one was cut short

    def has_work(self) -> bool:
        return bool(self.waiting) or any(each.room or each.ending for each in self.running)

    def step(self) -> None:
        self._enter()
        self._retire()
        if plan := self._schedule():
            sequence, count = plan[0]
            is_lone = len(plan) == 1 and count == len(sequence.ids) - sequence.fed == 1
            if self._speculator and is_lone:
                self._speculator.step(sequence, self.cache)
            else:
                self._run(plan)
        self._retire()
        self._plan, self._is_whole = [], True

    def tidy(self) -> None:
        self._enter()
        self._retire()
        self._is_whole = True

    def _enter(self) -> None:
        """After a Ctrl-C or a fork in the middle of a step, every sequence is computed afresh."""
        if not self._is_whole:
            self.cache = KVCache(self.cache.page_bytes, self.cache.capacity)
            for sequence, _count in self._plan:
                if sequence.has_hooks:  # which would see a token twice, or never
                    sequence.fail(AtomError("The step was interrupted by another caller."))
            for sequence in self.running:
                sequence.restart()
                if sequence.generation.finish_reason:
                    sequence.notify()
            self._plan = []
        self._is_whole = False

    def _retire(self) -> None:
        while self.waiting and self.waiting[0].generation.finish_reason:
            self.waiting.popleft()
        if ended := [each for each in self.running if each.generation.finish_reason]:
            self.running = [each for each in self.running if each not in ended]
            for sequence in ended:
                sequence.publish(self.cache)
                self.cache.release(sequence.pages)
            if not self.running and not self.waiting:
                self.cache.shrink()

    def _schedule(self) -> Plan:
        """Single tokens first, then prompts in the order of their arrival."""
        plan = self._plan
        prompts = []
        for sequence in self.running:
            length = len(sequence.ids)
            if length < sequence.pause_at:
                if length - sequence.fed > 1:
                    prompts.append(sequence)
                elif len(plan) < MAX_ROWS:
                    plan.append((sequence, 1))
        free, singles = MAX_ROWS - len(plan), len(plan)
        while free and (prompt := prompts.pop(0) if prompts else self._admit(plan, singles)):
            # One that only waits for its scores has no use for the logits after its last token.
            count = min(len(prompt.ids) - prompt.fed - bool(prompt.ending), free)
            plan.append((prompt, count))
            free -= count
        return plan

    def _admit(self, plan: Plan, singles: int) -> Sequence | None:
        while self.waiting and len(plan) < MAX_RUNNING:
            if plan and self.cache.pages_in_use * self.cache.page_bytes > MAX_LIVE_BYTES:
                return None
            sequence = self.waiting[0]
            generation = sequence.generation
            if not sequence.begun and not generation.finish_reason:
                sequence.begin()
                if generation.tokens or generation.finish_reason:
                    sequence.notify()
            if generation.finish_reason or sequence in self.running:  # as after an interrupt
                self.waiting.popleft()
                continue
            match = self.cache.match(sequence.ids, sequence.reusable)
            if (end := match.length + WORTH_WAITING) <= sequence.reusable:
                prefix = sequence.ids[:end]
                if any(other.ids[:end] == prefix for other, _count in plan[singles:]):
                    return None
            self.running.append(sequence)
            self.waiting.popleft()
            sequence.attach(self.cache, match)
            return sequence
        return None

    def _run(self, plan: Plan) -> None:
        batch, cache = self.batch, self.cache
        segments: list[int] = []
        steered: list[tuple[Sequence, int]] = []
        rows = outputs = 0
        # A request that could start now does not wait for a burst.
        repeats = 1 if self.waiting and len(plan) < MAX_RUNNING else self._burst
        for sequence, count in plan:
            start = sequence.fed
            chooses = start + count == len(sequence.ids)
            wanted = max(chooses, min(count, start + count + 1 - sequence.logprobs_from))
            segments += sequence.address, start, count, rows, wanted, outputs, chooses
            rows, outputs = rows + count, outputs + wanted
            if chooses and sequence.request.steer:
                steered.append((sequence, outputs - 1))
            if repeats > 1:
                is_plain = chooses and count == 1 and not sequence.has_hooks
                repeats = min(repeats, sequence.room) if is_plain else 1
        for sequence, count in plan:
            sequence.reserve(cache, sequence.fed + count + repeats - 1)

        batch.load(segments, rows, outputs, repeats)
        began, steps = time.perf_counter(), 1
        if steered:
            batch.forward()
            for sequence, row in steered:
                sequence.steer(batch.logits[row])
            batch.sample()
        else:
            moved = batch.forward_and_sample()
            steps = moved if repeats > 1 else 1
        if rows == len(plan):
            seconds = (time.perf_counter() - began) / steps + 1e-9
            self._burst = max(1, min(int(BURST_SECONDS / seconds), MAX_BURST))

        for sequence, count in plan:
            start = sequence.fed
            chosen = steps if start + count == len(sequence.ids) else 0
            sequence.advance(count + steps - 1, chosen)
            if count > 1 or start // PAGE != sequence.fed // PAGE:
                sequence.publish(cache)
            if chosen or sequence.generation.finish_reason:
                sequence.notify()
