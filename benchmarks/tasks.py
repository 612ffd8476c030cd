"""Banking77 and SNIPS: accuracy beside TF-IDF, training time beside TRL, and labelling speed.

    python -m benchmarks.tasks DATA                        # hours, and scores the test files
    python -m benchmarks.tasks DATA --rows 2000 --only banking77 --set learning_rate=3e-4

With `--rows`, it trains on that many rows of a training file and scores others of the same file,
so settings can be tried without a look at the test files.
"""

import argparse
import csv
import json
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaForCausalLM

import atom_hf
from atom_hf.evaluation.intervals import share_interval
from atom_hf.inference.loading import load_for_inference
from atom_hf.prompt_formats import SEPARATOR
from atom_hf.tasks.prompting import as_messages
from atom_hf.tasks.responder import Responder
from benchmarks.contestants import SMOLLM2, STOCK_SETTINGS, Run, run, table

Rows = list[tuple[str, str]]  # prompts and responses
COLUMNS: dict[str, Any] = {"prompt_column": "text", "response_column": "category"}
# Short rows of like length in each batch, so that TRL computes little padding.
TRL_SETTINGS = STOCK_SETTINGS | {
    "learning_rate": 3e-4,
    "num_train_epochs": 3,
    "per_device_train_batch_size": 32,
    "train_sampling_strategy": "group_by_length",
    "gradient_checkpointing": False,
    "logging_steps": 50,
    "save_strategy": "epoch",
    "save_total_limit": 1,
    "save_only_model": True,
}
STOCK_BATCH_SIZES = (32, 128)


@dataclass(frozen=True)
class Bench:
    data: Path
    work: Path
    model: str
    rows: int | None
    settings: dict[str, str]  # for `atom-hf sft`

    def split(self, name: str, suffix: str) -> tuple[Path, Path]:
        """The files to train on and to score."""
        train, test = (self.data / f"{name}-{part}{suffix}" for part in ("train", "test"))
        if not self.rows:
            return train, test
        rows = read_rows(train)
        random.Random(0).shuffle(rows)
        parts = {"subset": rows[: self.rows], "validation": rows[-self.rows // 2 :]}
        train, test = (
            write_rows(self.work / f"{name}-{part}{suffix}", rows) for part, rows in parts.items()
        )
        return train, test

    def sft(self, name: str, model: str, data: Path, **flags: object) -> Run:
        columns = COLUMNS if data.suffix == ".csv" else {}
        flags = {"model": model, "data": data, **columns, **self.settings, **flags}
        return run(["-m", "atom_hf", "sft"], self.work / name, **flags)


def read_rows(path: Path) -> Rows:
    with path.open(encoding="utf-8", newline="") as file:
        rows = csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file)
        return [(prompt, response) for prompt, response in map(dict.values, rows)]


def write_rows(path: Path, rows: Rows) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([COLUMNS.values(), *rows])
        else:
            file.writelines(json.dumps({"prompt": a, "completion": b}) + "\n" for a, b in rows)
    return path


def accuracy(share: float, rows: int) -> str:
    low, high = share_interval(round(share * rows), rows)
    return f"{share:.1%} [{low:.1%}, {high:.1%}]"


def timed(work: Callable[[], list[str | None]], test: Rows) -> tuple[str, float]:
    """The accuracy of the answers that it gives, and its seconds."""
    began = time.perf_counter()
    answers = work()
    seconds = time.perf_counter() - began
    right = sum(answer == label for answer, (_, label) in zip(answers, test, strict=True))
    return accuracy(right / len(test), len(test)), seconds


def tf_idf(train: Rows, test: Rows) -> list[str | None]:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline, make_union

    features = make_union(
        TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True),
    )
    pipeline = make_pipeline(features, LogisticRegression(alpha=0.05, max_iter=1000))
    return list(pipeline.fit(*zip(*train, strict=True)).predict([text for text, _ in test]))


def banking77(bench: Bench) -> None:
    train, test = bench.split("banking77", ".csv")
    rows = read_rows(test)
    score, seconds = timed(lambda: tf_idf(read_rows(train), rows), rows)
    lines: list[list[object]] = [["TF-IDF, logistic regression", score, f"{seconds:,.0f}"]]
    for model in dict.fromkeys(["atom-mini", bench.model]):  # the last one stays for `labelling`
        done = bench.sft("banking77", model, train)
        lines.append([model, _banking_score(done.folder, test), f"{done.seconds:,.0f}"])
    table(["Banking77", "Accuracy", "Seconds to train"], lines)


def _banking_score(folder: Path, test: Path) -> str:
    model, tokenizer = load_for_inference(folder)
    result = atom_hf.evaluate_task(model, tokenizer, test, **COLUMNS)
    return accuracy(result.accuracy, result.rows)


