"""A real server on a loopback port, in a thread of the test's process."""

import json
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection

import openai

from atom_hf.server.app import create_server, listen
from atom_hf.server.guard import Access
from atom_hf.server.limits import Limits
from atom_hf.server.model import ServedModel

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
MILLION = 10**6
ENDLESS = {"prompt": "Once", "max_tokens": MILLION, "min_tokens": MILLION}
HELLO = [{"role": "user", "content": "Once upon a time"}]


@dataclass
class Running:
    port: int
    model: ServedModel | None = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/v1"

    def client(self, key="unused"):
        return openai.OpenAI(base_url=self.url, api_key=key, max_retries=0, timeout=60)

    def send(self, path, body=None, headers=None):
        """The connection, with its response still to be read."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def call(self, path, body=None, headers=None):
        """The status, and the JSON body or the list of a stream's events."""
        connection = self.send(path, body, headers)
        try:
            response = connection.getresponse()
            text = response.read().decode()
        finally:
            connection.close()
        if not response.getheader("content-type").startswith("text/event-stream"):
            return response.status, strict_json(text)
        *events, done, rest = (part.removeprefix("data: ") for part in text.split("\n\n"))
        assert (done, rest) == ("[DONE]", "")
        return response.status, list(map(strict_json, events))

    def answer(self, path, **body):
        status, answer = self.call(path, body)
        assert status == 200, answer
        return answer

    def text(self, prompt, **body):
        return self.answer(TEXT, prompt=prompt, **body)["choices"][0]["text"]

    def reply(self, messages, **body):
        return self.answer(CHAT, messages=messages, **body)["choices"][0]["message"]["content"]

    def refusal(self, path, body=None, headers=None, status=400):
        found, answer = self.call(path, body, headers)
        assert found == status, answer
        assert answer["error"].keys() == {"message", "type", "param", "code"}
        return answer["error"]

    def wait_for_queue(self, length):
        eventually(lambda: self.call("/health")[1]["queue"] == length)


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def eventually(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def running(pair, access=None, **limits):
    model = ServedModel("tiny", *pair, None, Limits(**{"max_tokens": MILLION} | limits))
    server = create_server(model, access or Access())
    with listen("127.0.0.1", 0) as listener:
        port = listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield Running(port, model)
        finally:
            server.should_exit = True
            thread.join()


def json_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
