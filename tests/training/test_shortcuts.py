"""Growing layers and the sampled softmax, in whole runs."""

import pytest
import torch
from transformers import TrainerCallback

import atom_hf
from atom_hf.training import cost
from atom_hf.training.checkpoints import Interrupted
from atom_hf.training.recipe import make_config
from tests.support import STORIES, logged
from tests.training.test_resuming import StopAfter
from tests.training.test_time import SMALL, Ticks, assert_same_weights

DEEP = SMALL | {"data": STORIES, "num_hidden_layers": 4, "sampled_softmax": 64, "batch_size": 2}


class Depths(TrainerCallback):
    """How many layers are not the identity, after each step."""

    def __init__(self):
        self.seen = []

    def on_step_end(self, args, state, control, model, **unused):
        self.seen.append(
            sum(bool(layer.mlp.down_proj.weight.any()) for layer in model.model.layers)
        )


def depths(folder, **settings):
    atom_hf.pretrain(**DEEP | settings, callbacks=[watch := Depths()], output_dir=folder)
    return watch.seen


def test_a_short_run_calls_every_layer_in_as_its_rate_falls(tmp_path):
    assert depths(tmp_path, max_steps=10) == [2] * 7 + [3] * 1 + [4] * 2


def test_a_long_run_has_every_layer_before_its_decay(tmp_path):
    seen = depths(tmp_path, max_steps=30, batch_size=60)
    assert seen[0] == 2 and seen[9] == 4


@pytest.mark.parametrize("setting", [{"grow_layers": False}, {"lr_scheduler_type": "constant"}])
def test_otherwise_every_layer_trains_from_the_start(tmp_path, setting):
    assert depths(tmp_path, max_steps=2, **setting) == [4, 4]


def test_a_resumed_run_and_a_timed_run_s_recipe_take_the_same_steps(tmp_path, monkeypatch):
    timed, again = tmp_path / "timed", tmp_path / "again"
    atom_hf.pretrain(**DEEP, time="1m", callbacks=[Ticks(monkeypatch, 2, 4)], output_dir=timed)
    with pytest.raises(Interrupted):
        atom_hf.pretrain(recipe=timed / "recipe.yaml", callbacks=[StopAfter(9)], output_dir=again)
    atom_hf.pretrain(recipe=timed / "recipe.yaml", output_dir=again)
    assert_same_weights(timed, again)


def test_validation_is_of_the_saved_model_and_the_whole_vocabulary(tmp_path):
    text = STORIES[-1][:25]
    settings = DEEP | {"eval_data": [text], "max_steps": 3, "bf16": False}
    run = atom_hf.pretrain(**settings, output_dir=tmp_path / "sampled")
    model, tokenizer = atom_hf.load(run.output_dir)
    ids = torch.tensor([[*tokenizer(text).input_ids, tokenizer.eos_token_id]])
    assert run.results["eval_loss"] == pytest.approx(model(ids, labels=ids).loss.item(), rel=1e-4)
    exact = atom_hf.pretrain(**settings | {"sampled_softmax": 0}, output_dir=tmp_path / "exact")
    assert logged(run.output_dir) != logged(exact.output_dir)
    assert logged(run.output_dir) == pytest.approx(logged(exact.output_dir), rel=0.05)


@pytest.mark.parametrize(
    ("settings", "vocab_size", "expected"),
    [
        ({}, 8192, (True, 1024)),
        ({}, 2048, (True, 0)),
        ({"model": "atom-mini", "grow_layers": True}, 8192, (None, None)),
        ({"optimizer": "adamw"}, 8192, (None, None)),
    ],
)
def test_only_muon_s_start_takes_shortcuts_by_default(settings, vocab_size, expected):
    config = make_config("pretrain", None, settings | {"use_cpu": True})
    config = cost.with_shortcuts(config, vocab_size)
    assert (config.grow_layers, config.sampled_softmax) == expected
