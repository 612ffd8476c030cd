import json
import re
import shutil

import pytest
from huggingface_hub import ModelCard, constants

import atom_hf
from atom_hf import AtomError
from atom_hf.exporting import convert, export
from atom_hf.hub import card
from atom_hf.hub.licenses import check_license
from atom_hf.hub.upload import upload
from tests.support import (
    FORMAT_1,
    LAST_WEIGHTS,
    PUBLISHED,
    ROOT,
    STORIES,
    forked_python,
    pairs,
    record_of,
    write_jsonl,
)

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
    forked_python(ROOT / "hub_cards" / "upload.py", run, REPO, env=hub.env)
    sent = hub.repos[REPO]
    assert REPO in hub.private
    written = {*record_of(run)["files"], "README.md", "loss.png"}
    assert {file.name for file in sent.iterdir()} == written - {"trained_on.npz"}  # its hashes
    for text in (b"hf_secret", b"private-name", bytes(tmp_path), bytes(ROOT)):
        assert not any(text in file.read_bytes() for file in sent.iterdir())
    metadata = ModelCard.load(sent / "README.md").data
    assert (metadata.license, metadata.model_name) == ("mit", REPO)
    assert metadata.eval_results[0].metric_value == record_of(run)["results"]["eval_loss"]
    alone = "import sys, torch; sys.modules['atom_hf'] = None; torch.manual_seed(0)"
    printed = forked_python("-c", f"{alone}\n{snippet(sent)}", env=hub.env).stdout
    assert re.match(r"Your prompt\s*\S", printed)


def test_a_dry_run_lists_files_and_shows_the_card_with_no_request(cli, online, standard):
    shown = cli("upload", standard, REPO, "--dry_run").out
    assert "model.safetensors" in shown
    assert f'from_pretrained("{REPO}", trust_remote_code=True)' in shown
    assert online.requests == 0


def test_a_public_upload_warns_first_and_a_public_repo_needs_the_flag(
    cli, refusal, online, standard
):
    assert "recite" not in cli("upload", standard, REPO, "--dry_run").err
    assert "recite" in cli("upload", standard, REPO, "--public", "--dry_run").err
    printed = cli("upload", standard, REPO, "--public")
    assert (printed.out, "recite" in printed.err) == (f"{online.address}/{REPO}\n", True)
    assert "exists and is public" in refusal("upload", standard, REPO)
    assert atom_hf.load(online.repos[REPO])[0].config.hidden_size == 48


