import json
import math
from collections import Counter

import numpy as np
import pytest
import torch
import yaml
from scipy.stats import binomtest

from atom_hf.evaluation.adherence import score_stories
from atom_hf.evaluation.intervals import ratio_interval, share_interval
from atom_hf.stories.request import Request
from tests.support import PUBLISHED, STORIES, forked_python, record_of, write_jsonl


@pytest.fixture
def stories(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", [{"text": story} for story in STORIES[:6]])


@pytest.mark.parametrize("batch", [1, 7])
def test_perplexity_is_stock_llamas_with_the_last_partial_window(cli, tiny, stories, batch):
    model, tokenizer = tiny
    ids = torch.tensor([i for story in STORIES[:6] for i in [*tokenizer.encode(story), 0]])
    windows = ids.split(50)
    assert 1 < len(windows[-1]) < 50
    nats = sum(model(row[None], labels=row[None]).loss.item() * (len(row) - 1) for row in windows)
    size = sum(len(tokenizer.decode(row[1:], skip_special_tokens=True).encode()) for row in windows)
    flags = ("--model", PUBLISHED, "--data", stories, "--window", 50, "--batch_size", batch)
    found = json.loads(cli("eval", "perplexity", *flags, "--json").out)
    assert found["tokens"] == len(ids) - len(windows)
    assert found["perplexity"] == pytest.approx(math.exp(nats / found["tokens"]), rel=1e-5)
    assert found["bits_per_byte"] == pytest.approx(nats / math.log(2) / size, rel=1e-5)
    assert found["perplexity_interval"][0] < found["perplexity"] < found["perplexity_interval"][1]


def test_a_baseline_shows_the_gain_and_the_forgetting(cli, refusal, stories, tmp_path):
    other = write_jsonl(tmp_path / "b.jsonl", [{"text": f"{n} + 1 = {n + 1}"} for n in range(99)])
    flags = ("--data", other, "--max_steps", 30, "--output_dir", tmp_path / "run")
    assert "before," in cli("pretrain", "--model", PUBLISHED, *flags).err
    command = ("eval", "perplexity", "--model", tmp_path / "run", "--data", other, stories)
    gain, loss = json.loads(cli(*command, "--baseline", PUBLISHED, "--json").out)
    assert gain["change_interval"][1] < 0 < loss["change_interval"][0]
    assert loss["change"] == pytest.approx(loss["perplexity"] / loss["baseline"]["perplexity"] - 1)
    assert f"{loss['change']:+.1%} [" in cli(*command, "--baseline", PUBLISHED).out
    assert "tokenise the data differently" in refusal(*command, "--baseline", "atom-mini")
    assert "context, 64" in refusal(*command, "--window", 65)


def test_intervals_agree_with_the_textbook():
    for successes in (0, 7, 20):
        expected = binomtest(successes, 20).proportion_ci(method="wilson")
        assert share_interval(successes, 20) == pytest.approx(list(expected), abs=1e-6)
    values = np.random.default_rng(1).normal(size=400)
    normal = values.mean() + np.array([-1.96, 1.96]) * values.std() / 20
    assert ratio_interval(values, np.ones(400)) == pytest.approx(normal, abs=0.01)


def test_stories_are_scored_by_what_they_hold():
    requests = [Request(("cat", "hop"), ("Dialogue",), None, "It rained."), Request(("dog", "sun"))]
    texts = ['Cats hopped. "Hi!" It rained.', "a dog ran and ran a dog ran and lantle"]
    shares = {name: item.share for name, item in score_stories(requests, texts, Counter()).items()}
    assert shares == {
        "all words": 0.5,
        "each word": 0.75,
        "sentence": 1,
        "Dialogue": 1,
        "clean ending": 0.5,
        "invented words": 0.5,
        '"X and X"': 0.5,
        "repeated phrases": 1 / 9,
    }


@pytest.mark.usefixtures("mini_by_default")
def test_guided_stories_keep_to_every_request(cli, monkeypatch):
    monkeypatch.setattr("atom_hf.stories.writing.CANDIDATES", 3)  # which leaves more to the guide
    found = json.loads(cli("eval", "stories", "--stories", 6, "--json").out)
    assert found["guided"]["all words"]["share"] == found["guided"]["clean ending"]["share"] == 1
    assert sum(found["help"].values()) == found["unaided"]["all words"]["stories"] == 6
    assert "| all words" in cli("eval", "stories", "--stories", 1).out


# Its command, less the reading of its many built-in tasks and the list of installed packages.
LM_EVAL = """
import functools, runpy, torch.utils.collect_env as environment
from lm_eval.tasks import TaskManager

TaskManager.__init__ = functools.partialmethod(TaskManager.__init__, include_defaults=False)
environment.get_pretty_env_info = str
runpy.run_module("lm_eval", run_name="__main__")
"""


def test_lm_evaluation_harness_runs_on_a_saved_folder(mini_folder, tmp_path):
    rows = [
        {"start": "Once upon a", "endings": ["time", "spoon"], "answer": 0},
        {"start": "They lived happily ever", "endings": ["table", "after"], "answer": 1},
    ]
    task = {
        "task": "endings",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(write_jsonl(tmp_path / "a.jsonl", rows))}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "start",
        "doc_to_choice": "endings",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "endings.yaml").write_text(yaml.safe_dump(task))
    forked_python(
        *("-c", LM_EVAL, "--tasks", tmp_path / "endings.yaml", "--device", "cpu"),
        *("--model_args", f"pretrained={mini_folder},trust_remote_code=True"),
        *("--output_path", tmp_path / "out"),
        env={"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"},
    )
    results = json.loads(next((tmp_path / "out").rglob("results*.json")).read_text())
    assert results["results"]["endings"]["acc,none"] == 1


def test_a_sheet_is_scored_on_its_responses_as_training_validates(cli, tmp_path):
    (tmp_path / "a.csv").write_text("Ask;Say\nUp?;Down.\nHot?;Cold, I think.\n")
    (tmp_path / "b.csv").write_text("Ask;Say\nIn?;Out.\nDay?;Night, of course.\n")
    columns = ("--prompt_column", "ask", "--response_column", "say")
    cli("sft", "--model", PUBLISHED, "--data", tmp_path / "a.csv", *columns,
        "--eval_data", tmp_path / "b.csv", "--bf16", "false",
        "--output_dir", tmp_path / "run")  # fmt: skip
    flags = ("--model", tmp_path / "run", "--data", tmp_path / "b.csv", *columns, "--json")
    found, results = (
        json.loads(cli("eval", "perplexity", *flags).out),
        record_of(tmp_path / "run")["results"],
    )
    assert found["tokens"] == results["eval_tokens"]
    assert found["perplexity"] == pytest.approx(math.exp(results["eval_loss"]), rel=1e-4)
