"""The engine against torch: logits, text, perplexity and sampled frequencies."""

import copy
import json
import random

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from atom_hf import AtomError
from atom_hf.engine.layout import BFLOAT16, COMPRESSED, FLOAT32
from atom_hf.engine.lockstep import Lockstep
from atom_hf.modeling.interfaces import Request
from atom_hf.modeling.sampling import Sampling
from benchmarks.accuracy import agreement, engine_of, engine_perplexity
from tests.atom_hf.engine.support import compressing, random_llama, worst_error
from tests.support import through_torch


@settings(max_examples=25)
@given(
    num_kv_heads=st.integers(1, 3),
    group=st.integers(1, 3),
    half=st.integers(1, 40),
    width=st.integers(8, 30),
    mlp=st.integers(1, 150),
    tied=st.booleans(),
    lengths=st.lists(st.integers(1, 70), min_size=1, max_size=11),
)
def test_any_shape_gives_torchs_logits(num_kv_heads, group, half, width, mlp, tied, lengths):
    heads = num_kv_heads * group
    model = random_llama(
        heads, num_kv_heads, 2 * half, width * heads, mlp, tie_word_embeddings=tied
    )
    assert worst_error(model, lengths) < 1e-4
    with compressing():
        assert worst_error(model.bfloat16().float(), lengths) < 1e-4


def test_every_format_with_long_prompts_over_several_pages():
    model = random_llama(rope_parameters={"rope_type": "yarn", "factor": 2.0, "rope_theta": 500.0})
    lengths = [1, 31, 290, 32, 2, 3, 4, 5, 200]
    assert worst_error(model, lengths) < 1e-4
    assert 1e-4 < worst_error(model, lengths, quantised=True) < 0.2
    assert engine_of(model).weights.format == FLOAT32
    assert worst_error(model.bfloat16().float(), lengths) < 1e-4
    assert engine_of(model).weights.format == BFLOAT16
    twin = copy.deepcopy(model)
    with compressing():
        assert max(worst_error(twin, lengths), worst_error(twin, [40])) < 1e-4
    assert COMPRESSED in [
        step["format"] for step in engine_of(twin).weights.program if step["panels"]
    ]


@pytest.fixture
def openings(real_data):
    return json.loads((real_data / "story-openings.json").read_text())


def test_logits_and_greedy_text_match_torch_on_the_story_openings(mini, openings):
    gap, same = agreement(mini, openings, 8)
    assert (gap < 1e-3, same) == (True, 44)


@torch.no_grad()
def test_smollm2s_logits_and_greedy_tokens_match_torch_on_the_story_openings(smollm2, openings):
    """One pass of torch over what the engine wrote gives its choice at every step."""
    model, tokenizer = smollm2
    prompts, steps = tokenizer(openings)["input_ids"], []
    with Lockstep(engine_of(model), prompts) as batch:
        for _ in range(8):
            steps.append(torch.tensor(batch.forward()))
            batch.append(steps[-1].argmax(1).tolist())
    for prompt, logits in zip(prompts, torch.stack(steps, 1), strict=True):
        written = logits.argmax(1).tolist()
        expected = model(torch.tensor([prompt + written[:-1]]), logits_to_keep=8).logits[0]
        assert (logits - expected).abs().max() < 1e-3
        assert written == expected.argmax(1).tolist()


