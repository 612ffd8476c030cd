import json
import pickle
import re
import shutil
from itertools import compress
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
)

import atom_hf
from atom_hf import AtomConfig, AtomError, AtomForCausalLM
from atom_hf.training.shapes import PRESETS
from tests.support import PUBLISHED, forked_python, record_of

REFERENCE = PUBLISHED.with_name("published-logits.safetensors")


def edit_weights(folder, change):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def assert_matches_the_cards_code(model):
    reference = load_file(REFERENCE)
    with torch.no_grad():
        assert (model(reference["input_ids"]).logits - reference["logits"]).abs().max() < 1e-4


def test_the_published_layout_gives_the_cards_logits_and_text(tiny):
    model, tokenizer = tiny
    assert_matches_the_cards_code(model)
    assert_matches_the_cards_code(AtomForCausalLM.from_pretrained(PUBLISHED))
    notes = safe_open(REFERENCE, "pt").metadata()
    text = model.generate_text(tokenizer, notes["prompt"], temperature=0, max_new_tokens=50)
    assert text == notes["prompt"] + notes["greedy_50"]
    assert tokenizer.eos_token == "<|endoftext|>"
    assert AtomConfig.from_pretrained(PUBLISHED).hidden_size == 48


@pytest.mark.parametrize("keep_embedding", [True, False])
def test_the_tied_matrix_may_be_stored_as_the_head(published, keep_embedding):
    take = dict.get if keep_embedding else dict.pop
    edit_weights(published, lambda t: t.update({"head.weight": take(t, "emb.weight").clone()}))
    assert_matches_the_cards_code(atom_hf.load(published)[0])


@pytest.mark.parametrize(("shape", "count"), [("atom", 29_106_688), ("horizon", 10_059_840)])
def test_shapes_have_their_published_sizes(shape, count):
    with torch.device("meta"):
        assert AtomForCausalLM(AtomConfig(**PRESETS[shape].model_dump())).num_parameters() == count


def test_convert_writes_a_folder_for_the_auto_classes_and_stock_llama(cli, refusal, tmp_path):
    out = tmp_path / "out"
    cli("convert", PUBLISHED, out)
    assert_matches_the_cards_code(AutoModelForCausalLM.from_pretrained(out))
    config = LlamaConfig.from_json_file(out / "config.json")
    assert_matches_the_cards_code(LlamaForCausalLM.from_pretrained(out, config=config))
    assert isinstance(AutoModel.from_pretrained(out), atom_hf.AtomModel)
    assert "already exists" in refusal("convert", PUBLISHED, out)
    assert "does not exist" in refusal("convert", tmp_path / "nothing", tmp_path / "other")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_only_the_needed_files_are_downloaded(published, hub):
    for name in ("ckpt_best.pt", "train_state.pt", "last.safetensors", "sft_train_ids.npy"):
        (published / name).write_bytes(b"large")
    hub.repos["someone/Atom-1.0"] = published
    script = "import atom_hf; print(atom_hf.load('someone/Atom-1.0')[0].config.hidden_size)"
    assert forked_python("-c", script, env=hub.env).stdout == "48\n"
    assert hub.fetched == {"config.json", "model.safetensors", "tokenizer.json"}


@pytest.fixture(params=["published", "standard", "llama"])
def layout(request):
    """A folder, the name of one of its tensors, and the names of its tied pair."""
    if request.param == "published":
        names = "blocks.1.attn.qkv.weight", "emb.weight", "head.weight"
        return request.getfixturevalue("published"), *names
    folder = request.getfixturevalue("standard")
    if request.param == "llama":
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(
            json.dumps(config | {"model_type": "llama", "auto_map": {}})
        )
    return (
        folder,
        "model.layers.1.mlp.up_proj.weight",
        "model.embed_tokens.weight",
        "lm_head.weight",
    )


