import json
import re

import pytest
from huggingface_hub import ModelCard, constants

import atom_hf
from atom_hf.hub import card
from tests.support import PUBLISHED, ROOT, pairs, python, record_of, write_jsonl

REPO = "someone/tales"


@pytest.fixture
def train(cli, tmp_path):
    data = write_jsonl(tmp_path / "private-name.jsonl", pairs())

    def run(*flags, model=PUBLISHED):
        cli("sft", "--model", model, "--data", data, "--max_steps", 2, "--save_steps", 2,
            "--hub_token", "hf_secret", "--output_dir", tmp_path / "run", *flags)  # fmt: skip
        return tmp_path / "run"

    return run


def snippet(folder):
    return re.search("```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]


def test_a_run_is_uploaded_without_its_secrets_and_its_snippet_runs_alone(train, hub, tmp_path):
    run = train("--license", "mit")
    for name in (".env", "optimizer.pt", "notes.py", "data.jsonl", "model.safetensors.bak"):
        (run / name).write_text("hf_secret")
    python(ROOT / "hub_cards" / "upload.py", run, REPO, env=hub.env)
    sent = hub.repos[REPO]
    assert REPO in hub.private
    assert {file.name for file in sent.iterdir()} == {
        *record_of(run)["files"],
        "README.md",
        "loss.png",
    }
    for text in (b"hf_secret", b"private-name", bytes(tmp_path), bytes(ROOT)):
        assert not any(text in file.read_bytes() for file in sent.iterdir())
    metadata = ModelCard.load(sent / "README.md").data
    assert (metadata.license, metadata.model_name) == ("mit", REPO)
    assert metadata.eval_results[0].metric_value == record_of(run)["results"]["eval_loss"]
    script = f"import sys; sys.modules['atom_hf'] = None\n{snippet(sent)}"
    assert len(python("-c", script, env=hub.env).stdout) > len("Once upon a time\n")


def test_a_dry_run_lists_files_and_shows_the_card_with_no_request(cli, online, standard):
    shown = cli("upload", standard, REPO, "--dry_run").out
    assert "model.safetensors" in shown
    assert f'from_pretrained("{REPO}", trust_remote_code=True)' in shown
    assert online.requests == 0


def test_a_public_repo_needs_the_flag_and_a_failed_upload_can_be_retried(
    cli, refusal, online, standard
):
    online.refuse_commits = True
    assert "run the same command again" in refusal("upload", standard, REPO, "--public")
    online.refuse_commits = False
    assert "exists and is public" in refusal("upload", standard, REPO)
    assert not list(online.repos[REPO].iterdir())
    cli("upload", standard, REPO, "--public")
    assert atom_hf.load(online.repos[REPO])[0].config.hidden_size == 48


def test_a_missing_or_wrong_token_is_named(refusal, online, standard, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    assert "that the token may write" in refusal("upload", standard, REPO)
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(online.home / "none"))
    assert "hf auth login" in refusal("upload", standard, REPO)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "sampling.py"])
def test_a_folder_that_would_not_load_is_not_sent(refusal, online, standard, name):
    (standard / name).unlink()
    assert name in refusal("upload", standard, REPO)
    assert online.requests == 0


def test_an_edited_card_survives_a_new_run_and_a_new_upload(cli, train, online):
    run = train()
    cli("upload", run, REPO)
    for file in (run / "README.md", online.repos[REPO] / "README.md"):
        edited = file.read_text().replace("## Use", "## How I use it")
        file.write_text(edited)
        if file.parent == run:
            assert (train("--overwrite", "--seed", 1) / "README.md").read_text() == edited
    assert "OWNER/NAME" not in cli("upload", run, REPO, "--dry_run").out
    (run / "README.md").unlink()
    for folder in (run, train("--overwrite")):  # with no card, and with a generated one
        cli("upload", folder, REPO)
        assert file.read_text() == edited


def test_an_adapter_is_sent_with_a_base_that_others_can_get(cli, refusal, train, online, standard):
    run = train("--lora_rank", 2, model=standard)
    cli("export", run, run / "merged.gguf", "--format", "gguf")
    assert "--base_model" in refusal("upload", run, REPO)
    cli("upload", standard, "someone/base")
    command = ("-m", "atom_hf", "upload", run, REPO, "--base_model", "someone/base")
    python(*command, env=online.env)
    config = json.loads((online.repos[REPO] / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == "someone/base"
    assert python("-c", snippet(online.repos[REPO]), env=online.env).stdout.startswith("Once upon")
    assert "another kind of model" in refusal("upload", standard, REPO)


@pytest.mark.parametrize(("form", "name"), [("gguf", "model.gguf"), ("llama", "model.safetensors")])
def test_an_export_is_sent_with_a_card(cli, online, tmp_path, form, name):
    cli("export", PUBLISHED, tmp_path / "out", "--format", form)
    cli("upload", tmp_path / "out", REPO)
    assert (online.repos[REPO] / name).read_bytes() == (tmp_path / "out" / name).read_bytes()
    assert "trust_remote_code" not in (online.repos[REPO] / "README.md").read_text()


@pytest.mark.parametrize("form", ["gguf", "llama", "convert"])
def test_a_copy_of_a_run_keeps_its_results_and_licence(cli, train, online, tmp_path, form):
    run, copy = train("--lora_rank", 2, "--license", "mit"), tmp_path / "copy"
    cli(*(("convert", run, copy) if form == "convert" else ("export", run, copy, "--format", form)))
    cli("upload", copy, REPO)
    sent = ModelCard.load(online.repos[REPO] / "README.md")
    assert f"{record_of(run)['results']['eval_loss']:.4f}" in sent.text
    assert sent.data.license == "mit"
    assert sent.data.library_name == ("gguf" if form == "gguf" else "transformers")
    assert ("trust_remote_code" in sent.text) == (form == "convert")
    assert (online.repos[REPO] / "loss.png").exists()


def test_a_gguf_file_added_to_a_models_repo_leaves_its_card(cli, train, online, tmp_path):
    cli("upload", run := train(), REPO)
    files = [online.repos[REPO] / name for name in ("README.md", "loss.png")]
    before = [file.read_bytes() for file in files]
    train("--overwrite", "--seed", 1)
    cli("export", run, tmp_path / "gguf", "--format", "gguf")
    cli("upload", tmp_path / "gguf", REPO)
    assert [file.read_bytes() for file in files] == before


@pytest.mark.parametrize(("name", "text"), [("run.json", "{"), ("recipe.yaml", "")])
def test_a_damaged_record_costs_an_export_only_its_card(cli, train, tmp_path, name, text):
    ((run := train()) / name).write_text(text)
    cli("export", run, tmp_path / "out", "--format", "llama")
    assert not (tmp_path / "out" / "README.md").exists()
    assert atom_hf.load(tmp_path / "out")[0].config.model_type == "llama"


def test_what_a_model_writes_stays_inside_its_fence(tiny, monkeypatch):
    monkeypatch.setattr(card, "generate_text", lambda *_, **__: "```\n# {{ repo }} <script>")
    assert "````text\n```\n# {{ repo }} <script>\n````" in card.write_card(*tiny, card.Run())


@pytest.mark.parametrize("recipe", ["atom-sft", "horizon", "smollm2-tinystories"])
def test_the_recipes_cards_have_valid_metadata(recipe):
    metadata = ModelCard.load(ROOT / "hub_cards" / f"{recipe}.md").data
    source = (ROOT / "training" / "recipes" / f"{recipe}.yaml").read_text()
    assert all(name in source for name in [*metadata.datasets, metadata.base_model or ""])
