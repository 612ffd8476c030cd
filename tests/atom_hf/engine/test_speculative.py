"""Guessing ahead changes the speed, and not a bit of the result."""

import copy

import numpy as np
import pytest

from atom_hf.engine.batch import Batch
from atom_hf.engine.speculative import DRAFT_LENGTHS, WARMUP_TOKENS, DraftLengthTuner
from tests.support import through_torch


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr("atom_hf.engine.speculative.MIN_WEIGHT_BYTES", 0)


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
def test_every_width_gives_the_same_logits_and_torchs_text(request, monkeypatch, name, settings):
    model, tokenizer = request.getfixturevalue(name)
    model, results = in_fp32(model), []
    for width in DRAFT_LENGTHS:
        monkeypatch.setattr(
            DraftLengthTuner, "width", lambda self, left, width=width: min(width, left)
        )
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


def test_most_guesses_are_right(mini, monkeypatch):
    model = in_fp32(mini[0])
    passes, forward = [], Batch.forward
    monkeypatch.setattr(DraftLengthTuner, "width", lambda self, left: 4)
    monkeypatch.setattr(Batch, "forward", lambda self: passes.append(1) or forward(self))
    model.generate_text(mini[1], "Tom saw", seed=0, min_new_tokens=200, max_new_tokens=200)
    assert 50 <= len(passes) < 70


@pytest.mark.parametrize("best", DRAFT_LENGTHS)
def test_the_fastest_width_is_found_and_followed_when_it_changes(best):
    pace = DraftLengthTuner()
    assert {pace.width(99) for _ in range(WARMUP_TOKENS)} == {1}
    for fastest in (4, best):
        chosen = []
        for _ in range(3000):
            chosen.append(width := pace.width(99))
            pace.record(width, width, width * (1 if width == fastest else 1.5))
        assert chosen[-1000:].count(fastest) > 980
    assert {pace.width(3) for _ in range(300)} == {1}
