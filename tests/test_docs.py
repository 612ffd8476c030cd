"""Runs the manual's commands and snippets at small scale, with stand-ins for the hub's models."""

import csv
import io
import re
import shlex

import nbformat
import pytest
from nbclient import NotebookClient

from atom_hf.exporting import export_llama
from tests.atom_hf.formats.layouts import ATOM_CARD, LAYOUTS, save_as
from tests.atom_hf.tasks.support import LABELS, tickets
from tests.support import RECORDS, ROOT, SMOLLM2, STORIES, write_jsonl

SMALLER = {"--max_tokens": "3000", "--time": "3s", "--stories": "2", "--vocab_size": "600"}
ELSEWHERE = ("playground", "serve", "roneneldan")  # servers with tests of their own, and hub data
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]


@pytest.fixture
def small_scale(mini_by_default, monkeypatch):
    monkeypatch.setattr("atom_hf.stories.writing.CANDIDATES", 3)


@pytest.fixture
def follow(cli, mini, mini_folder, online, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my-stories").mkdir()
    for index, story in enumerate(STORIES[4:]):
        (tmp_path / "my-stories" / f"{index}.txt").write_text(story)
    write_jsonl(tmp_path / "held-out.jsonl", [{"text": story} for story in STORIES[:4]])
    (tmp_path / "wiki.txt").write_text((ROOT / "LICENSE").read_text()[:6500])
    with (tmp_path / "my-examples.csv").open("w", encoding="utf-8-sig", newline="") as sheet:
        rows = [[", ".join(record["words"]), record["story"]] for record in RECORDS[:6]]
        csv.writer(sheet, delimiter=";").writerows([["Words", "Story"], *rows])
    for name, count in (("tickets.csv", 30), ("tickets-test.csv", 6), ("inbox.csv", 3)):
        with (tmp_path / name).open("w", newline="") as sheet:
            csv.writer(sheet).writerows([("text", "team"), *tickets(count, seed=count)])
    monkeypatch.setattr("sys.stdin", io.StringIO())  # for `chat`
    export_llama(mini_folder, tmp_path / "llama", "f32")
    stand_ins = {
        SMOLLM2: tmp_path / "llama",
        f"{SMOLLM2}-Instruct": tmp_path / "llama",
        "viknesh100/Atom-1.0-Instruct": save_as(ATOM_CARD, *mini, tmp_path / "atom"),
        "Nebulixlabs/Horizon-10M-Base": save_as(LAYOUTS["horizon-like"], *mini, tmp_path / "other"),
    }

    def run(page):
        names, printed = {}, []
        blocks = re.findall("```(sh|python)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
        for language, block in blocks:
            if language == "python":
                exec(block.replace(f"{SMOLLM2}-Instruct", "llama"), names)
                continue
            for program, *words in (
                shlex.split(line, comments=True) for line in block.splitlines()
            ):
                if program == "atom-hf" and not any(part in " ".join(words) for part in ELSEWHERE):
                    pairs = zip(["", *words], words, strict=False)
                    small = [SMALLER.get(flag) or stand_ins.get(word, word) for flag, word in pairs]
                    printed.append(cli(*small).out)
        return printed

    return run


@pytest.mark.usefixtures("small_scale")
def test_the_four_jobs(follow, online, tmp_path):
    printed = follow("docs/walkthroughs.md")
    assert "Macro F1" in printed[1] and printed[2].strip() in LABELS
    assert "response,response_probability" in (tmp_path / "routed.csv").read_text()
    assert (online.repos["you/my-stories-gguf"] / "model.gguf").exists()
    assert all(word in printed[-3].lower() for word in ("lantern", "brav", "river"))
    assert re.search(r"wiki\.txt .*[+-]\d+\.\d% \[", printed[-1])


@pytest.mark.usefixtures("small_scale")
def test_the_reference_pages(follow, online):
    for page in ("training", "python", "data", "generating", "stories", "evaluation", "publishing"):
        follow(f"docs/{page}.md")
    assert (online.repos["you/my-model"] / "model.safetensors").exists()


@pytest.mark.usefixtures("small_scale")
def test_the_page_on_tasks(follow, tmp_path):
    follow("docs/tasks.md")
    assert (tmp_path / "answered.csv").exists()


def test_the_readmes_story_is_what_its_command_prints(follow):
    quoted = re.findall("^> ?(.*)", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert follow("README.md")[0].split() == " ".join(quoted).split()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [heading.replace(" ", "-") for heading in headings]


def test_the_notebook_runs_in_a_real_kernel(tmp_path):
    notebook = nbformat.read(ROOT / "docs" / "notebook.ipynb", as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(re.search(r"^[!%]|argv|subprocess", cell.source, re.MULTILINE) for cell in cells)
    NotebookClient(notebook, timeout=300).execute(cwd=tmp_path)
    outputs = [output for cell in cells for output in cell.outputs]
    shown = {kind for output in outputs for kind in output.get("data", ())}
    assert shown >= {"image/png", "application/vnd.jupyter.widget-view+json"}
    printed = [output.text for output in outputs if output.get("name") == "stdout"]
    assert re.fullmatch(
        r"The owl found a \w+ by the \w+, and gave it to the \w+\.\n", "".join(printed)
    )
    assert "model.gguf" in cells[-1].outputs[-1].data["text/plain"]
