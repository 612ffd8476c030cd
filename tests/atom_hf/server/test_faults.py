"""Faults that have been reported against other servers."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer, decoders, models

import atom_hf
from atom_hf.engine.speculative import DraftLengthTuner, Speculator
from atom_hf.server.token_bytes import TokenBytes
from tests.atom_hf.server.support import CHAT, ENDLESS, HELLO, TEXT, json_format, running
from tests.support import PUBLISHED, STORIES

SAMPLED = {"temperature": 1.0, "seed": 1}


def test_no_text_leaks_between_requests_when_prefixes_are_evicted(tiny):
    rng = random.Random(0)
    prompts = [rng.choice(STORIES[:4])[: rng.randint(40, 70)] + f" {n}" for n in range(48)]
    expected = [
        atom_hf.generate_text(*tiny, text, max_new_tokens=12, **SAMPLED) for text in prompts
    ]
    with running(atom_hf.load(PUBLISHED)) as server, ThreadPoolExecutor(6) as pool:
        cache = server.model.completer.decoder.batcher.cache
        cache.capacity = 3

        def ask(prompt):
            return server.answer(TEXT, prompt=prompt, max_tokens=12, **SAMPLED)

        answers = list(pool.map(ask, prompts))
        texts = [answer["choices"][0]["text"] for answer in answers]
        assert list(map(str.__add__, prompts, texts, strict=True)) == expected
        assert any(answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in answers)
        details = [ask(prompt)["usage"] for prompt in prompts[:8]]
        assert any(u["prompt_tokens_details"]["cached_tokens"] < 8 for u in details)  # evicted


def test_cached_and_cold_answers_are_the_same(server):
    asked = {"prompt": f"Cold: {STORIES[5][:60]}", "logprobs": 2, **SAMPLED}
    cold, cached = (server.answer(TEXT, **asked) for _ in "12")
    counts = [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in (cold, cached)]
    assert counts == [0, cold["usage"]["prompt_tokens"] - 1]
    assert cold["choices"] == cached["choices"]


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "strin"},
        {"type": "array", "uniqueItems": True},
        {"type": "string", "pattern": "("},
        {"$ref": "#/$defs/missing"},
        {"$ref": "#"},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"patternProperties": {"(a+)+$": {}}},
        json.loads('{"items": ' * 150 + "{}" + "}" * 150),
    ],
    ids=lambda schema: str(schema)[:30],
)
def test_a_bad_schema_harms_no_other_request(server, schema):
    other = server.send(TEXT, ENDLESS)
    server.wait_for_queue(1)
    status, answer = server.call(CHAT, {"messages": HELLO, "response_format": json_format(schema)})
    assert status in (400, 422) and answer["error"]["param"] == "response_format"
    assert server.call("/health")[1]["queue"] == 1
    other.close()
    server.wait_for_queue(0)


def test_drafted_tokens_keep_to_the_grammar(monkeypatch):
    monkeypatch.setattr("atom_hf.engine.weights.SPECULATE_FROM", 0)
    monkeypatch.setattr("atom_hf.engine.speculative.WARMUP_TOKENS", 0)
    monkeypatch.setattr(DraftLengthTuner, "choose", lambda _, left: min(3, left - 1))
    schema = {"type": "string", "pattern": "^[a-e ]{20}$"}
    with running(atom_hf.load(PUBLISHED)) as server:
        assert isinstance(server.model.completer.decoder.batcher._speculator, Speculator)
        for seed in range(5):
            reply = server.reply(
                HELLO, response_format=json_format(schema), temperature=1, seed=seed
            )
            assert len(text := json.loads(reply)) == 20 and set(text) <= set("abcde ")


@pytest.mark.parametrize("cut", [{"top_k": 1}, {"top_p": 0}, {"temperature": 1e-300}])
def test_log_probabilities_stay_finite_when_one_token_is_left(server, cut):
    asked = {"messages": HELLO, "max_tokens": 5, "logprobs": True, "top_logprobs": 20}
    (choice,) = server.answer(CHAT, **asked, **cut)["choices"]
    assert choice["message"]["content"] == server.reply(**asked, temperature=0)
    for entry in choice["logprobs"]["content"]:
        assert all(-100 < other["logprob"] <= 0 for other in entry["top_logprobs"])


def test_bytes_rebuild_a_split_emoji(server):
    asked = {"messages": HELLO, "logprobs": True, "response_format": json_format({"const": "a🦉é"})}
    (choice,) = server.answer(CHAT, **asked)["choices"]
    entries = choice["logprobs"]["content"]
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode().strip() == '"a🦉é"'
    assert "bytes:\\xf0" in [entry["token"] for entry in entries]


def test_bytes_of_a_sentencepiece_vocabulary():
    backend = Tokenizer(models.BPE({"▁é": 0, "<0xF0>": 1}, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    assert list(map(TokenBytes(backend), [0, 1, 2])) == [" é".encode(), b"\xf0", b""]


@pytest.mark.parametrize("stream", [False, True])
def test_the_start_of_a_stop_string_is_kept_at_the_end_token(server, tiny, stream):
    (letter,) = tiny[1].encode("x")
    two_then_end = {"logit_bias": {letter: 50, tiny[1].eos_token_id: 100}, "min_tokens": 2}
    answer = server.answer(TEXT, prompt="Tom", stop="xxy", stream=stream, **two_then_end)
    choices = [part["choices"][0] for part in (answer if stream else [answer])]
    assert "".join(choice["text"] for choice in choices) == "xx"
    assert choices[-1]["finish_reason"] == "stop"
