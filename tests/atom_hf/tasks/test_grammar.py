"""Grammars alone, with no model behind them."""

import json

import numpy as np
import pytest
from tokenizers import normalizers, pre_tokenizers

import atom_hf
from atom_hf import AtomError
from atom_hf.constraints.grammar import InvalidAnswer, Unfinished, compile_grammar
from atom_hf.task_record import record_answers
from tests.support import PUBLISHED

TEXT, NUMBER = {"type": "string"}, {"type": "number"}


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


@pytest.fixture(scope="module")
def tuned():
    tokenizer = atom_hf.load(PUBLISHED)[1]
    record_answers(tokenizer, None, {"type": "object"})
    return tokenizer


def start(tokenizer, **options):
    return compile_grammar(tokenizer, [tokenizer.eos_token_id], **options).start()


def spell(tokenizer, text, **options):
    """The answer of a model that wants to write this text, or None if the mask rules it out."""
    constraint = start(tokenizer, **options)
    try:
        for token in [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]:
            constraint.advance(token)
    except AtomError:
        return None
    return constraint.answer()


def test_keys_come_in_the_schemas_order_unless_the_model_has_learnt_its_own(tiny, tuned):
    inner = {"type": "array", "items": {"$ref": "#/$defs/pair"}}
    schema = record(["b"], a=TEXT, b=inner) | {"$defs": {"pair": record(x=NUMBER, y=NUMBER)}}
    ordered = '{"a": "é", "b": [{"x": 1, "y": 2}, {}]}'
    spoken = '{"b": [{"y": 2, "x": 1}], "a": "é"}'
    assert spell(tiny[1], ordered, json_schema=schema) == ordered
    assert spell(tiny[1], spoken, json_schema=schema) is None
    for text in (ordered, spoken):
        assert spell(tuned, text, json_schema=schema) == text
    for wrong in ('{"a": "x"}', '{"b": [], "b": []}', '{"b":[]}', '{"b": [], }', '{"b":  []}'):
        assert spell(tuned, wrong, json_schema=schema) is None


def test_a_leading_space_is_allowed_on_request_and_is_no_part_of_the_answer(tiny):
    assert spell(tiny[1], " good", choices=["good"]) is None
    assert spell(tiny[1], " good", choices=["good"], leading_space=True) == "good"
    assert spell(tiny[1], " {}", json_schema={"type": "object"}, leading_space=True) == "{}"


def test_fixed_text_is_forced_without_asking_the_model(tiny):
    constraint = start(tiny[1], json_schema=record(["name"], name=TEXT))
    assert tiny[1].decode(constraint.forced()).startswith('{"name":')


def test_a_special_tokens_spelling_is_forced_as_text(tiny):
    tokenizer = tiny[1]
    constraint = start(tokenizer, choices=[f"a{tokenizer.eos_token}b"])
    assert tokenizer.eos_token_id not in constraint.forced()
    assert constraint.answer() == f"a{tokenizer.eos_token}b"


def test_a_tokenizer_that_rewrites_its_text_does_not_rewrite_a_choice():
    tokenizer = atom_hf.load(PUBLISHED)[1]
    backend = tokenizer.backend_tokenizer
    backend.normalizer = normalizers.NFKC()
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    backend.enable_padding(length=30)
    constraint = start(tokenizer, choices=["ﬁne ½"])
    constraint.forced()
    assert constraint.answer() == "ﬁne ½"


def test_an_answer_that_could_go_on_is_unfinished(tiny):
    constraint = start(tiny[1], choices=["card", "card lost"])
    for token in tiny[1].encode("card", add_special_tokens=False):
        constraint.advance(token)
    with pytest.raises(Unfinished, match="max_new_tokens"):
        constraint.answer()


def test_a_failed_grammar_does_not_look_like_a_finished_one(tiny):
    constraint = start(tiny[1], choices=["yes"])
    with pytest.raises(AtomError, match="grammar failed"):
        constraint.advance(tiny[1].convert_tokens_to_ids("n"))
    with pytest.raises(AtomError):
        constraint.mask(np.zeros(len(tiny[1]), np.float32))
    with pytest.raises(AtomError):
        constraint.answer()


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (NUMBER, "1e999"),
        ({"type": "string", "format": "date"}, '"2023-02-29"'),
        ({"type": "string", "format": "date-time"}, '"2023-02-29T10:00:00Z"'),
        ({"type": "object"}, '{"a": 1, "a": 2}'),
    ],
)
def test_what_the_grammar_lets_through_is_still_refused(tiny, schema, text):
    with pytest.raises(InvalidAnswer):
        spell(tiny[1], text, json_schema=schema)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"not": TEXT, "x-guidance": {"lenient": True}}}, "not"),
        ({"json_schema": {"oneOf": [NUMBER, {"type": "integer"}]}}, "oneOf"),
        ({"json_schema": record(a={"type": "string", "maxLenght": 3})}, "mean maxLength"),
        ({"json_schema": {"type": "text"}}, r"wrong at \$.type"),
        ({"json_schema": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"json_schema": "schema.json"}, "not an object"),
        ({"json_schema": {"const": object()}}, "as a dict"),
        ({"choices": "yes"}, "a list"),
        ({"choices": []}, "one or more"),
        ({"choices": ["a", ""]}, "non-empty"),
        ({"choices": ["\ud83d"]}, "half a character"),
        ({"choices": ["a"], "json_schema": TEXT}, "not both"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(tiny, options, cause):
    with pytest.raises(AtomError, match=cause):
        start(tiny[1], **options)


def test_a_property_may_be_named_like_a_keyword(tiny):
    schema = record(["x-guidance", "typ"], **{"x-guidance": {"const": 1}, "typ": {"const": 2}})
    assert spell(tiny[1], '{"x-guidance": 1, "typ": 2}', json_schema=schema)


def test_the_snips_schema_accepts_its_completions_as_they_are_written(tuned, real_data):
    schema = json.loads((real_data / "snips-schema.json").read_text())
    for line in (real_data / "snips-train.jsonl").read_text().splitlines()[::40]:
        completion = json.loads(line)["completion"]
        assert spell(tuned, completion, json_schema=schema) == completion
