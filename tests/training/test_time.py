"""`--time` and extending a run, on a clock that only the steps move."""

import pytest
import torch
import yaml
from transformers import TrainerCallback

import atom_hf
from atom_hf.training import checkpoints, progress
from atom_hf.training.checkpoints import Interrupted
from atom_hf.validation import seconds
from tests.support import PUBLISHED, STORIES, logged, pairs, record_of, weights
from tests.training.test_resuming import StopAfter

SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "sequence_length": 32, "batch_size": 4}
JOBS = {
    "pretrain": (atom_hf.pretrain, SMALL | {"data": STORIES[:12], "eval_steps": 10}),
    "sft": (atom_hf.sft, {"data": pairs(), "model": PUBLISHED, "batch_size": 1}),
}


class Ticks(TrainerCallback):
    def __init__(self, monkeypatch, step_seconds, later=None):
        self.now, self.step_seconds, self.later = 0.0, step_seconds, later or step_seconds
        monkeypatch.setattr(progress.Clock, "elapsed", lambda clock: clock.earlier + self.now)

    def on_step_begin(self, args, state, control, **unused):
        self.now += self.step_seconds if self.now < 25 else self.later


def assert_same_weights(first, second):
    torch.testing.assert_close(weights(first), weights(second), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("text", "value"), [("90s", 90), ("10m", 600), ("1h30m", 5400), ("1.5 H", 5400)]
)
def test_a_time_is_written_with_its_unit(text, value):
    assert seconds(text) == value


@pytest.mark.parametrize(
    ("job", "pace"), [("pretrain", (0.5, 1.5)), ("pretrain", (1, 0.5)), ("sft", (2, 2))], ids=str
)
def test_a_run_ends_on_time_and_its_recipe_repeats_it(tmp_path, monkeypatch, job, pace):
    (train, settings), ticks = JOBS[job], Ticks(monkeypatch, *pace)
    run = train(**settings, time="1m", callbacks=[ticks], output_dir=tmp_path / "timed")
    assert 54 <= ticks.now <= 60
    rates = logged(run.output_dir, "learning_rate")
    assert rates[-1] < 0.1 * max(rates) and max(rates) == rates[len(rates) // 6]
    assert rates[-len(rates) // 2 :] == sorted(rates[-len(rates) // 2 :], reverse=True)
    assert record_of(run.output_dir)["steps"] == len(rates)
    again = train(recipe=run.output_dir / "recipe.yaml", output_dir=tmp_path / "again")
    assert_same_weights(run.output_dir, again.output_dir)
    assert train(**settings, time="1m", output_dir=run.output_dir).sample is None


@pytest.mark.parametrize("stop_at", [5, 30], ids=["before the decay", "within it"])
def test_a_resumed_run_gets_the_time_that_is_left(tmp_path, monkeypatch, stop_at):
    settings = JOBS["pretrain"][1] | {"time": "1m", "output_dir": tmp_path}
    with pytest.raises(Interrupted):
        atom_hf.pretrain(**settings, callbacks=[Ticks(monkeypatch, 1), StopAfter(stop_at)])
    ticks = Ticks(monkeypatch, 1)
    atom_hf.pretrain(**settings, callbacks=[ticks])
    assert 54 <= stop_at + ticks.now <= 60
    assert len(logged(tmp_path)) == stop_at + ticks.now


@pytest.mark.parametrize("spent", [10, 45])
def test_a_start_that_takes_most_of_the_time_is_named(tmp_path, monkeypatch, capsys, spent):
    ticks = Ticks(monkeypatch, 5)
    ticks.now = spent
    atom_hf.pretrain(**JOBS["pretrain"][1], time="1m", callbacks=[ticks], output_dir=tmp_path)
    assert ("most of --time" in capsys.readouterr().err) == (spent > 30)


def test_time_that_cannot_help_is_not_used(tmp_path, capsys):
    run = atom_hf.pretrain(STORIES[:1], **SMALL, time="10h", output_dir=tmp_path)
    assert "cannot help" in capsys.readouterr().err
    assert run.history[-1]["epoch"] <= 40


@pytest.mark.parametrize("worth_keeping", [0, 999], ids=["from its checkpoint", "from the start"])
def test_an_extended_run_is_the_one_that_was_planned_that_long(
    tmp_path, monkeypatch, capsys, worth_keeping
):
    monkeypatch.setattr(checkpoints, "SECONDS_WORTH_KEEPING", worth_keeping)
    settings = JOBS["pretrain"][1]
    atom_hf.pretrain(**settings, max_steps=40, output_dir=tmp_path / "planned")
    atom_hf.pretrain(**settings, max_steps=20, output_dir=tmp_path / "run")
    short = weights(tmp_path / "run")
    with pytest.raises(Interrupted):
        atom_hf.pretrain(
            **settings, max_steps=40, callbacks=[StopAfter(15)], output_dir=tmp_path / "run"
        )
    assert ("Resuming from step 6." in capsys.readouterr().err) == (not worth_keeping)
    torch.testing.assert_close(weights(tmp_path / "run"), short)
    atom_hf.pretrain(**settings, max_steps=40, output_dir=tmp_path / "run")
    assert_same_weights(tmp_path / "run", tmp_path / "planned")
    assert logged(tmp_path / "run") == logged(tmp_path / "planned")
    with pytest.raises(atom_hf.AtomError, match="a different run"):
        atom_hf.pretrain(**settings, max_steps=30, output_dir=tmp_path / "run")


def test_more_time_keeps_the_planned_shape(tmp_path, monkeypatch):
    recipes = []
    for budget in ("20s", "1h"):
        ticks = Ticks(monkeypatch, seconds(budget) / 8)
        atom_hf.pretrain(STORIES, time=budget, callbacks=[ticks], output_dir=tmp_path)
        recipes.append(yaml.safe_load((tmp_path / "recipe.yaml").read_text()))
    assert record_of(tmp_path)["identity"]["time"] == 3600
    for name in ("hidden_size", "num_hidden_layers", "vocab_size", "batch_size"):
        assert recipes[0][name] == recipes[1][name]


def test_an_extension_that_does_worse_leaves_the_earlier_model(tmp_path, capsys):
    settings = JOBS["sft"][1] | {
        "learning_rate": 0.01,
        "eval_data": [{"prompt": "a", "completion": STORIES[30][40:120]}],
    }
    first = atom_hf.sft(**settings, max_steps=1, output_dir=tmp_path)
    before = weights(tmp_path)
    assert atom_hf.sft(**settings, max_steps=40, output_dir=tmp_path).results == first.results
    assert "the earlier model stays" in capsys.readouterr().err
    torch.testing.assert_close(weights(tmp_path), before)
