"""lm-evaluation-harness gives the same scores through the server as from the folder."""

import pytest
from lm_eval import evaluate
from lm_eval.api.task import ConfigurableTask
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI

from atom_hf.exporting import export_llama
from atom_hf.inference.loading import load_for_inference
from tests.atom_hf.server.support import running
from tests.support import STORIES, write_jsonl

CHOOSING = {
    "output_type": "multiple_choice",
    "doc_to_choice": "endings",
    "doc_to_target": "answer",
    "metric_list": [{"metric": "acc"}],
}
NEXT_WORD = {
    "output_type": "loglikelihood",
    "doc_to_target": " {{word}}",
    "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
}
WRITING = {
    "output_type": "generate_until",
    "doc_to_target": "word",
    "generation_kwargs": {"until": ["."], "do_sample": False, "max_gen_toks": 8},
    "metric_list": [{"metric": "exact_match"}],
}


def rows():
    for number, story in enumerate(STORIES[:12]):
        words = story.split()
        start, word = " ".join(words[: 3 + number]), words[3 + number]
        yield {"start": start, "word": word, "endings": [word, "the", "was"], "answer": 0}


def test_scores_through_the_server_equal_those_from_the_folder(mini_folder, tmp_path, monkeypatch):
    export_llama(mini_folder, folder := tmp_path / "llama", "f32")  # so transformers alone runs it
    (folder / "generation_config.json").write_text("{}")  # whose length would outrank the task's
    files = {"data_files": {"test": str(write_jsonl(tmp_path / "rows.jsonl", rows()))}}
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    shared = {"dataset_path": "json", "test_split": "test", "doc_to_text": "start"}
    shared["dataset_kwargs"] = files | {"cache_dir": str(tmp_path / "cache")}
    kinds = {"choosing": CHOOSING, "next_word": NEXT_WORD, "writing": WRITING}

    def scores(model):
        tasks = {n: ConfigurableTask(config=shared | k | {"task": n}) for n, k in kinds.items()}
        return evaluate(model, tasks, bootstrap_iters=0, log_samples=True)

    expected = scores(HFLM(str(folder), device="cpu", dtype="float32", batch_size=12))
    with running(load_for_inference(folder)) as server:
        settings = {"model": str(folder), "tokenizer_backend": "huggingface", "batch_size": 12}
        found = scores(LocalCompletionsAPI(f"{server.url}/completions", **settings))
    for name in kinds:
        ours, theirs = (
            {key: value for key, value in run["results"][name].items() if type(value) is not str}
            for run in (found, expected)
        )
        assert any(key.endswith(",none") for key in ours) and ours == pytest.approx(
            theirs, rel=1e-4
        )
    texts = [[row["resps"] for row in run["samples"]["writing"]] for run in (found, expected)]
    assert texts[0] == texts[1]
