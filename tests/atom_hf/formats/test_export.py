import json
import os
import shutil
import sys
from pathlib import Path
from urllib.request import Request, urlopen

import openai
import pytest
import torch
from safetensors.torch import load_file
from tokenizers import normalizers, processors
from transformers import AutoTokenizer

import atom_hf
from atom_hf import AtomConfig, AtomError, AtomForCausalLM
from atom_hf.exporting import convert, export
from atom_hf.formats import gguf_file
from atom_hf.hub.upload import upload
from atom_hf.training.shapes import PRESETS
from tests.support import PUBLISHED, ROOT, SMOLLM2, forked_python, serving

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
def test_llama_cpp_gives_our_ids_and_greedy_tokens(request, cli, mini_folder, tmp_path, name):
    model, tokenizer = request.getfixturevalue(name)
    cli("export", mini_folder if name == "mini" else SMOLLM2, tmp_path / "out", "--format", "gguf")
    prompt = tokenizer.encode("Once upon a time")
    with llama_cpp(tmp_path / "out" / "model.gguf") as address:
        found = post(f"{address}/tokenize", content=AWKWARD, add_special=True)["tokens"]
        assert found == tokenizer.encode(AWKWARD)
        settings = {"temperature": 0, "n_predict": 64, "return_tokens": True}
        found = post(f"{address}/completion", prompt=prompt, **settings)["tokens"]
        with torch.no_grad():  # one pass gives torch's choice at every step
            expected = model(torch.tensor([prompt + found[:-1]])).logits[0, -64:].argmax(1)
        assert (len(found), found) == (64, expected.tolist())
        if name == "mini":
            answer = chat(address)
            assert (answer.finish_reason, len(answer.message.content) > 200) == ("stop", True)
    shutil.rmtree(tmp_path / "out")


@needs_llama_cpp
@pytest.mark.parametrize("shape", ["horizon", "atom"])
def test_q8_0_of_the_published_shapes_runs_in_llama_cpp(cli, mini, tmp_path, shape):
    for part in (AtomForCausalLM(AtomConfig(**PRESETS[shape].model_dump())), mini[1]):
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


def test_each_precision_is_smaller_and_has_a_modelfile(cli, refusal, mini_folder, tmp_path):
    sizes = []
    for precision in ("f32", "f16", "bf16", "q8_0", "q4_0"):
        command = ("export", mini_folder, tmp_path / f"{precision}.gguf", "--format", "gguf")
        cli(*command, "--quantize", precision)
        sizes.append(command[2].stat().st_size / 4_458_752)
    assert sizes == pytest.approx([4, 2, 2, 1.06, 0.68], abs=0.05)
    assert "already exists" in refusal(*command)
    assert (tmp_path / "q4_0.Modelfile").read_text().startswith("FROM ./q4_0.gguf\n")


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


@pytest.mark.parametrize("any_transformers", ["4.57.", "installed"], indirect=True)
def test_both_major_versions_read_the_llama_export_alike(any_transformers, cli, standard, tmp_path):
    version, env = any_transformers
    model, tokenizer = atom_hf.load(standard)
    model.config.rope_parameters["rope_theta"] = 500.0
    end = [("<|endoftext|>", 0)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "$A <|endoftext|>", None, end
    )
    for part in (model, tokenizer):
        part.save_pretrained(standard)
    cli("export", standard, tmp_path / "out", "--format", "llama")
    done = forked_python("-c", READ, tmp_path / "out", AWKWARD, tmp_path / "seen", env=env)
    assert done.stdout.startswith(version)
    seen = load_file(tmp_path / "seen")
    assert seen["ids"].tolist() == [tokenizer.encode(AWKWARD, add_special_tokens=False)]
    assert (atom_hf.load(standard)[0](seen["ids"]).logits - seen["logits"]).abs().max() < 1e-4
    assert not list((tmp_path / "out").glob("*.py"))


def test_an_openai_client_gets_a_story_through_transformers_serve(cli, mini_folder, tmp_path):
    cli("export", mini_folder, tmp_path / "out", "--format", "llama")
    program = Path(sys.executable).with_name("transformers")
    with serving(program, "serve", tmp_path / "out", "--host", "127.0.0.1") as address:
        answer = chat(address, str(tmp_path / "out"))
    assert (answer.finish_reason, len(answer.message.content) > 200) == ("stop", True)


