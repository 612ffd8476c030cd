"""Loading from a hub that fails."""

from functools import partial

import peft
import pytest
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.utils import _http

import atom_hf
from atom_hf import AtomError
from atom_hf.exporting import export
from atom_hf.formats.tokenizer_files import load_tokenizer
from tests.stand_in_hub import COMMIT

BASE, ADAPTER = "someone/base", "someone/adapter"


@pytest.fixture
def served(online, standard, tmp_path, monkeypatch):
    """A model in two shards, and an adapter for it. The client retries without waiting."""
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)
    model = atom_hf.load(standard)[0]
    (standard / "model.safetensors").unlink()
    model.save_pretrained(standard, max_shard_size=2 * model.num_parameters() + 50_000)
    model.name_or_path = BASE
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=1, target_modules=["q_proj"]))
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    online.repos |= {BASE: standard, ADAPTER: tmp_path / "adapter"}
    return online


def assert_whole(loaded, tiny):
    (model, tokenizer), ids = loaded, torch.arange(9)[None]
    assert torch.equal(model(ids).logits, tiny[0](ids).logits)
    assert tokenizer.chat_template == tiny[1].chat_template
    assert model.generation_config.temperature == 0.7


@pytest.mark.parametrize("status", [429, 503])
def test_a_fault_on_any_file_is_named_and_leaves_no_copy_that_loads_in_part(served, tiny, status):
    assert_whole(atom_hf.load(ADAPTER), tiny)
    assert len(served.fetched) == 10
    listings = (f"{BASE}/revision/main", f"{BASE}/tree/{COMMIT}")
    for index, name in enumerate([*sorted(served.fetched), *listings]):
        load = partial(atom_hf.load, ADAPTER, cache_dir=served.home / str(index))
        for failing in (name, ""):  # and then everything fails, with the cache as that left it
            served.faults = {failing: status}
            with pytest.raises(AtomError, match=f"the hub answered {status}"):
                load()
        served.faults = {}
        assert_whole(load(), tiny)
    served.faults = {"": status}
    assert_whole(load(), tiny)


def test_a_copy_that_came_file_by_file_is_not_taken_for_whole(served):
    for name in ("config.json", "tokenizer.json"):
        hf_hub_download(BASE, name)
    served.faults = {"": 503}
    for load in (atom_hf.load, load_tokenizer, atom_hf.AtomForCausalLM.from_pretrained):
        with pytest.raises(AtomError, match="the hub answered 503"):
            load(BASE)


def test_a_cached_load_asks_once_a_repo_prints_nothing_and_keeps_the_repo_id(served, capfd):
    capfd.readouterr()
    atom_hf.load(ADAPTER)
    for source, requests in ((BASE, 1), (ADAPTER, 2)):
        served.requests = 0
        model, tokenizer = atom_hf.load(source)
        assert served.requests == requests
        assert model.name_or_path == model.config.name_or_path == tokenizer.name_or_path == BASE
    assert model.peft_config["default"].base_model_name_or_path == BASE
    assert capfd.readouterr() == ("", "")


def test_a_cached_export_locates_its_source_once(served, tmp_path):
    atom_hf.load(BASE)
    served.requests = 0
    export(BASE, tmp_path / "out", format="llama")
    assert served.requests == 1


def test_a_tokenizer_is_fetched_without_its_model(served):
    assert load_tokenizer(BASE).chat_template
    assert not [name for name in served.fetched if "safetensors" in name]
