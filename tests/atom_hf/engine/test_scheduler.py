"""A request gets what it would alone, whatever the others do."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from atom_hf import AtomError
from atom_hf.engine.batch import MAX_ROWS, Batch
from atom_hf.engine.scheduler import Engine
from atom_hf.engine.speculative import DraftLengthTuner
from atom_hf.modeling.interfaces import Request
from atom_hf.modeling.sampling import Sampling
from benchmarks.accuracy import engine_of
from tests.atom_hf.engine.support import random_llama

GREEDY = Sampling(20, temperature=0)


@pytest.fixture(scope="module")
def model():
    return random_llama()


@pytest.fixture
def engine(model):
    return Engine(engine_of(model).weights)


@pytest.fixture
def passes(monkeypatch):
    """The number of rows in each pass. No burst hides any."""
    rows, load = [], Batch.load
    monkeypatch.setattr("atom_hf.engine.batching.MAX_BURST", 1)
    monkeypatch.setattr(Batch, "load", lambda self, *a: rows.append(a[1]) or load(self, *a))
    return rows


def alone(engine, request):
    return Engine(engine.weights).submit(request).result()


def outcome(generation):
    scores = generation.logprobs, generation.top_ids, generation.top_logprobs
    return generation.tokens, generation.finish_reason, [array.tobytes() for array in scores]


def shun_the_last(ids, logits):
    logits[ids[-1]] = -np.inf


def random_request(rng, earlier):
    """Most start as some earlier prompt or reply did. Three ids make the rest collide too."""
    stem = rng.choice(earlier)
    prompt = stem[: rng.choice([rng.randint(0, len(stem)), 32, 64, 300])]
    prompt += rng.choices([1, 2, 3], k=rng.choice([0, 1, 5, 40, 210]))
    prompt, new = prompt[:300] or [1], rng.choice([0, 1, 8, 40, 70])
    sampling = Sampling(
        new, rng.randint(0, new), rng.choice([0, 0.7, 1.5]), rng.choice([0, 5]),
        rng.choice([1, 0.8]), rng.choice([1, 1.3]),
    )  # fmt: skip
    hooks = {
        "steer": shun_the_last,
        "force": lambda ids: [4] * (ids[-1] % 4) if ids[-1] > 200 else [],
        "logprobs_from": rng.choice([len(prompt), rng.randint(1, len(prompt))]),
    }
    chosen = {name: hook for name, hook in hooks.items() if rng.random() < 0.2}
    return Request(prompt, sampling, end_ids=rng.sample(range(301), 5), top_logprobs=2, **chosen)


@pytest.mark.parametrize("seed", range(6))
def test_arrivals_cancellations_and_evictions_change_no_text(monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr("atom_hf.engine.batching.MAX_RUNNING", rng.choice([2, 7, 64]))
    monkeypatch.setattr("atom_hf.engine.weights.SPECULATE_FROM", 0)
    monkeypatch.setattr(DraftLengthTuner, "choose", lambda _, left: min(3, left - 1))
    engine = engine_of(random_llama(), quantised=seed % 3 == 2)
    cache = engine.batcher.cache
    cache.capacity = rng.choice([0, 3, 12, 100])
    earlier, started = [[1]], []
    for number in range(80):
        request = random_request(rng, earlier)
        engine.weights.speculates = False  # for the engines that run it alone
        solo = alone(engine, replace(request, rng=random.Random(number)))
        earlier.append(request.prompt + solo.tokens)
        started.append((engine.submit(replace(request, rng=random.Random(number))), solo))
        for _ in range(rng.choice([0, 0, 0, 1, 2, 9])):
            engine.batcher.step()
        if rng.random() < 0.25:
            rng.choice(started[-6:])[0].cancel()
    for generation, solo in started:
        if generation.result().finish_reason == "cancelled":
            assert generation.tokens == solo.tokens[: len(generation.tokens)]
        else:
            assert outcome(generation) == outcome(solo)
    assert any(generation.cached_tokens for generation, _ in started)
    assert (cache.pages_in_use, len(cache._unused) <= cache.capacity) == (0, True)


def test_greedy_tokens_are_a_stock_llamas_cold_and_cached(model, engine):
    prompt = list(range(3, 220))
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=20, eos_token_id=None)
    runs = [engine.submit(Request(prompt, GREEDY)).result() for _ in "12"]
    assert [run.tokens for run in runs] == [expected[0, len(prompt) :].tolist()] * 2
    assert [run.cached_tokens for run in runs] == [0, len(prompt) - 1]


def test_a_chats_earlier_turns_are_not_computed_again(engine):
    history = [5, 6, 7]
    for turn in range(4):
        reply = engine.submit(Request([*history, 8, 9], GREEDY)).result()
        assert reply.cached_tokens == (len(history) - 1 if turn else 0)
        history += [8, 9, *reply.tokens]


def test_a_prefix_is_computed_once_for_requests_that_arrive_together(engine, passes):
    requests = [Request([*range(215), last, 1], Sampling(1)) for last in range(2, 42)]
    for generation in list(map(engine.submit, requests)):
        generation.result()
    assert passes == [MAX_ROWS, 217 - MAX_ROWS, 39 * 2]


def test_a_long_prompt_does_not_stop_a_running_request(engine, passes):
    running = engine.submit(Request([1], GREEDY))
    running.wait_for(1)
    engine.submit(Request([2] * 290, Sampling(1))).result()
    assert (passes, len(running.tokens)) == ([1, MAX_ROWS, 290 - MAX_ROWS + 2], 3)


def test_forced_tokens_take_one_pass_and_a_forced_end_takes_none(engine, passes):
    forced = {2: [5, 6, 7], 6: [8, 9], 9: [0, 3]}
    request = Request([1, 2], GREEDY, end_ids=[0], force=lambda ids: forced[len(ids)])
    generation = engine.submit(request).result()
    tokens = generation.tokens
    assert (tokens[:3], tokens[4:6], tokens[7:]) == ([5, 6, 7], [8, 9], [0])
    assert (passes, generation.finish_reason) == ([5, 3], "end")


def test_cancelling_frees_the_slot_for_the_next(engine, monkeypatch):
    monkeypatch.setattr("atom_hf.engine.batching.MAX_RUNNING", 1)
    stream = iter(first := engine.submit(Request([1], Sampling(250))))
    next(stream)
    second = engine.submit(Request([2], GREEDY))
    stream.close()
    assert len(second.result().tokens) == 20
    assert (first.finish_reason, len(first.tokens) < 40) == ("cancelled", True)


@pytest.mark.parametrize("hook", ["steer", "force", "notify"])
def test_a_failing_hook_ends_only_its_own_request(engine, hook):
    plain = Request([1, 2], GREEDY)
    bad, good = map(engine.submit, [replace(plain, **{hook: lambda *_: 1 / 0}), plain])
    assert good.result().tokens == alone(engine, plain).tokens
    with pytest.raises(ZeroDivisionError):
        list(bad)


def test_logits_that_are_not_finite_end_only_their_own_request(engine):
    plain = Request([1, 2], GREEDY)
    spoilt = replace(plain, steer=lambda ids, logits: logits.fill(np.nan))
    bad, good = map(engine.submit, [spoilt, plain])
    assert good.result().tokens == alone(engine, plain).tokens
    with pytest.raises(AtomError, match="not finite"):
        bad.result()


def test_threads_share_passes_and_a_slow_reader_holds_nobody_up(engine, passes):
    requests = [Request([n], Sampling(100, temperature=0)) for n in range(9)]
    expected = [alone(engine, request).tokens for request in requests]
    stream, barrier = iter(engine.submit(requests[0])), threading.Barrier(8)
    first = next(stream)
    passes.clear()

    def read(request):
        generation = engine.submit(request)
        barrier.wait()
        return list(generation)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(read, requests[1:])) == expected[1:]
    assert [first, *stream] == expected[0]
    assert len(passes) == 100


def test_in_the_background_notify_may_cancel_and_submit(engine):
    done, second = threading.Event(), []

    def hand_over(generation):
        generation.cancel()
        request = Request([2], GREEDY, notify=lambda each: each.finish_reason and done.set())
        second.append(engine.submit(request))

    with engine.in_background():
        time.sleep(0.01)
        first = engine.submit(Request([1], GREEDY, notify=hand_over))
        assert done.wait(30)
    assert first.finish_reason == "cancelled"
    assert [each.tokens for each in second] == [alone(engine, Request([2], GREEDY)).tokens]


def test_a_hook_may_generate_with_the_same_model(model):
    inner, request = [], Request([3], GREEDY)

    def look_ahead(ids, logits):
        inner.append(engine_of(model).submit(request).result().tokens)

    engine_of(model).submit(Request([1], Sampling(2), steer=look_ahead)).result()
    assert inner == [alone(engine_of(model), request).tokens] * 2


def test_an_interrupted_step_leaves_the_other_requests_as_they_were(engine):
    def interrupt(ids, logits):
        if len(ids) == 5:
            raise KeyboardInterrupt

    request = Request([1] * 40, Sampling(30), logprobs_from=1)
    other = engine.submit(replace(request, rng=random.Random(0)))
    with pytest.raises(KeyboardInterrupt):
        engine.submit(Request([2], GREEDY, steer=interrupt)).result()
    assert outcome(other.result()) == outcome(alone(engine, replace(request, rng=random.Random(0))))
