"""OpenAI's API, through its own client and against the types that it generates from its schema."""

import copy
import re
import shlex
from typing import Literal

import openai
import pydantic
import pytest
import torch
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsStreaming as TextParams

import atom_hf
from atom_hf.prompt_formats import SEPARATOR, bare_template, record_prompt_format
from atom_hf.server import parameters
from atom_hf.task_record import record_answers
from tests.atom_hf.server.support import CHAT, HELLO, TEXT, json_format, running
from tests.support import ROOT, through_torch

PROMPT = "Once upon a time"
SAMPLED = {"temperature": 1.0, "seed": 3}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
LABELS = ["card", "card lost", "café", "the end"]
CLOSED = {"additionalProperties": False}

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # said of `completions.create`


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "émeu"]
    is_big: bool


def conforms(kind, body):
    return kind.model_validate(body, strict=True, extra="forbid")


def test_responses_fit_openais_types(server):
    scored = {"max_tokens": 5, "n": 2, **SAMPLED}
    chat = {"messages": HELLO, "logprobs": True, "top_logprobs": 2, **scored}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    whole = conforms(ChatCompletion, server.answer(CHAT, **chat))
    *chunks, last = (
        conforms(ChatCompletionChunk, c) for c in server.answer(CHAT, **chat | streamed)
    )
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens
    assert len({chunk.id for chunk in chunks}) == 1
    assert sum(bool(chunk.choices[0].finish_reason) for chunk in chunks) == 2
    conforms(Completion, server.answer(TEXT, prompt=[PROMPT, "Tom"], logprobs=2, **scored))
    (card,) = server.call("/v1/models")[1]["data"]
    assert card.pop("max_model_len") == 64 and conforms(Model, card).id == "tiny"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [(ChatParams, parameters.ChatParameters), (TextParams, parameters.TextParameters)],
)
def test_every_parameter_of_openais_is_known(theirs, ours):
    known = {*ours.model_fields, *parameters.IGNORED, *parameters.NEUTRAL}
    assert theirs.__annotations__.keys() - known == set()


def test_the_model_is_listed_and_any_name_gets_it(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other/model")
    assert client.completions.create(model="other/model", prompt=PROMPT).model == "tiny"


def test_greedy_text_and_usage_are_a_stock_llamas(client, tiny, as_stock):
    ids = tiny[1](PROMPT, return_tensors="pt").input_ids
    new = as_stock(tiny[0]).generate(ids, do_sample=False, max_new_tokens=16)[0, ids.shape[1] :]
    for prompt in (PROMPT, [PROMPT], ids[0].tolist(), ids.tolist()):
        answer = client.completions.create(model="", prompt=prompt, temperature=0)
        assert answer.choices[0].text == tiny[1].decode(new)
        assert answer.choices[0].finish_reason == "length"
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (ids.shape[1], 16)


def test_a_seed_gives_the_librarys_text_also_past_the_context(client, tiny):
    prompts = [PROMPT, "Tom was"]
    answer = client.completions.create(model="", prompt=prompts, max_tokens=90, **SAMPLED)
    expected = atom_hf.generate_text(*tiny, prompts, max_new_tokens=90, **SAMPLED)
    assert [prompts[choice.index] + choice.text for choice in answer.choices] == expected
    chat = client.chat.completions.create(model="", messages=HELLO, max_tokens=20, n=3, **SAMPLED)
    replies = [choice.message.content for choice in chat.choices]
    assert replies[0] == atom_hf.chat(*tiny, HELLO, max_new_tokens=20, **SAMPLED)
    assert len(set(replies)) == 3


def test_a_stream_adds_up_to_the_whole_answer(client, monkeypatch):
    monkeypatch.setattr("atom_hf.server.jobs.TICK_SECONDS", 1e-6)
    asked = {"model": "", "max_tokens": 150, "extra_body": {"min_tokens": 150}, **SAMPLED}
    chat = asked | {"messages": HELLO, "logprobs": True, "n": 2}
    with client.chat.completions.stream(**chat) as stream:
        for _ in stream:
            pass
    whole = client.chat.completions.create(**chat)
    for found, expected in zip(
        stream.current_completion_snapshot.choices, whole.choices, strict=True
    ):
        assert found.message.content == expected.message.content
        assert found.logprobs.content == expected.logprobs.content
    text = asked | {"prompt": PROMPT, "echo": True, "logprobs": 0}
    parts = [chunk.choices[0] for chunk in client.completions.create(**text, stream=True)]
    (choice,) = client.completions.create(**text).choices
    assert "".join(part.text for part in parts) == choice.text and choice.text.startswith(PROMPT)
    assert [n for part in parts for n in part.logprobs.text_offset] == choice.logprobs.text_offset


def test_a_stop_string_ends_the_text_before_it(server):
    whole = server.text(PROMPT, max_tokens=30, **SAMPLED)
    stop = whole[12:15]
    for given in (stop, ["\0", stop]):
        (choice,) = server.answer(TEXT, prompt=PROMPT, max_tokens=30, stop=given, **SAMPLED)[
            "choices"
        ]
        assert (choice["text"], choice["finish_reason"]) == (whole.partition(stop)[0], "stop")


@pytest.mark.parametrize("max_tokens", [0, 4])
def test_log_probabilities_of_an_echoed_prompt_are_a_stock_llamas(
    server, tiny, as_stock, max_tokens
):
    asked = {"prompt": PROMPT, "echo": True, "logprobs": 3, "max_tokens": max_tokens}
    (choice,) = server.answer(TEXT, **asked, temperature=0)["choices"]
    found, ids = choice["logprobs"], tiny[1](choice["text"], return_tensors="pt").input_ids
    with torch.no_grad():
        expected = as_stock(tiny[0])(ids).logits[0, :-1].log_softmax(-1)
    assert found["token_logprobs"][0] is found["top_logprobs"][0] is None
    chosen = expected.gather(1, ids[0, 1:, None])[:, 0]
    assert found["token_logprobs"][1:] == pytest.approx(chosen.tolist(), abs=1e-4)
    for top, row in zip(found["top_logprobs"][1:], expected, strict=True):
        assert list(top.values())[:3] == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)
    for token, offset in zip(found["tokens"], found["text_offset"], strict=True):
        assert choice["text"].startswith(token, offset)