@pytest.mark.parametrize("fault", ["missing", "extra", "misshapen", "untied"])
def test_a_tensor_that_does_not_fit_is_named(layout, fault):
    folder, name, embedding, head = layout
    bias = name.replace("weight", "bias")
    change, named = {
        "missing": (lambda t: t.pop(name), name),
        "extra": (lambda t: t.update({bias: torch.zeros(3)}), bias),
        "misshapen": (lambda t: t.update({name: t[name][:-3].clone()}), name),
        "untied": (lambda t: t.update({head: t[embedding] + 1}), head),
    }[fault]
    edit_weights(folder, change)
    for load in (atom_hf.load, AtomForCausalLM.from_pretrained):
        with pytest.raises(AtomError, match=re.escape(named)):
            load(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_truncated_file_is_named(layout, name):
    file = layout[0] / name
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(AtomError, match=name):
        atom_hf.load(layout[0])


def test_a_pickle_is_never_run(layout, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (layout[0] / "model.safetensors").unlink()
    (layout[0] / "pytorch_model.bin").write_bytes(pickle.dumps(Touch()))
    with pytest.raises(AtomError, match="pickle"):
        atom_hf.load(layout[0])
    assert not (tmp_path / "ran").exists()


def test_a_tokenizer_larger_than_the_embedding_is_refused(layout, mini):
    mini[1].backend_tokenizer.save(str(layout[0] / "tokenizer.json"))
    with pytest.raises(AtomError, match=r"4,096 tokens.*384 rows"):
        atom_hf.load(layout[0])


def test_another_architecture_is_refused(standard):
    (standard / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(AtomError, match="gpt2"):
        atom_hf.load(standard)


def test_a_model_too_large_for_memory_is_refused_at_once(refusal, tmp_path, monkeypatch):
    shape = PRESETS["atom"].model_dump() | {"hidden_size": 2**16, "num_hidden_layers": 20}
    (tmp_path / "huge.json").write_text(json.dumps(shape))
    flags = ("--tokenizer", PUBLISHED, "--data", "atom-examples", "--output_dir", tmp_path / "run")
    assert "GB of memory" in refusal("pretrain", "--shape", tmp_path / "huge.json", *flags)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=10**7))
    assert "Loading 4,458,752 parameters needs" in refusal("generate")


@pytest.mark.parametrize(
    ("name", "counts", "recorded", "rendered"),
    [
        ("finished", {}, "raw", None),
        ("interrupted/checkpoint-2", {}, "raw", None),
        ("finished", {"completion": 1}, "prompt", "AB<|endoftext|>"),
        ("adapter", {"completion": 1}, "story", "### Instruction:\nA\n### Story:\nB<|endoftext|>"),
        (
            "interrupted-chat/checkpoint-2",
            {"story": 1},
            "chat",
            "### Instruction:\nA\n### Response:\nB<|endoftext|>",
        ),
    ],
)
def test_a_run_of_format_1_gets_the_prompt_format_that_it_trained(
    tmp_path, name, counts, recorded, rendered
):
    run = name.partition("/")[0]
    shutil.copytree(PUBLISHED.with_name("format-1") / run, tmp_path / run)
    record = record_of(tmp_path / run)
    record["data"][0]["counts"] |= counts
    record["data"].append({"role": "validation", "counts": {"chat": 1}})
    (tmp_path / run / "run.json").write_text(json.dumps(record))

    atom_hf.load(tmp_path / name)[1].save_pretrained(tmp_path / "saved")

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert tokenizer.init_kwargs["prompt_format"] == recorded
    if rendered is None:
        assert tokenizer.chat_template is None
        return
    turns = [{"role": "user", "content": "A"}, {"role": "assistant", "content": "B"}]
    encoded = tokenizer.apply_chat_template(turns, return_assistant_tokens_mask=True)
    assert tokenizer.decode(encoded["input_ids"]) == rendered
    reply = list(compress(encoded["input_ids"], encoded["assistant_masks"]))
    assert tokenizer.decode(reply) == "B<|endoftext|>"


def test_a_tokenizer_can_pad_and_the_embedding_has_no_frozen_row(standard):
    assert atom_hf.load()[1].init_kwargs["prompt_format"] == "story"
    assert AutoTokenizer.from_pretrained(standard).pad_token == "<|endoftext|>"
    assert atom_hf.load(standard)[0].get_input_embeddings().padding_idx is None
