"""The code in a format 1 checkpoint finds the engine, and writes what it does on torch."""

import copy

import numpy as np
import pytest
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from atom_hf.engine.torch_model import _ENGINES, engine_for
from tests.support import ROOT, through_torch

FROZEN = ROOT / "tests" / "fixtures" / "format-1" / "finished"


@pytest.fixture(scope="module")
def generate_text():
    return get_class_from_dynamic_module("generation.generate_text", str(FROZEN))


def shun_the_last(index, window, logits):
    logits[window[-1]] = -np.inf


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0}, {"stop": " and"}, {"min_new_tokens": 90}, {"steer": shun_the_last}],
    ids=lambda settings: next(iter(settings)),
)
def test_a_batch_that_runs_past_the_context(generate_text, tiny, settings):
    model, prompts = copy.deepcopy(tiny[0]), ["", "The dog", "Once upon a time there was " * 3]
    settings = {"seed": 3, "top_k": 20, "max_new_tokens": 90} | settings
    texts = generate_text(model, tiny[1], prompts, **settings)
    assert model in _ENGINES
    assert not engine_for(model).batcher.has_work()
    with through_torch(model):
        assert generate_text(model, tiny[1], prompts, **settings) == texts


def test_logits_that_are_not_finite_raise_the_checkpoints_own_error(generate_text, tiny):
    with pytest.raises(ValueError, match="not finite") as raised:
        generate_text(*tiny, "A", steer=lambda index, window, logits: logits.fill(np.nan))
    assert raised.type.__module__.startswith("transformers_modules")