def test_penalties_and_bias_follow_openais_formula(server, tiny, as_stock):
    stock, ids, new = as_stock(tiny[0]), tiny[1].encode(PROMPT), []
    (liked,) = tiny[1].encode("a")
    for _ in range(25):
        with torch.no_grad():
            logits = stock(torch.tensor([ids + new])).logits[0, -1]
        counts = torch.bincount(torch.tensor(new, dtype=torch.long), minlength=len(logits))
        logits -= 1.5 * counts + 0.5 * (counts > 0)
        logits[liked] += 9
        logits[0] -= 100
        new.append(int(logits.argmax()))
    steered = {"frequency_penalty": 1.5, "presence_penalty": 0.5, "logit_bias": {liked: 9, 0: -100}}
    assert server.text(PROMPT, temperature=0, max_tokens=25, **steered) == tiny[1].decode(new)


def test_parse_gives_an_object_or_says_that_it_was_cut(client):
    asked = {"model": "", "messages": HELLO, "response_format": Pet, **SAMPLED}
    parsed = client.chat.completions.parse(**asked).choices[0].message.parsed
    assert isinstance(parsed, Pet)
    with client.chat.completions.stream(**asked) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == parsed
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(**asked, max_tokens=4)


def test_json_object_asks_for_any_object(server, tiny):
    (closing,) = tiny[1].encode("}")
    asked = {"response_format": {"type": "json_object"}, "logit_bias": {closing: 100}}
    assert server.reply(HELLO, **asked) == "{}"


def test_an_answer_that_fails_its_schema_is_an_error(server, monkeypatch):
    monkeypatch.setattr("atom_hf.constraints.schemas.fault_in", lambda text, validator: "no date")
    asked = {"messages": HELLO, "response_format": json_format({"const": "2023-02-29"})}
    for stream in (False, True):
        assert "no date" in server.refusal(CHAT, asked | {"stream": stream}, status=422)["message"]


