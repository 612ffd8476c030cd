"""Constrained answers from an untrained model at a high temperature, judged by `jsonschema`."""

import copy
import json
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from transformers import LlamaConfig, LlamaForCausalLM

import atom_hf
from atom_hf import AtomError
from atom_hf.constraints.grammar import InvalidAnswer, Unfinished
from atom_hf.task_record import record_answers
from atom_hf.tasks.prompting import as_messages
from atom_hf.tasks.responder import Responder
from tests.support import through_torch

HOT = {"temperature": 5.0, "top_k": 0, "max_new_tokens": 300}
WORDS = st.text('ab "\\/\n\té漢😀{', min_size=1, max_size=4) | st.just("<|endoftext|>")
LEAVES = st.one_of(
    st.sampled_from([{"type": kind} for kind in ("boolean", "null", "integer", "number")]),
    st.builds(lambda most: {"type": "string", "maxLength": most}, st.integers(0, 5)),
    st.just({"type": "string", "pattern": "^[a-cé]{2,3}$"}),
    st.just({"type": "string", "format": "date"}),
    st.just({"$ref": "#/$defs/digit"}),
    st.builds(
        lambda items: {"enum": items}, st.lists(WORDS | st.integers(0, 12), min_size=1, max_size=3)
    ),
)


def objects(properties, required):
    names = list(properties)[:required]
    return {
        "type": "object",
        "properties": properties,
        "required": names,
        "additionalProperties": False,
    }


def arrays(items, least, more):
    return {"type": "array", "items": items, "minItems": least, "maxItems": least + more}


def nested(inner):
    return st.one_of(
        st.builds(objects, st.dictionaries(WORDS, inner, max_size=3), st.integers(0, 3)),
        st.builds(arrays, inner, st.integers(0, 2), st.integers(0, 2)),
        st.builds(lambda options: {"anyOf": options}, st.lists(inner, min_size=2, max_size=2)),
    )


SCHEMAS = nested(st.recursive(LEAVES, nested, max_leaves=5)).map(
    lambda schema: schema | {"$defs": {"digit": {"type": "integer", "minimum": -3, "maximum": 9}}}
)


@pytest.fixture(scope="module")
def untrained(tiny):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=len(tiny[1]), num_hidden_layers=1, eos_token_id=tiny[1].eos_token_id, **sizes
    )
    return LlamaForCausalLM(config).eval()


@pytest.fixture(params=["engine", "torch"])
def path(request, untrained):
    with through_torch(untrained) if request.param == "torch" else nullcontext():
        yield request.param


def replies(model, tokenizer, **options):
    responder = Responder(model, tokenizer, **HOT, **options)
    return list(responder.replies([responder.prompt(as_messages("Say:"))] * 4))


@pytest.mark.parametrize("order", ["the schema's", "any"])
def test_no_answer_breaks_its_schema(untrained, tiny, path, order):
    tokenizer, outcomes = copy.deepcopy(tiny[1]), []
    record_answers(tokenizer, None, {"type": "object"} if order == "any" else None)

    @settings(max_examples=60 if path == "engine" else 15)
    @given(SCHEMAS, st.integers(0, 99))
    def check(schema, seed):
        validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
        for reply in replies(untrained, tokenizer, json_schema=schema, seed=seed):
            outcomes.append(reply.error)
            if reply.error:
                assert reply.text is None and isinstance(reply.error, Unfinished | InvalidAnswer)
            else:
                validator.validate(json.loads(reply.text))

    check()
    assert outcomes.count(None) >= 0.9 * len(outcomes)


@given(st.lists(WORDS, min_size=1, max_size=4), WORDS, st.integers(0, 99))
@settings(max_examples=25)
def test_every_answer_is_a_choice(untrained, tiny, path, words, ending, seed):
    choices = [*words, words[0] + ending]
    assert all(
        item.text in choices for item in replies(untrained, tiny[1], choices=choices, seed=seed)
    )


def test_a_choice_and_the_one_that_it_begins_can_both_be_drawn(untrained, tiny, path):
    options = HOT | {"choices": ["ab", "abc"], "seed": 0, "return_full_text": False}
    assert set(atom_hf.generate_text(untrained, tiny[1], ["Say:"] * 40, **options)) == {"ab", "abc"}


def test_the_token_limit_is_an_error_and_never_an_answer(untrained, tiny, path):
    for allowed in (
        {"json_schema": {"type": "string", "minLength": 99}},
        {"choices": ["a b c d e f"]},
    ):
        for call in (atom_hf.chat, atom_hf.generate_text):
            with pytest.raises(AtomError, match="token limit"):
                call(untrained, tiny[1], "Say:", max_new_tokens=3, **allowed)


def test_forced_tokens_are_not_chosen_one_by_one(untrained, tiny):
    schema = objects({"a rather long name for a field": {"type": "boolean"}}, 1)
    steps = []
    text = atom_hf.generate_text(
        untrained, tiny[1], "Say:\n", json_schema=schema, steer=lambda *seen: steps.append(seen)
    )
    assert len(steps) <= 4 < 15 < len(tiny[1].encode(text))
