import json

import pytest

import atom_hf
from atom_hf.data.sources import Source
from atom_hf.training import cost
from atom_hf.training.recipe import make_config
from atom_hf.training.shapes import choose_shape
from tests.support import STORIES, write_jsonl


def size(tokens, **settings):
    """Of the shape for a hub data set with a budget of that many tokens, which is not read."""
    source = Source("someone/text", tokens=tokens)
    return choose_shape(make_config("pretrain", None, settings), [source]).layer_parameters


def test_the_shape_grows_with_the_time_as_far_as_the_text_allows(monkeypatch):
    monkeypatch.setattr(cost, "_operations_per_second", lambda config: 5e11)
    plenty = [size(10**9, time=time) for time in ("1m", "30m", "10h")]
    assert plenty[0] < plenty[1] < plenty[2]
    assert size(20_000, time="10h") == size(20_000, time="10m") < plenty[1]


def test_flags_give_any_size_and_the_recipe_repeats_it(cli, tmp_path):
    sizes = {
        "hidden_size": 48,
        "num_hidden_layers": 3,
        "num_key_value_heads": 1,
        "max_position_embeddings": 40,
    }
    flags = [word for name, value in sizes.items() for word in (f"--{name}", value)]
    data = write_jsonl(tmp_path / "a.jsonl", STORIES)
    cli("pretrain", "--data", data, *flags, "--max_steps", 1, "--output_dir", tmp_path / "run")
    cli(
        "pretrain", "--recipe", tmp_path / "run" / "recipe.yaml", "--output_dir", tmp_path / "again"
    )
    for name in ("run", "again"):
        config = json.loads((tmp_path / name / "config.json").read_text())
        assert config.items() >= (sizes | {"num_attention_heads": 3}).items()


def test_a_dry_run_prints_the_plan_and_writes_nothing(cli, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", STORIES)
    shown = cli("pretrain", "--data", data, "--dry_run", "--output_dir", tmp_path / "run").out
    assert all(
        word in shown for word in ("parameters", "steps of", "weight decay", "Expected", "GB")
    )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "atom-mini", "hidden_size": 64}, "shapes a new model"),
        ({"hidden_size": 64, "num_attention_heads": 3}, "not a valid shape"),
        ({"time": "10"}, "should have a unit"),
        ({"time": "1m", "max_steps": 3}, "Give one"),
        ({"time": "1m", "lr_scheduler_type": "cosine"}, "needs the warmup_stable_decay"),
    ],
)
def test_settings_that_cannot_hold_are_named(tmp_path, settings, message):
    with pytest.raises(atom_hf.AtomError, match=message):
        atom_hf.pretrain(STORIES, **settings, output_dir=tmp_path)


def test_a_small_text_gets_a_small_vocabulary_however_long_the_run():
    config = make_config("pretrain", None, {"max_tokens": 10**7})
    sizes = [
        choose_shape(config, [Source("someone/text", tokens=tokens)]).vocab_size
        for tokens in (300_000, 500_000, 10**8)
    ]
    assert sizes == [2048, 4096, 8192]
