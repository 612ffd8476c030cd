"""Who may call, the limits, and clients that misbehave."""

import json
import os
import re
import signal
import socket
import subprocess
import sys

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.datastructures import Headers

from atom_hf.server import parameters
from atom_hf.server.errors import ApiError
from atom_hf.server.guard import KEY_VARIABLE, Access
from tests.atom_hf.server.support import (
    CHAT,
    ENDLESS,
    HELLO,
    MILLION,
    TEXT,
    Running,
    eventually,
    json_format,
    running,
)
from tests.support import posix_only

SECRET = "a secret prompt"
WITHOUT_TORCH = """
import sys
from atom_hf.cli import main
try:
    main(["serve", "--port", "0"])
finally:
    assert not {"torch", "transformers"} & sys.modules.keys()
"""


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "example.org"])
def test_any_address_but_loopback_needs_a_key(refusal, monkeypatch, host):
    monkeypatch.setenv(KEY_VARIABLE, "")
    monkeypatch.setattr("atom_hf.server.app.listen", lambda *unused: pytest.fail("it listened"))
    assert "needs an API key" in refusal("serve", "--host", host)


def test_a_port_in_use_is_named(server, refusal):
    assert f"{server.port}" in refusal("serve", "--port", server.port)


def test_a_key_guards_all_but_the_health_route(tiny):
    with running(tiny, Access(api_key="sesame")) as server:
        assert server.call("/health")[0] == 200
        assert server.client("sesame").models.list().data
        with pytest.raises(openai.AuthenticationError):
            server.client("sesam").chat.completions.create(model="", messages=HELLO)
        for headers in ({}, {"Authorization": "sesame"}, {"Authorization": "Bearer é"}):
            assert server.refusal("/v1/models", None, headers, 401)["code"] == "invalid_api_key"


def test_other_hosts_and_origins_are_refused(server):
    for host in ("localhost", f"LOCALHOST:{server.port}", "[::1]:80"):
        assert server.call("/v1/models", None, {"Host": host})[0] == 200
    for host in ("example.org", "localhost.example.org", "localhost:80@example.org", "192.0.2.1"):
        assert server.refusal("/health", None, {"Host": host}, 403)["code"] == "invalid_host"
    for origin in ("https://example.org", "null", "http://127.0.0.1:1"):
        assert server.refusal(TEXT, {}, {"Origin": origin}, 403)["code"] == "invalid_origin"


def test_a_public_server_answers_to_addresses_and_to_the_names_given():
    access = Access("0.0.0.0", "key", ["Models.example"])
    for host in ("192.0.2.1:8000", "[2001:db8::1]", "models.example"):
        access.check("/health", Headers({"host": host}))
    with pytest.raises(ApiError, match="--allowed_hosts"):
        access.check("/health", Headers({"host": "other.example"}))


def test_a_special_tokens_spelling_stays_text(server, tiny):
    spelling = tiny[1].eos_token
    empty, spelt = (
        server.answer(CHAT, messages=[{"role": "user", "content": text}], max_tokens=1)["usage"]
        for text in ("", spelling)
    )
    as_text = tiny[1].encode(spelling, split_special_tokens=True)
    assert spelt["prompt_tokens"] - empty["prompt_tokens"] == len(as_text) > 1


