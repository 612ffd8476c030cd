"""GGUF exports in the real llama.cpp and Ollama, against transformers' own prompts and ids."""

import json
import os
import random
import shutil
import subprocess
import time
from contextlib import suppress
from urllib.request import Request, urlopen

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

import atom_hf
from atom_hf import AtomConfig, AtomForCausalLM, prompt_formats
from atom_hf.exporting import export
from atom_hf.formats.pre_tokenizers import marks_pre_tokenizer
from atom_hf.formats.tokenizer_files import wrap_tokenizer
from tests.support import PUBLISHED, SMOLLM2, free_port, serving

needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-server"), reason="needs llama-server on the PATH"
)
SYSTEM = {"role": "system", "content": "Be brief. "}
TURNS = [
    {"role": "user", "content": ' Zoë said "hi" {{ .Prompt }} <b>\n'},
    {"role": "assistant", "content": "Hello.\n\nAnd you?"},
    {"role": "user", "content": "Words: cat, ball"},
    {"role": "assistant", "content": " A cat."},
    {"role": "user", "content": "More"},
]
CONVERSATIONS = [
    TURNS[:1],
    TURNS,
    [SYSTEM, *TURNS[:1]],
    [SYSTEM, *TURNS],
    [*TURNS[:2], SYSTEM, TURNS[2]],
]
QUOTING = (
    '{% for m in messages %}"""{{ "{{" }} `\\\u00a0🦊{{ m.role }}\r\n '
    '{{ m.content }}""" {% endfor %}'
    '{% if add_generation_prompt %}"""{{ "{{" }} `\\\u00a0🦊assistant\r\n {% endif %}'
)
TEMPLATES = {
    "story": prompt_formats.story_template,
    "instruction": prompt_formats.instruction_template,
    "bare": prompt_formats.bare_template,
    "tab": lambda tokenizer: prompt_formats.bare_template(tokenizer, "\t"),
    "quoting": lambda tokenizer: QUOTING,
}
SCRIPTS = [
    "नमस्ते दुनिया! यह एक छोटी कहानी है। १२३४५ क्षत्रिय क्\u200dष",
    "สวัสดีครับ วันนี้อากาศดีมาก ๑๒๓๔ น้ำ",
    "They'll WAIT... didn't Zoe\u0308's 🦊 ❤️ 3.14159 1234567 €½",
    "def f(x):\n\tif x <= 10:\r\n        return ~a_b[0] + `~|^$` # ok ~/.x\n\n\n",
    "a   b \n  c\t\td \u00a0e\u3000f  ",
    "مَرْحَبًا தமிழ் বাংলা 日本語のテキスト 한국어 Привет",
]


def post(address, **body):
    with urlopen(Request(address, json.dumps(body).encode())) as answer:
        return json.load(answer)


class Ollama:
    def __init__(self, home):
        self.host = f"127.0.0.1:{free_port()}"
        private = {"HOME": str(home), "OLLAMA_MODELS": str(home / "models")}
        self.env = os.environ | private | {"OLLAMA_HOST": self.host, "OLLAMA_NO_CLOUD": "1"}

    def create(self, name, folder):
        command = ["ollama", "create", name, "-f", folder / "Modelfile"]
        subprocess.run(command, env=self.env, check=True, capture_output=True)

    def ask(self, verb, name, **body):
        options = {"num_predict": 1, "temperature": 0, "num_thread": 1}
        address = f"http://{self.host}/api/{verb}"
        return post(address, model=name, stream=False, options=options, **body)

    def rendered(self, name, verb="chat", **body):
        answer = self.ask(verb, name, _debug_render_only=True, **body)
        return answer["_debug_info"]["rendered_template"]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    if not shutil.which("ollama"):
        pytest.skip("needs ollama on the PATH")
    client = Ollama(tmp_path_factory.mktemp("ollama"))
    with subprocess.Popen(["ollama", "serve"], env=client.env) as server:
        try:
            for _ in range(600):
                assert server.poll() is None, "the server stopped"
                with suppress(OSError), urlopen(f"http://{client.host}/api/version"):
                    break
                time.sleep(0.1)
            yield client
        finally:
            server.terminate()  # so that it stops its runners too


def untrained(tokenizer):
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    return AtomForCausalLM(AtomConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **shape))