def snips(bench: Bench) -> None:
    train, test = bench.split("snips", ".jsonl")
    done = bench.sft("snips", bench.model, train)
    schema = json.loads((bench.data / "snips-schema.json").read_text())
    lines: list[list[object]] = []
    for name, given in (("As recorded", None), ("snips-schema.json", schema)):
        result = atom_hf.evaluate_task(
            *load_for_inference(str(done.folder)), test, json_schema=given
        )
        score = accuracy(result.accuracy, result.rows)
        lines.append([name, score, f"{result.validity:.1%}", f"{done.seconds:,.0f}"])
    table(["SNIPS, schema", "Wholly right", "Valid JSON", "Seconds to train"], lines)


def training_time(bench: Bench) -> None:
    """Whole processes. TRL has the same format, and its model is held to the labels too."""
    train, test = bench.split("banking77", ".csv")
    train_pairs, test_pairs = (
        write_rows(
            bench.work / f"pairs-{path.stem}.jsonl",
            [(text.strip() + SEPARATOR, label) for text, label in read_rows(path)],
        )
        for path in (train, test)
    )
    base = bench.work / "base"
    if not base.exists():  # in float32, so that TRL loses no small updates
        atom_hf.export(bench.model, base, format="llama", quantize="f32")
    trl = run(
        ["-m", "benchmarks.peers.trl_sft"],
        bench.work / "trl",
        model=base,
        data=train_pairs,
        **TRL_SETTINGS,
    )
    labels = sorted({label for _, label in read_rows(train)})
    pair = atom_hf.load(next(trl.folder.glob("checkpoint-*")))
    pair[1].init_kwargs["prompt_format"] = "raw"
    result = atom_hf.evaluate_task(*pair, test_pairs, choices=labels)
    lines: list[list[object]] = [
        ["TRL, 3 epochs", accuracy(result.accuracy, result.rows), f"{trl.seconds:,.0f}", "1.00"]
    ]
    for epochs in (1, 2, 3):
        done = bench.sft("epochs", bench.model, train, num_train_epochs=epochs)
        times = f"{done.seconds:,.0f}", f"{done.seconds / trl.seconds:.2f}"
        lines.append([f"atom-hf, {epochs} epoch(s)", _banking_score(done.folder, test), *times])
    table(["Banking77", "Accuracy", "Seconds", "Of TRL's"], lines)


def labelling(bench: Bench) -> None:
    """With the model that `banking77` left, once it is loaded. Each starts with a cold cache."""
    folder = bench.work / "banking77"
    train, rows = map(read_rows, bench.split("banking77", ".csv"))
    labels = sorted({label for _, label in train})
    texts = [text.strip() for text, _ in rows]

    def ours(threshold: float | None) -> tuple[str, float]:
        responder = Responder(*load_for_inference(folder), choices=labels, threshold=threshold)
        list(responder.replies([responder.prompt(as_messages("To warm up"))]))
        prompts = (responder.prompt(as_messages(text)) for text in texts)
        return timed(lambda: [reply.text for reply in responder.replies(prompts)], rows)

    def stock(size: int) -> tuple[str, float]:
        label = _stock_labeller(folder, size)
        label(texts[:size])
        return timed(lambda: label(texts), rows)

    results = {f"transformers, bf16, {size} at once": stock(size) for size in STOCK_BATCH_SIZES}
    best = min(seconds for _, seconds in results.values())
    results |= {"atom-hf": ours(None), "atom-hf, with probabilities": ours(0)}
    table(
        [f"Labelling {len(rows):,} rows", "Accuracy", "Seconds", "Speed"],
        [
            [name, score, f"{seconds:.1f}", f"{best / seconds:.2f}x"]
            for name, (score, seconds) in results.items()
        ],
    )


def _stock_labeller(folder: Path, size: int) -> Callable[[list[str]], list[str | None]]:
    """Greedy `generate`, on batches of like length."""
    tokenizer = atom_hf.load(folder)[1]
    config = LlamaForCausalLM.config_class.from_json_file(folder / "config.json")
    model = LlamaForCausalLM.from_pretrained(folder, config=config, dtype=torch.bfloat16)

    def label(texts: list[str]) -> list[str | None]:
        order = sorted(set(texts), key=lambda text: len(tokenizer.encode(text)))
        answers: dict[str, str] = {}
        for batch in (order[start : start + size] for start in range(0, len(order), size)):
            inputs = tokenizer(
                [text + SEPARATOR for text in batch], padding=True, return_tensors="pt"
            )
            ids = model.generate(**inputs, do_sample=False, max_new_tokens=32, use_cache=True)
            new = ids[:, inputs["input_ids"].shape[1] :]
            answers |= zip(
                batch, tokenizer.batch_decode(new, skip_special_tokens=True), strict=True
            )
        return [answers[text] for text in texts]

    return label


PARTS = {"banking77": banking77, "labelling": labelling, "snips": snips, "training": training_time}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.tasks", usage=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the Banking77 and SNIPS files")
    parser.add_argument("--work", type=Path, default=Path("runs/benchmarks/tasks"))
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--rows", type=int, help="of a training file, to try settings on")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="for sft")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    settings = dict(word.split("=", 1) for word in options.set)
    for part in options.only:
        PARTS[part](Bench(options.data, options.work, options.model, options.rows, settings))
