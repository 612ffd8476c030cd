"""A newcomer's mistakes end quickly, in a message that names the cause."""

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

import atom_hf
from atom_hf.data.encoding import Encoder
from tests.support import PUBLISHED, free_port, pairs, write_jsonl


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("generate Hi --max_new_token 5", "Did you mean --max_new_tokens?"),
        ("eval perplexity --data one.txt --windows 5", "Did you mean --window?"),
        ("generate --model someone/tlaes", "someone/tlaes is not a local"),
        ("generate --model .", "has no config.json"),
        ("pretrain --data stories.txt", "stories.txt does not exist"),
        ("pretrain --data empty.txt", "it is empty"),
        ("sft --data one.txt", "For plain text, use pretrain"),
        ("sft --recipe atom_sft", "one of atom-mini"),
        ("tokenizer --data one.txt --vocab_size 1B --output_dir out", "at most 1,000,000"),
    ],
)
def test_a_mistake_is_named(refusal, online, tmp_path, monkeypatch, command, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    (tmp_path / "one.txt").write_text("Tom had a cat.")
    assert message in refusal(*command.split())


def test_with_no_network_a_cached_model_loads_and_another_is_refused_without_retries(
    cli, refusal, online, standard, monkeypatch
):
    cli("upload", standard, "someone/tales")
    expected = cli("generate", "--model", "someone/tales", "--seed", 0).out
    closed = f"http://127.0.0.1:{free_port()}"
    files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(online.address, closed)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
    monkeypatch.setattr(constants, "ENDPOINT", closed)
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: pytest.fail("it waits to retry"))
    assert cli("generate", "--model", "someone/tales", "--seed", 0).out == expected
    assert "the hub is out of reach" in refusal("generate", "--model", "someone/other")
    with pytest.raises(atom_hf.AtomError, match="out of reach"):
        atom_hf.load("someone/tales", revision="other")


def test_a_huge_example_is_dropped_without_being_tokenised(cli, tmp_path, monkeypatch):
    rows = [*pairs()[:3], {"prompt": "a", "completion": "word " * 100_000}, *pairs()[3:]]
    seen, encode = [], Encoder.examples
    monkeypatch.setattr(Encoder, "examples", lambda *both: seen.extend(both[1]) or encode(*both))
    flags = ("--data", write_jsonl(tmp_path / "a.jsonl", rows), "--output_dir", tmp_path / "run")
    assert "dropped 1 too long" in cli("sft", "--model", PUBLISHED, "--max_steps", 1, *flags).err
    assert len(seen) == len(pairs())