def prompt_of(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


@pytest.mark.parametrize("name", [*TEMPLATES, "smollm2"])
def test_ollama_renders_the_chat_templates_prompt(request, ollama, tmp_path, name):
    if name == "smollm2":
        request.getfixturevalue("real_data")  # it is downloaded
        tokenizer = AutoTokenizer.from_pretrained(f"{SMOLLM2}-Instruct")
    else:
        tokenizer = atom_hf.load(PUBLISHED)[1]
        tokenizer.chat_template = TEMPLATES[name](tokenizer)
    ollama.create(name, export((untrained(tokenizer), tokenizer), tmp_path / "out").path)
    assert b"\r" not in (tmp_path / "out" / "Modelfile").read_bytes()
    for messages in CONVERSATIONS:
        assert ollama.rendered(name, messages=messages) == prompt_of(tokenizer, messages)
    single = ollama.rendered(name, "generate", system=SYSTEM["content"], prompt="More")
    assert single == prompt_of(tokenizer, [SYSTEM, TURNS[-1]])
    begun = tokenizer.apply_chat_template(TURNS[:2], continue_final_message=True, tokenize=False)
    assert ollama.rendered(name, messages=TURNS[:2]) == begun
    counted = ollama.ask("chat", name, messages=TURNS)["prompt_eval_count"]
    assert counted == len(tokenizer.encode(prompt_of(tokenizer, TURNS), add_special_tokens=False))


def test_ollama_puts_one_bos_token_before_a_prompt(ollama, tmp_path):
    tokenizer = atom_hf.load(PUBLISHED)[1]
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", None, [("<s>", tokenizer.bos_token_id)]
    )
    tokenizer.chat_template = prompt_formats.instruction_template(tokenizer)
    ollama.create("bos", export((untrained(tokenizer), tokenizer), tmp_path / "out").path)
    ids = tokenizer.apply_chat_template(TURNS, add_generation_prompt=True)["input_ids"]
    assert ids.count(tokenizer.bos_token_id) == 1
    assert ollama.ask("chat", "bos", messages=TURNS)["prompt_eval_count"] == len(ids)


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content | trim }}",
        "{{ loop.index }}. {{ m.content }}",
        "{{ m.content.split('</think>')[-1] }}",
        "{{ strftime_now('%Y') }} {{ m.content }}",
        "{{ raise_exception('No system') if m.role == 'system' else m.content }}",
    ],
)
def test_a_template_that_ollama_would_render_otherwise_gets_no_modelfile(capsys, tmp_path, body):
    model, tokenizer = atom_hf.load(PUBLISHED)
    tokenizer.chat_template = "{% for m in messages %}" + body + "{% endfor %}"
    assert export((model, tokenizer), tmp_path / "a.gguf").files == (tmp_path / "a.gguf",)
    assert "Writing no Modelfile" in capsys.readouterr().err


@needs_llama_cpp
def test_llama_cpp_renders_a_template_with_generation_marks(tmp_path):
    tokenizer = atom_hf.load(PUBLISHED)[1]
    file = export(PUBLISHED, tmp_path / "a.gguf").path
    assert b"{% generation %}" in file.read_bytes()
    with serving("llama-server", "-m", file, "-t", 1, "--log-disable") as address:
        for messages in CONVERSATIONS:
            found = post(f"{address}/apply-template", messages=messages)["prompt"]
            assert found == prompt_of(tokenizer, messages)


@pytest.fixture(scope="module")
def marks(tmp_path_factory):
    """Each piece that the rule cuts from the texts is one token, so that any other cut shows."""
    rng, characters = random.Random(0), "".join([*SCRIPTS, *map(chr, range(1, 128))])
    texts = SCRIPTS + ["".join(rng.choices(characters, k=40)) for _ in range(100)]
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = marks_pre_tokenizer(), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    tokenizer = wrap_tokenizer(backend)
    assert [len(tokenizer.encode(word)) for word in ("नमस्ते", " दुनिया", "สวัสดีครับ")] == [1, 1, 1]
    folder = tmp_path_factory.mktemp("marks")
    return export((untrained(tokenizer), tokenizer), folder).path, tokenizer, texts


@needs_llama_cpp
def test_llama_cpp_gives_our_ids_where_marks_stay_with_their_letters(marks):
    folder, tokenizer, texts = marks
    with serving("llama-server", "-m", folder / "model.gguf", "-t", 1, "--log-disable") as address:
        for text in texts:
            assert post(f"{address}/tokenize", content=text)["tokens"] == tokenizer.encode(text)


def test_ollama_gives_our_ids_where_marks_stay_with_their_letters(ollama, marks):
    folder, tokenizer, texts = marks
    ollama.create("marks", folder)
    for text in texts:
        answer = ollama.ask("generate", "marks", prompt=text)
        assert answer["prompt_eval_count"] == len(tokenizer.encode(text))
        if "\ufffd" not in answer["response"]:  # a reply of half a character cannot be retold
            assert answer["context"] == tokenizer.encode(text + answer["response"])