@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        (TEXT, {"prompt": "a " * 100}, "prompt", "context length is 64"),
        (TEXT, {"prompt": "🦉" * 20}, "prompt", "context length is 64"),
        (TEXT, {"prompt": "🦉" * 20, "echo": True, "logprobs": 1}, "prompt", "length is 64"),
        (TEXT, {"prompt": [1] * 65}, "prompt", "context length is 64"),
        (TEXT, {"prompt": [384]}, "prompt", "0 to 383"),
        (TEXT, {"prompt": [[]]}, "prompt", "token ids"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": "a " * 3000}]},
            "messages",
            "context length is 64",
        ),
        (TEXT, {"max_tokens": MILLION + 1}, "max_tokens", "at most 1000000"),
        (TEXT, {"max_tokens": MILLION, "logprobs": 0}, "logprobs", "limit is 262,144"),
        (TEXT, {"prompt": ["a"] * 3, "n": 100}, "n", "at most 256"),
        (
            TEXT,
            {"response_format": json_format({"title": "a" * 2**15})},
            "response_format",
            "32,768",
        ),
        (TEXT, "{", None, "not JSON"),
        (TEXT, '{"temperature": NaN}', None, "not JSON"),
        (TEXT, '{"prompt": "\\ud800"}', None, "not JSON"),
        (TEXT, "[" * 5000, None, "not JSON"),
        (TEXT, "[]", None, "JSON object"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_names_the_limit(server, path, body, param, words):
    error = server.refusal(path, body)
    assert error["param"] == param and words in error["message"]


def test_other_routes_have_errors_of_the_same_form(server):
    assert TEXT in server.refusal("/v1/embeddings", {}, status=404)["message"]
    assert TEXT in server.refusal(CHAT, status=405)["message"]


SCALARS = st.none() | st.booleans() | st.integers(-3, 70) | st.floats() | st.text(max_size=4)
KEYS = st.sampled_from(["role", "content", "type", "text", "schema", "json_schema", "1"])
WORDS = st.sampled_from(["user", "assistant", "json_schema", 2**70])
VALUES = st.recursive(
    SCALARS | WORDS, lambda part: st.lists(part) | st.dictionaries(KEYS, part), max_leaves=6
)
NAMES = {*parameters.ChatParameters.model_fields, *parameters.TextParameters.model_fields}


@settings(max_examples=100)
@given(st.booleans(), st.dictionaries(st.sampled_from(sorted(NAMES)), VALUES, max_size=2))
def test_no_body_makes_the_server_fail(server, is_chat, extra):
    path, body = (CHAT, {"messages": HELLO}) if is_chat else (TEXT, {"prompt": "Tom"})
    assert server.call(path, body | {"max_tokens": 2} | extra)[0] in (200, 400)


def test_a_large_or_slow_body_is_refused(tiny):
    with running(tiny, max_body_bytes=100, client_seconds=0.2) as server:
        server.refusal(TEXT, b"", {"Content-Length": "101"}, 413)  # before any of it is sent
        server.refusal(TEXT, iter([b" " * 60] * 2), status=413)  # in chunks, with no length
        server.refusal(TEXT, b"{", {"Content-Length": "2"}, 408)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_until_a_client_leaves(tiny, stream):
    with running(tiny, max_queue=2) as server:
        leaving = server.send(TEXT, ENDLESS | {"n": 2, "stream": stream})
        server.wait_for_queue(2)
        assert server.refusal(TEXT, {"prompt": "a"}, status=429)["code"] == "queue_full"
        leaving.close()
        server.wait_for_queue(0)
        assert server.text("Tom")
        eventually(lambda: not server.model.completer.decoder.batcher.has_work())


def test_a_client_that_stops_reading_blocks_nobody_and_is_dropped(tiny):
    with running(tiny, client_seconds=0.5, max_logprobs=10**9) as server:
        stalled = server.send(TEXT, ENDLESS | {"stream": True, "logprobs": 20, "n": 4})
        stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        server.wait_for_queue(4)
        assert server.text("Tom")
        server.wait_for_queue(0)
        stalled.close()


def test_a_failure_is_logged_without_the_prompt(server, monkeypatch, capsys):
    def fail(prompt, **options):
        raise KeyError(prompt)

    monkeypatch.setattr(server.model.completer, "complete", fail)
    assert server.refusal(TEXT, {"prompt": SECRET}, status=500)["type"] == "server_error"
    logged = capsys.readouterr().err
    assert "KeyError" in logged and SECRET not in logged
    server.wait_for_queue(0)


@posix_only
def test_the_command_needs_no_torch_logs_no_prompt_and_drains_on_sigterm():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    environment = os.environ | {KEY_VARIABLE: ""}
    with subprocess.Popen([sys.executable, "-c", WITHOUT_TORCH], env=environment, **pipes) as child:
        try:
            line = next(line for line in child.stdout if line.startswith("Serving atom-mini"))
            server = Running(int(re.search(r"http://127\.0\.0\.1:(\d+)/v1", line)[1]))
            assert server.reply(HELLO, response_format=json_format({"const": 1})) == "1"
            long = server.send(TEXT, {"prompt": SECRET, "max_tokens": 1500, "min_tokens": 1500})
            server.wait_for_queue(1)
            child.send_signal(signal.SIGTERM)
            assert json.load(long.getresponse())["usage"]["completion_tokens"] == 1500
            assert (child.wait(60), child.stdout.read()) == (0, "")
        finally:
            child.kill()
