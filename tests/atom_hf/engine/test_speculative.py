"""Speculative decoding changes the speed, and not a bit of the result."""

import copy
import random

import numpy as np
import pytest

from atom_hf.engine.batch import Batch
from atom_hf.engine.speculative import DRAFT_LENGTHS, WARMUP_TOKENS, DraftLengthTuner
from atom_hf.modeling.interfaces import Request
from atom_hf.modeling.sampling import Sampling
from benchmarks.accuracy import engine_of
from tests.support import through_torch


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr("atom_hf.engine.weights.SPECULATE_FROM", 0)


def in_fp32(model):
    """A copy that has not been packed yet, and whose weights are not all bf16 values."""
    model = copy.deepcopy(model)
    model.lm_head.weight.data *= 1.001
    return model


def written(model, tokenizer, prompts, steer=None, **settings):
    """The texts, and all the logits that the first one was chosen from."""
    seen = []

    def watch(index, window, logits):
        if index == 0:
            seen.append(logits.copy())
            if steer:
                steer(window, logits)

    length = {"min_new_tokens": 5, "max_new_tokens": 330}
    texts = model.generate_text(tokenizer, prompts, seed=1, steer=watch, **length | settings)
    return texts, np.array(seen)


def contrary(window, logits):
    if len(window) % 5 == 0:
        logits[logits.argmax()] = -np.inf


@pytest.mark.parametrize("name", ["tiny", "mini"])  # past the context, and past the first cache
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0, "min_new_tokens": 330},
        {"temperature": 1.5, "top_p": 0.9, "repetition_penalty": 1.3, "min_new_tokens": 330},
        {"steer": contrary, "stop": " and the"},
        {"max_new_tokens": 6},
    ],
    ids=["greedy", "sampled", "steered", "short"],
)
def test_every_draft_length_gives_the_same_logits_and_torchs_text(
    request, monkeypatch, name, settings
):
    model, tokenizer = request.getfixturevalue(name)
    model, results = in_fp32(model), []
    for length in DRAFT_LENGTHS:
        monkeypatch.setattr(DraftLengthTuner, "choose", lambda _, left, n=length: min(n, left - 1))
        results.append(written(model, tokenizer, "The dog", **settings))
    for text, logits in results[1:]:
        assert text == results[0][0]
        assert np.array_equal(logits, results[0][1])
    with through_torch(model):
        assert written(model, tokenizer, "The dog", **settings)[0] == results[0][0]


@pytest.mark.parametrize("rows", [2, 5, 13])
def test_a_rows_logits_do_not_depend_on_its_batch(mini, rows):
    pair = in_fp32(mini[0]), mini[1]
    alone = written(*pair, "Tom saw", max_new_tokens=40)[1]
    assert np.array_equal(written(*pair, ["Tom saw"] * rows, max_new_tokens=40)[1], alone)


def test_most_draft_tokens_are_accepted(mini, monkeypatch):
    model = in_fp32(mini[0])
    passes, forward = [], Batch.forward
    monkeypatch.setattr(DraftLengthTuner, "choose", lambda self, left: min(3, left - 1))
    monkeypatch.setattr(Batch, "forward", lambda self: passes.append(1) or forward(self))
    request = Request(mini[1].encode("Tom saw"), Sampling(200, top_k=40), random.Random(0))
    engine_of(model).submit(request).result()
    assert 50 <= len(passes) < 70


@pytest.mark.parametrize("best", DRAFT_LENGTHS)
def test_the_fastest_draft_length_is_found_and_followed_when_it_changes(best):
    tuner = DraftLengthTuner()
    assert {tuner.choose(99) for _ in range(WARMUP_TOKENS)} == {0}
    for fastest in (3, best):
        chosen = []
        for _ in range(3000):
            chosen.append(length := tuner.choose(99))
            tuner.record(length, length + 1, (length + 1) * (1 if length == fastest else 1.5))
        assert chosen[-1000:].count(fastest) > 980
    assert {tuner.choose(3) for _ in range(300)} == {0}