@pytest.mark.parametrize(
    "extra",
    [
        dict.fromkeys(ChatParams.__annotations__.keys() - {"messages", "max_tokens", "seed"}),
        {"n": 1, "frequency_penalty": 0, "presence_penalty": 0.0, "logit_bias": {}, "top_p": 1},
        {"max_completion_tokens": 9, "stream": False, "stop": [], "logprobs": False, "user": "a"},
        {"tools": TOOLS, "tool_choice": "auto", "parallel_tool_calls": True},
        {"response_format": {"type": "text"}, "top_k": -1, "min_p": 0.0, "stop": ""},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": PROMPT}]}]},
    ],
)
def test_nulls_neutral_values_and_offered_tools_change_nothing(server, extra):
    plain = {"messages": HELLO, "max_tokens": 9, "seed": 0}
    assert server.reply(**plain | extra) == server.reply(**plain)


@pytest.mark.parametrize(
    ("extra", "param"),
    [
        ({"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "weather"}}}, "tool_choice"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"min_p": 0.1}, "min_p"),
        ({"best_of": 3}, "best_of"),
        ({"temprature": 0}, "temprature"),
        ({"temperature": "1"}, "temperature"),
        ({"logit_bias": {"384": 1}}, "logit_bias"),
        ({"stop": "}", "response_format": {"type": "json_object"}}, "stop"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"messages": [{"role": "system", "content": "a"}]}, "messages"),
        ({"messages": [{"role": "user", "content": [{"image_url": {}}]}]}, "messages[0].content"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, extra, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(model="", messages=HELLO, extra_body=extra)
    assert refusal.value.param == param


def task_model(tiny, labels=None, schema=None):
    tokenizer = copy.deepcopy(tiny[1])
    record_prompt_format(tokenizer, "prompt", bare_template(tokenizer, SEPARATOR))
    record_answers(tokenizer, labels, schema)
    return tiny[0], tokenizer


def test_a_model_with_labels_gives_the_likeliest_for_the_last_message(tiny):
    pair, texts = task_model(tiny, LABELS), ["my card", "That was", "a cup of tea"]
    earlier = [*HELLO, {"role": "assistant", "content": "card"}]
    with running(pair) as server:
        for text, expected in zip(texts, atom_hf.classify(*pair, texts, LABELS), strict=True):
            messages = [*earlier, {"role": "user", "content": text}]
            answer = server.answer(CHAT, messages=messages, stop="\n", logprobs=True)
            assert answer["choices"][0]["message"]["content"] == expected.label
            assert answer["usage"]["prompt_tokens"] == len(pair[1].encode(f"{text}\t"))
            assert server.text(text) == expected.label
        listed = server.answer(TEXT, prompt=texts)["choices"]
        assert [choice["text"] for choice in listed] == list(map(server.text, texts))
        sampled = server.answer(CHAT, messages=HELLO, n=20, temperature=2, seed=0)["choices"]
        assert len(found := {choice["message"]["content"] for choice in sampled}) > 1
        assert found <= set(LABELS)
        assert server.reply(HELLO, max_tokens=1) == ""
        as_json = {"messages": HELLO, "response_format": {"type": "json_object"}}
        assert server.refusal(CHAT, as_json)["param"] == "response_format"


def test_a_model_with_a_schema_keeps_to_it(tiny):
    with running(task_model(tiny, schema=Pet.model_json_schema() | CLOSED)) as server:
        for extra in ({}, {"response_format": {"type": "json_object"}}):
            Pet.model_validate_json(server.reply(HELLO, **extra, **SAMPLED))


def test_a_model_that_the_engine_cannot_run_is_served_through_torch(server, tiny):
    asked = {"max_tokens": 12, "frequency_penalty": 2, **SAMPLED}
    expected = server.text(PROMPT, **asked)
    with through_torch(tiny[0]), running(tiny) as other:
        assert "Torch" in type(other.model.completer.decoder).__name__
        assert other.text(PROMPT, **asked) == expected


def test_the_manuals_calls_work(server, capsys):
    page = (ROOT / "docs" / "serving.md").read_text().replace(":8000", f":{server.port}")
    exec(re.search("```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert capsys.readouterr().out
    _, address, _, body = shlex.split(re.search("^curl .*", page, re.MULTILINE)[0])
    form = {"Content-Type": "application/x-www-form-urlencoded"}  # as `curl -d` says
    assert server.call(address[address.index("/") :], body, form)[1]["choices"]
