"""Run folders of format 1 open, generate and resume as they did in the release that wrote them."""

import json
import shutil

import pytest

import atom_hf
from atom_hf.training.recipe import make_config
from tests.support import FORMAT_1, logged, record_of

RUNS, EXPECTED = (
    json.loads((FORMAT_1 / name).read_text()) for name in ("runs.json", "expected.json")
)
INTERRUPTED = [name for name in RUNS if name.startswith("interrupted")]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    folder = shutil.copytree(FORMAT_1, tmp_path / "stored")
    shutil.copytree(folder / "adapter" / "base", folder / "interrupted-adapter" / "base")
    monkeypatch.chdir(folder)
    return folder


def command(name):
    return [
        *RUNS[name].replace(" --moments bf16", "").split(),  # a flag that has gone
        "--batch_size",
        4,
        "--threads",
        1,
        "--bf16",
        "false",
        "--output_dir",
        name,
    ]


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_model_writes_the_text_that_it_did(stored, name):
    model, tokenizer = atom_hf.load(f"{name}/checkpoint-2" if name in INTERRUPTED else name)
    text = atom_hf.generate_text(model, tokenizer, "Once upon a", temperature=0, max_new_tokens=12)
    assert text == EXPECTED[name]["greedy"]


@pytest.mark.parametrize("name", INTERRUPTED)
def test_an_interrupted_run_resumes_on_the_split_that_it_began_with(cli, stored, name):
    assert "Resuming from step 2." in cli(*command(name)).err
    expected, results = EXPECTED[name], record_of(stored / name)["results"]
    assert logged(stored / name) == pytest.approx(expected["losses"], rel=1e-3)
    assert results["eval_tokens"] == expected["eval_tokens"]
    assert results["eval_loss"] == pytest.approx(expected["eval_loss"], rel=1e-3)
    assert atom_hf.generate_text(*atom_hf.load(name), "Once", max_new_tokens=2).startswith("Once")
    assert "already holds this run" in cli(*command(name)).err


@pytest.mark.parametrize("name", ["finished", "adapter"])
def test_a_finished_run_is_known_again_and_its_recipe_runs(cli, stored, name):
    assert "already holds this run" in cli(*command(name)).err
    task, _, _, _, data, *_ = RUNS[name].split()
    cli(task, "--recipe", f"{name}/recipe.yaml", "--data", data, "--output_dir", "again",
        *(["--shape", "shape.json"] if name == "finished" else []))  # fmt: skip
    assert len(logged(stored / "again")) == len(EXPECTED[name]["losses"])


def test_a_stored_recipe_that_names_bf16_moments_resumes_its_run(cli, stored):
    name = "interrupted-chat"
    assert "moments: bf16" in (stored / name / "recipe.yaml").read_text()
    inputs = ["--model", "finished", "--data", "chats.jsonl", "--output_dir", name]
    assert "Resuming from step 2." in cli("sft", "--recipe", f"{name}/recipe.yaml", *inputs).err


def test_a_stored_recipe_that_names_fsdp_or_liger_opens(stored):
    recipe = stored / "interrupted-chat" / "recipe.yaml"
    expected = make_config("sft", recipe, {})
    with recipe.open("a") as file:
        file.write("fsdp: full_shard\nuse_liger_kernel: true\nsave_on_each_node: true\n")
    assert make_config("sft", recipe, {}) == expected


def test_an_interrupted_run_keeps_its_batch_whatever_the_default_is(cli, stored):
    words = command("interrupted-chat")
    flag = words.index("--batch_size")
    assert "Resuming from step 2." in cli(*words[:flag], *words[flag + 2 :]).err
