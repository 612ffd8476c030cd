"""Repeats are regularised, and the weights that do best on validation are the ones saved."""

import math
from collections import Counter

import numpy as np
import pytest
import torch

import atom_hf
from atom_hf.data.encoding import Encoder
from atom_hf.data.sources import Source
from atom_hf.training.data.augmentation import Epochs
from atom_hf.training.data.corpus import prepare
from tests.support import PUBLISHED, STORIES, logged, write_jsonl

OVERFIT = {"data": STORIES[:2], "eval_data": STORIES[2:6], "model": PUBLISHED, "bf16": False}
OVERFIT |= {"learning_rate": 0.01, "eval_steps": 4, "batch_size": 4}


def test_a_repeat_has_new_windows_and_noisy_inputs_but_the_same_targets(tmp_path, tiny):
    source = Source.parse(write_jsonl(tmp_path / "a.jsonl", STORIES)).locate()
    corpus = prepare([source], [], Encoder(tiny[1]), 32, False).train
    epochs, size = Epochs(corpus, seed=0, input_noise=0.1), len(corpus)
    first, fourth = ([epochs[epoch * size + n] for n in range(size)] for epoch in (0, 3))
    assert all("targets" not in row for row in first)
    inputs, targets = (
        np.concatenate([row[key] for row in fourth]) for key in ("input_ids", "targets")
    )
    assert np.mean(inputs != targets) == pytest.approx(0.1 * math.log2(4), abs=0.02)
    assert not {row["input_ids"].tobytes() for row in first} & {
        row["targets"].tobytes() for row in fourth
    }
    everything = Counter(corpus.sample(10**6).tolist())
    assert everything <= Counter(targets.tolist())


@pytest.mark.parametrize("lora_rank", [None, 8])
def test_the_best_weights_are_saved_unless_the_last_are_asked_for(tmp_path, lora_rank):
    for keep_best in (None, False):
        folder = tmp_path / str(keep_best)
        settings = OVERFIT | {"lora_rank": lora_rank, "load_best_model_at_end": keep_best}
        run = atom_hf.pretrain(**settings, max_steps=40, output_dir=folder)
        losses = logged(folder, "eval_loss")
        assert len(logged(folder)) == 40 and min(losses) < losses[-1] - 0.1
        assert run.results["eval_loss"] == (losses[-1] if keep_best is False else min(losses))
        model, tokenizer = atom_hf.load(folder)
        ids = torch.tensor(
            [[i for text in OVERFIT["eval_data"] for i in [*tokenizer.encode(text), 0]]]
        )
        windows = [ids[:, start : start + 64] for start in range(0, ids.shape[1] - 1, 63)]
        nats = sum(model(row, labels=row).loss.item() * (row.shape[1] - 1) for row in windows)
        assert nats / (ids.shape[1] - 1) == pytest.approx(run.results["eval_loss"], rel=1e-4)
        per_byte = nats / math.log(2) / len("".join(OVERFIT["eval_data"]).encode())
        assert per_byte == pytest.approx(run.results["eval_bits_per_byte"], rel=0.01)


def test_a_run_of_open_length_stops_when_it_only_gets_worse(tmp_path, capsys):
    settings = OVERFIT | {"batch_size": 1, "eval_steps": 2, "learning_rate": 0.02}
    run = atom_hf.pretrain(**settings, time="1h", output_dir=tmp_path)
    assert "only rises" in capsys.readouterr().err
    assert run.history[-1]["epoch"] < 4
    assert run.results["eval_loss"] == min(logged(tmp_path, "eval_loss"))


def test_a_sample_follows_each_validation_but_the_last(tmp_path, caplog):
    atom_hf.pretrain(**OVERFIT, max_steps=12, output_dir=tmp_path)
    assert sum(record.name.endswith(".samples") for record in caplog.records) == 2