@pytest.mark.parametrize(("name", "rows", "limit"), [("mini", 64, 0.005), ("smollm2", 8, 0.01)])
def test_int8_hardly_raises_perplexity(request, real_data, name, rows, limit):
    model, tokenizer = request.getfixturevalue(name)
    lines = (real_data / "stories-valid.jsonl").read_text().splitlines()[:300]
    text = tokenizer.eos_token.join(json.loads(line)["text"] for line in lines)
    windows = np.array(tokenizer.encode(text, verbose=False)[: rows * 256]).reshape(rows, 256)
    exact, rounded = (engine_perplexity(model, windows, quantised) for quantised in (False, True))
    assert exact != rounded < exact * (1 + limit) < 20


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 1.3},
        {"temperature": 2.0, "top_k": 20, "repetition_penalty": 1.5},
        {"temperature": 2.0, "top_p": 0.7},
        {"temperature": 3.0, "top_k": 300, "top_p": 0.8, "repetition_penalty": 0.7},
    ],
    ids=str,
)
def test_sampled_frequencies_match_transformers_processors(tiny, sampling):
    model, tokenizer = tiny
    ids = torch.tensor([tokenizer.encode("The dog and the cat and the")])
    processors = [
        hf.RepetitionPenaltyLogitsProcessor(sampling.get("repetition_penalty", 1.0)),
        hf.TemperatureLogitsWarper(sampling["temperature"]),
        hf.TopKLogitsWarper(sampling.get("top_k", 384)),
        hf.TopPLogitsWarper(sampling.get("top_p", 1.0)),
    ]
    scores = hf.LogitsProcessorList(processors)(ids, model(ids).logits[:, -1].detach())
    expected = 4000 * scores[0].double().softmax(0).numpy()
    request = Request(ids[0].tolist(), Sampling(max_new_tokens=1, **sampling), random.Random(0))
    submitted = list(map(engine_of(model).submit, [request] * 4000))
    tokens = [each.result().tokens[0] for each in submitted]
    found = np.bincount(tokens, minlength=384)
    assert not found[expected == 0].any()
    bins = np.unique(
        np.where(expected < 5, expected.argmax(), np.arange(384)), return_inverse=True
    )[1]
    assert chisquare(np.bincount(bins, found), np.bincount(bins, expected)).pvalue > 0.001


def test_a_seed_gives_one_text_on_both_decoders_past_the_context(tiny):
    model, tokenizer = tiny
    sampling = {"seed": 3, "top_p": 0.9, "repetition_penalty": 1.2, "min_new_tokens": 100}
    prompts = ["", "Tom had a ball", "The"]
    texts = model.generate_text(tokenizer, prompts, max_new_tokens=150, **sampling)
    with through_torch(model):
        assert model.generate_text(tokenizer, prompts, max_new_tokens=150, **sampling) == texts


@pytest.mark.parametrize(
    "fields",
    [
        *({"prompt": prompt} for prompt in ([], [-1], [384], [1] * 65, [1.5])),
        *({"logprobs_from": position} for position in (-1, 0, 3)),
        *({"top_logprobs": count} for count in (-1, 385)),
        {"vocab_size": -1},
    ],
    ids=str,
)
def test_bad_ids_and_lengths_never_reach_a_kernel(tiny, fields):
    with pytest.raises(AtomError):
        engine_of(tiny[0]).submit(Request(**{"prompt": [1, 2], "sampling": Sampling()} | fields))


def test_a_sequence_cannot_run_past_the_context(tiny):
    engine = engine_of(tiny[0])
    generation = engine.submit(Request([1] * 60, Sampling())).result()
    assert (len(generation.tokens), generation.finish_reason) == (5, "context")
    with Lockstep(engine, [[1] * 64]) as batch:
        batch.forward()
        batch.append([2])
        with pytest.raises(AtomError, match="outgrown"):
            batch.forward()


@pytest.mark.parametrize(("start", "new"), [(1, 0), (1, 9), (230, 0), (250, 9)])
def test_logprobs_are_torchs_whatever_is_forced_steered_or_cached(start, new):
    model = random_llama()
    prompt, engine = torch.randint(301, (250,)).tolist(), engine_of(model)
    engine.submit(Request(prompt, Sampling(3))).result()
    request = Request(
        prompt, Sampling(new, new, temperature=2, repetition_penalty=3), random.Random(0),
        end_ids=range(100, 200), logprobs_from=start, top_logprobs=5,
        steer=lambda ids, logits: np.multiply(logits, 3, out=logits),
        force=lambda ids: [7, 8] if len(ids) > 250 else [],
    )  # fmt: skip
    generation = engine.submit(request).result()
    ids = torch.tensor(prompt + generation.tokens)
    assert generation.tokens[1::3] == [7] * (new // 3)
    assert generation.cached_tokens == start - 1
    expected = model(ids[None]).logits[0, start - 1 : -1].log_softmax(1)
    top = expected.topk(5)
    assert np.allclose(generation.logprobs, expected.gather(1, ids[start:, None])[:, 0], atol=1e-4)
    assert np.allclose(generation.top_logprobs, top.values, atol=1e-4)
    assert generation.top_ids.tolist() == top.indices.tolist()