@pytest.mark.parametrize(
    ("path", "status", "advice"),
    [
        ("/api/validate-yaml", 400, "The hub refused it"),
        (f"/api/models/{REPO}/commit/main", 400, "The hub refused it"),
        (f"/api/models/{REPO}/commit/main", 403, "that the token may write"),
        (f"/api/models/{REPO}/commit/main", 503, "The hub is busy"),
    ],
)
def test_a_failed_upload_names_its_cause_and_removes_only_a_repo_that_it_made(
    online, standard, path, status, advice
):
    usual = online.RequestHandlerClass

    class Failing(usual):
        def do_POST(self):
            if self.path != path:
                return super().do_POST()
            self.rfile.read(int(self.headers["Content-Length"]))
            reason = {"errors": [{"message": "Its reason"}]}
            self.answer(status, json.dumps(reason).encode(), {"Content-Type": "application/json"})

        def do_DELETE(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            shutil.rmtree(online.repos.pop(f"{request['organization']}/{request['name']}"))
            self.reply({})

    for exists in (False, True):
        online.RequestHandlerClass = Failing
        with pytest.raises(AtomError, match=f"Its reason.*{advice}"):
            upload(standard, REPO)
        assert (REPO in online.repos) == exists
        online.RequestHandlerClass = usual
        assert "model.safetensors" in upload(standard, REPO).files
        (online.repos[REPO] / "README.md").unlink()  # or the next upload would send no card


def test_a_licence_that_the_hub_would_refuse_stops_even_a_dry_run(refusal, online, standard):
    check_license("cc-by-4.0")
    for name, nearest in {"CC BY 4.0": "cc-by-4.0", "MIT": "mit", "Apache 2": "apache-2.0"}.items():
        (standard / "README.md").write_text(f"---\nlicense: {name}\n---\n# Mine\n")
        for flags in (["--dry_run"], []):
            assert f"Did you mean {nearest}?" in refusal("upload", standard, REPO, *flags)
    assert online.requests == 0


def test_a_readme_with_only_a_licence_gets_the_card_and_keeps_the_licence(train, online, standard):
    stub = "---\r\nlicense: apache-2.0\r\n---\r\n"
    upload(standard, REPO)
    for folder in (standard, train()):
        (online.repos[REPO] / "README.md").write_text(stub)
        upload(folder, REPO)
        sent = ModelCard.load(online.repos[REPO] / "README.md")
        assert (sent.data.license, "## Use" in sent.text) == ("apache-2.0", True)
        assert card.is_replaceable(online.repos[REPO] / "README.md")
    (standard / "README.md").write_text(stub)
    local = ModelCard(upload(standard, REPO, dry_run=True).card)
    assert (local.data.license, "## Use" in local.text) == ("apache-2.0", True)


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
    requests = online.requests
    assert "merged.gguf" in upload(run, REPO, dry_run=True, base_model="someone/base").files
    assert online.requests == requests
    command = ("-m", "atom_hf", "upload", run, REPO, "--base_model", "someone/base")
    forked_python(*command, env=online.env)
    config = json.loads((online.repos[REPO] / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == "someone/base"
    assert forked_python("-c", snippet(online.repos[REPO]), env=online.env).stdout.strip()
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


def test_a_templates_text_stays_inside_its_fence():
    model, tokenizer = atom_hf.load(PUBLISHED)
    tokenizer.chat_template = "```\n# {{ '{{ repo }}' }} <script>"
    written = card.write_card(model, tokenizer, card.Run())
    assert "````text\n```\n# {{ repo }} <script>\n````" in written


def passages(text, length=5):
    words = re.findall(r"\w+", text.lower())
    return {tuple(words[start : start + length]) for start in range(len(words) - length + 1)}


def test_no_card_holds_a_passage_of_stories_that_the_model_knows_by_heart(cli, tmp_path):
    stories = [f"Once upon a time, {' '.join(story.split()[6:20])}" for story in STORIES[:6]]
    data, run = write_jsonl(tmp_path / "data.jsonl", [{"text": s} for s in stories]), tmp_path / "r"
    cli("pretrain", "--model", PUBLISHED, "--data", data, "--max_steps", 100, "--batch_size", 4,
        "--learning_rate", 0.01, *LAST_WEIGHTS,
        "--output_dir", run)  # fmt: skip
    data.unlink()
    private = set().union(*(passages(story.removeprefix("Once upon a time")) for story in stories))
    recited = atom_hf.generate_text(*atom_hf.load(run), "Once upon a time", temperature=0)
    assert passages(recited) & private
    folders = [
        run,
        convert(run, tmp_path / "copy").path,
        export(run, tmp_path / "llama", format="llama").path,
        export(run, tmp_path / "gguf").path,
    ]
    for folder in folders:
        cards = [(folder / "README.md").read_text(), upload(folder, REPO, dry_run=True).card]
        (folder / "README.md").unlink()
        cards.append(upload(folder, REPO, dry_run=True).card)
        assert not passages("".join(cards)) & private


@pytest.mark.parametrize("edit", ["", "My own words.\n"])
def test_the_sample_in_a_card_of_format_1_is_not_sent(tmp_path, edit):
    run = shutil.copytree(FORMAT_1 / "finished", tmp_path / "run")
    stored = (run / "README.md").read_text() + edit
    (run / "README.md").write_text(stored)
    sent = upload(run, REPO, dry_run=True).card
    assert ("wovyed" in stored, "wovyed" in sent, "## Sample" in sent) == (True, False, False)
    assert "## Results\n\nThe validation loss is **4.7423**" in sent
    assert (card.unedited_text(sent) is None, sent.endswith(edit)) == (bool(edit), True)
    assert (run / "README.md").read_text() == stored


def test_only_files_made_from_these_weights_are_sent(train, online, standard):
    run = train()
    export(run, run / "old.gguf")
    train("--overwrite", "--seed", 1)
    export(run, run / "new.gguf", quantize="q4_0")
    (run / "torn.gguf").write_bytes((run / "new.gguf").read_bytes()[:-900])
    shutil.copy(standard / "model.safetensors", run / "model-00001-of-00002.safetensors")
    upload(run, REPO)
    sent = {file.name for file in online.repos[REPO].iterdir()}
    assert sent - {*record_of(run)["files"], "README.md", "loss.png"} == {
        "new.gguf",
        "new.Modelfile",
    }
    assert (run / "old.gguf").exists()


def test_new_weights_do_not_join_the_gguf_of_old_ones_on_the_hub(train, online, tmp_path):
    upload(run := train(), REPO)
    upload(export(run, tmp_path / "gguf", quantize="q8_0").path, REPO)
    upload(run, REPO)
    before = (online.repos[REPO] / "model.safetensors").read_bytes()
    with pytest.raises(AtomError, match=f"delete-files {REPO} model.gguf"):
        upload(train("--overwrite", "--seed", 1), REPO)
    assert (online.repos[REPO] / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize("recipe", ["atom-sft", "horizon", "smollm2-tinystories"])
def test_the_recipes_cards_have_valid_metadata(recipe):
    metadata = ModelCard.load(ROOT / "hub_cards" / f"{recipe}.md").data
    source = (ROOT / "training" / "recipes" / f"{recipe}.yaml").read_text()
    assert all(name in source for name in [*metadata.datasets, metadata.base_model or ""])


def test_an_earlier_models_chat_template_does_not_stay_in_the_repo(online, standard):
    upload(standard, REPO)
    (online.repos[REPO] / "notes.txt").write_text("Mine")
    (standard / "chat_template.jinja").unlink()
    upload(standard, REPO)
    assert atom_hf.load(online.repos[REPO])[1].chat_template is None
    assert (online.repos[REPO] / "notes.txt").exists()


def test_a_model_that_asks_for_beam_search_is_sent_as_it_is(online, standard):
    (standard / "generation_config.json").write_text('{"num_beams": 2}')
    upload(standard, REPO)
    assert atom_hf.load(REPO)[0].generation_config.num_beams == 2
