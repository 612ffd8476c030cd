"""`datasets` reads the hub's address as it is imported, so these run in processes of their own."""

import pytest

from atom_hf import AtomError
from atom_hf.data import hub_datasets
from tests.stand_in_hub import COMMIT
from tests.support import STORIES, forked_python, record_of, write_jsonl

CARD = """---
configs:
- config_name: other
  data_files: [{split: train, path: c.jsonl}]
- config_name: small
  data_files: [{split: train, path: a.jsonl}, {split: dev, path: b.jsonl}]
---
"""


@pytest.fixture
def repo(tmp_path, hub):
    repo = hub.repos["someone/stories"] = tmp_path / "repo"
    repo.mkdir()
    (repo / "README.md").write_text(CARD)
    for name, texts in (("a", STORIES[:20]), ("b", STORIES[20:24]), ("c", STORIES[24:])):
        write_jsonl(repo / f"{name}.jsonl", [{"text": text} for text in texts])
    return "someone/stories"


def test_a_budget_streams_and_validation_takes_its_own_split(tmp_path, hub, repo, published):
    command = (
        *("-m", "atom_hf", "pretrain", "--model", published, "--max_tokens", 1000),
        *("--data", repo, "--eval_data", repo, "--dataset_config", "small", "--output_dir"),
    )
    forked_python(*command, tmp_path / "run", env=hub.env)
    train, validation = record_of(tmp_path / "run")["data"]
    assert (train["counts"]["tokens"], validation["counts"]["used"]) == (1000, 4)
    assert (train["source"]["revision"], train["source"]["streaming"]) == (COMMIT, True)
    assert "c.jsonl" not in hub.fetched
    offline = hub.env | {"HF_HUB_OFFLINE": "1"}
    assert "already holds this run" in forked_python(*command, tmp_path / "run", env=offline).stderr
    forked_python(*command, tmp_path / "new", env=offline)
    assert record_of(tmp_path / "new")["identity"] == record_of(tmp_path / "run")["identity"]


def test_a_busy_hub_is_asked_again_and_then_named(online, repo, monkeypatch):
    online.faults["/revision/busy"] = online.faults["/revision/down"] = 503
    monkeypatch.setattr(
        hub_datasets.time, "sleep", lambda _: online.faults.pop("/revision/busy", 0)
    )
    assert hub_datasets.commit_of(repo, "busy") == COMMIT
    with pytest.raises(AtomError, match=r"The hub is busy \(503\)"):
        hub_datasets.commit_of(repo, "down")