@pytest.mark.parametrize("source", ["format 1", "bare"])
def test_trl_trains_the_llama_export_on_replies_only(tmp_path, source):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    model, tokenizer = atom_hf.load(PUBLISHED)
    stored = (ROOT / "tests/fixtures/format-1/finished/chat_template.jinja").read_text()
    tokenizer.chat_template = stored if source == "format 1" else None
    folder = export((model, tokenizer), tmp_path / "out", format="llama").path
    messages = [{"role": "user", "content": "Hi:"}, {"role": "assistant", "content": "A cat."}]
    settings = {"use_cpu": True, "bf16": False, "max_steps": 1, "save_strategy": "no"}
    trainer = SFTTrainer(
        str(folder),
        SFTConfig(tmp_path / "trl", assistant_only_loss=True, **settings),
        train_dataset=Dataset.from_list([{"messages": messages}]),
    )
    labels = next(iter(trainer.get_train_dataloader()))["labels"]
    assert tokenizer.decode(labels[labels >= 0]) == "A cat.<|endoftext|>"
    assert trainer.train().training_loss > 0


def test_a_base_model_is_published_without_the_story_template_that_it_never_saw(tmp_path):
    run = ROOT / "tests/fixtures/format-1/finished"
    assert "### Story" in (run / "chat_template.jinja").read_text()
    assert "chat_template.jinja" not in upload(run, "a/b", dry_run=True).files
    copies = [
        convert(run, tmp_path / "copy"),
        export(run, tmp_path / "llama", format="llama"),
        export(run, tmp_path / "gguf"),
    ]
    for copy in copies:
        files = [file for file in copy.files if file.suffix != ".py"]
        assert not any(b"### Story" in file.read_bytes() for file in files)
        assert "continues the text" in (copy.path / "README.md").read_text()
        (copy.path / "README.md").unlink()
        assert "continues the text" in upload(copy.path, "a/b", dry_run=True).card
    llama = AutoTokenizer.from_pretrained(tmp_path / "llama")
    assert llama.init_kwargs["prompt_format"] == "raw"
    assert llama.apply_chat_template(REQUEST, tokenize=False) == REQUEST[0]["content"]


def test_a_loaded_adapter_and_the_process_are_left_as_they_were(capsys, tmp_path):
    from peft import LoraConfig, get_peft_model

    model, tokenizer = atom_hf.load(PUBLISHED)
    lora = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = get_peft_model(model, lora).train()

    def state():
        weights = {name: (v.dtype, v.tolist()) for name, v in model.state_dict().items()}
        process = dict(os.environ), torch.get_rng_state().tolist()
        return weights, model.training, model.config.to_dict(), dict(tokenizer.init_kwargs), process

    before = state()
    copy = convert((model, tokenizer), str(tmp_path / "copy"))
    export((model, tokenizer), str(tmp_path / "llama"), format="llama", quantize="bf16")
    gguf = export((model, tokenizer), str(tmp_path / "a.gguf"), quantize="q8_0")
    sent = upload((model, tokenizer), "a/b", dry_run=True)
    assert state() == before
    assert capsys.readouterr().out == ""
    assert gguf.files == (tmp_path / "a.gguf", tmp_path / "a.Modelfile")
    assert sent.files.keys() == {"README.md", *(file.name for file in copy.files)}
    ids = torch.tensor([[5, 6, 7]])
    assert torch.allclose(atom_hf.load(copy.path)[0](ids).logits, model(ids).logits, atol=1e-4)


def test_a_wrong_argument_is_an_atom_error(tiny, tmp_path):
    (tmp_path / "file").touch()
    for message, call in {
        "llama, gguf": lambda: export(PUBLISHED, tmp_path / "out", format="onnx"),
        "q8_0, q4_0": lambda: export(PUBLISHED, tmp_path / "out", quantize="q4_k"),
        "bfloat16": lambda: convert(PUBLISHED, tmp_path / "out", dtype="int8"),
        "tokenizer. pair": lambda: convert(tiny[0], tmp_path / "out"),
        "file": lambda: convert(PUBLISHED, tmp_path / "file" / "out"),
    }.items():
        with pytest.raises(AtomError, match=message):
            call()
    assert [file.name for file in tmp_path.iterdir()] == ["file"]


def test_gguf_is_written_where_links_are_forbidden(monkeypatch, tmp_path):
    monkeypatch.delattr(os, "symlink")  # as for an ordinary Windows account
    assert export(PUBLISHED, tmp_path / "a.gguf").path.read_bytes()[:4] == b"GGUF"
