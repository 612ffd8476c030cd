import json
import shutil
import sys
from pathlib import Path
from urllib.request import Request, urlopen

import openai
import pytest
import torch
from safetensors.torch import load_file
from tokenizers import normalizers, processors

import atom_hf
from atom_hf import AtomConfig, AtomForCausalLM
from atom_hf.formats import gguf_file
from atom_hf.training.models import shape_config
from tests.support import PUBLISHED, SMOLLM2, python, serving

LLAMA_SERVER = shutil.which("llama-server")
needs_llama_cpp = pytest.mark.skipif(not LLAMA_SERVER, reason="needs llama-server on the PATH")
AWKWARD = "In 2024,   Zoë's 13 foxes didn't  run 🦊🦊!\n\n  They'll  WAIT... 3.14"
REQUEST = [{"role": "user", "content": "Write a short story.\nWords: cat, ball, happy"}]


def llama_cpp(file):
    exact = ("-ctk", "f32", "-ctv", "f32", "-fa", "off")
    return serving(LLAMA_SERVER, "-m", file, "-t", 1, "-c", 512, "-np", 1, *exact, "--log-disable")


def post(address, **body):
    with urlopen(Request(address, json.dumps(body).encode())) as answer:
        return json.load(answer)


def chat(address, model="any"):
    client = openai.OpenAI(base_url=f"{address}/v1", api_key="none")
    answer = client.chat.completions.create(
        model=model, messages=REQUEST, temperature=0.5, seed=1, max_tokens=450
    )
    return answer.choices[0]


@needs_llama_cpp
@pytest.mark.parametrize("name", ["mini", "smollm2"])
def test_llama_cpp_gives_our_ids_and_greedy_tokens(request, cli, tmp_path, name):
    model, tokenizer = request.getfixturevalue(name)
    cli("export", "atom-mini" if name == "mini" else SMOLLM2, tmp_path / "out", "--format", "gguf")
    prompt = tokenizer.encode("Once upon a time")
    expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=64)[
        0, len(prompt) :
    ]
    with llama_cpp(tmp_path / "out" / "model.gguf") as address:
        found = post(f"{address}/tokenize", content=AWKWARD, add_special=True)["tokens"]
        assert found == tokenizer.encode(AWKWARD)
        settings = {"temperature": 0, "n_predict": 64, "return_tokens": True}
        found = post(f"{address}/completion", prompt=prompt, **settings)["tokens"]
        assert (len(found), found) == (64, expected.tolist())
        if name == "mini":
            answer = chat(address)
            assert (answer.finish_reason, len(answer.message.content) > 200) == ("stop", True)
    shutil.rmtree(tmp_path / "out")


@needs_llama_cpp
@pytest.mark.parametrize("shape", ["horizon", "atom"])
def test_q8_0_of_the_published_shapes_runs_in_llama_cpp(cli, mini, tmp_path, shape):
    for part in (AtomForCausalLM(AtomConfig(**shape_config(shape))), mini[1]):
        part.save_pretrained(tmp_path / "model")
    cli("export", tmp_path / "model", tmp_path / "a.gguf", "--format", "gguf", "--quantize", "q8_0")
    with llama_cpp(tmp_path / "a.gguf") as address:
        answer = post(
            f"{address}/completion",
            prompt="Hi",
            n_predict=8,
            ignore_eos=True,
            grammar="root ::= [a-z ]+",
        )
    assert answer["tokens_predicted"] == 8


def test_each_precision_is_smaller_and_has_a_modelfile(cli, refusal, tmp_path):
    sizes = []
    for precision in ("f32", "f16", "bf16", "q8_0", "q4_0"):
        command = ("export", "atom-mini", tmp_path / f"{precision}.gguf", "--format", "gguf")
        cli(*command, "--quantize", precision)
        sizes.append(command[2].stat().st_size / 4_458_752)
    assert sizes == pytest.approx([4, 2, 2, 1.06, 0.68], abs=0.05)
    assert "already exists" in refusal(*command)
    assert (
        (tmp_path / "q4_0.Modelfile")
        .read_text()
        .startswith(
            'FROM ./q4_0.gguf\nTEMPLATE """### Instruction:\n{{ .Prompt }}\n### Story:\n"""\n'
        )
    )


def test_a_wrong_export_is_caught_and_leaves_nothing(refusal, tmp_path, monkeypatch):
    write = gguf_file.gguf.quantize
    monkeypatch.setattr(
        gguf_file.gguf, "quantize", lambda data, kind: write(data[::-1].copy(), kind)
    )
    assert "other logits" in refusal("export", PUBLISHED, tmp_path / "out", "--format", "gguf")
    assert not list(tmp_path.iterdir())


def test_a_tokenizer_that_llama_cpp_cannot_reproduce_is_refused(refusal, standard, tmp_path):
    tokenizer = atom_hf.load(standard)[1]
    tokenizer.backend_tokenizer.normalizer = normalizers.NFKC()
    tokenizer.save_pretrained(standard)
    assert "normalises" in refusal("export", standard, tmp_path / "out", "--format", "gguf")


READ = """
import sys, torch, transformers as hf
from safetensors.torch import save_file
sys.modules["atom_hf"] = None
folder, text, output = sys.argv[1:]
inputs = hf.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
logits = hf.AutoModelForCausalLM.from_pretrained(folder)(**inputs).logits
save_file({"ids": inputs["input_ids"], "logits": logits}, output)
print(hf.__version__)
"""


@pytest.mark.parametrize("major", ["4", "5"])
def test_both_major_versions_read_the_llama_export_alike(request, cli, standard, tmp_path, major):
    older = request.config.getoption("--transformers-4")
    if major == "4" and not older:
        pytest.skip("needs --transformers-4 FOLDER")
    model, tokenizer = atom_hf.load(standard)
    model.config.rope_parameters["rope_theta"] = 500.0
    end = [("<|endoftext|>", 0)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "$A <|endoftext|>", None, end
    )
    for part in (model, tokenizer):
        part.save_pretrained(standard)
    cli("export", standard, tmp_path / "out", "--format", "llama")
    env = {"PYTHONPATH": str(older)} if major == "4" else {}
    assert (
        python("-c", READ, tmp_path / "out", AWKWARD, tmp_path / "seen", env=env).stdout[0] == major
    )
    seen = load_file(tmp_path / "seen")
    assert seen["ids"].tolist() == [tokenizer.encode(AWKWARD, add_special_tokens=False)]
    assert (atom_hf.load(standard)[0](seen["ids"]).logits - seen["logits"]).abs().max() < 1e-4
    assert not list((tmp_path / "out").glob("*.py"))


def test_an_openai_client_gets_a_story_through_transformers_serve(cli, tmp_path):
    cli("export", "atom-mini", tmp_path / "out", "--format", "llama")
    program = Path(sys.executable).with_name("transformers")
    with serving(program, "serve", tmp_path / "out", "--host", "127.0.0.1") as address:
        answer = chat(address, str(tmp_path / "out"))
    assert (answer.finish_reason, len(answer.message.content) > 200) == ("stop", True)
