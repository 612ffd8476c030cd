"""What Windows does otherwise, simulated. `.ci/wine` runs the main jobs on Windows's own Python."""

import errno
import io
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import atom_hf
from atom_hf.cli import main
from tests import windows_rules
from tests.atom_hf.formats.layouts import ATOM_CARD, save_as
from tests.support import PUBLISHED, ROOT, pairs, python

TEXT = "Voilà → 茶"  # which cp1252 cannot hold
TEMPLATE = "{% for m in messages %}{{ m.role }} →\n{{ m.content }}\n{% endfor %}assistant →\n"


@pytest.fixture
def windows(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("atom_hf.formats.foreign.MAPS_FILES", False, raising=False)
    if sys.platform == "linux":
        windows_rules.impose(monkeypatch)


@pytest.fixture
def piped(monkeypatch):
    """Runs `atom-hf` as a process's command, between pipes as Windows opens them."""

    def run(*words, typed, output=None):
        streams = {"stdin": io.BytesIO(typed), "stdout": output or io.BytesIO()}
        with monkeypatch.context() as patch:
            for name, stream in streams.items():
                text = io.TextIOWrapper(stream, "cp1252", "surrogateescape", newline="\r\n")
                patch.setattr(sys, name, text)
            patch.setattr(sys, "argv", ["atom-hf", *map(str, words)])
            main()
            return streams["stdout"].getvalue()

    return run


def test_gguf_is_exported_without_the_right_to_make_symlinks(windows, cli):
    cli("export", PUBLISHED, "exported", "--format", "gguf")
    assert Path("exported/model.gguf").read_bytes().startswith(b"GGUF")


def test_a_modelfile_has_no_carriage_return(standard, cli, tmp_path, monkeypatch):
    windows_rules.impose_on_text(monkeypatch)
    cli("export", standard, tmp_path / "exported", "--format", "gguf")
    assert b"\r" not in (tmp_path / "exported" / "Modelfile").read_bytes()


def test_a_saved_chat_template_keeps_its_bytes(windows):
    _, tokenizer = atom_hf.load(PUBLISHED)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained("saved")
    assert Path("saved/chat_template.jinja").read_bytes() == TEMPLATE.encode()


def test_piped_output_is_utf8_with_lf(piped):
    words = ("generate", TEXT, "--model", PUBLISHED, "--max_new_tokens", 1)
    printed = piped(*words, typed=b"")
    assert printed.startswith(TEXT.encode()) and printed.endswith(b"\n") and b"\r" not in printed


def test_piped_input_is_utf8_as_powershell_writes_it(piped):
    words = ("generate", "--model", PUBLISHED, "--max_new_tokens", 1)
    printed = piped(*words, typed=f"\ufeff{TEXT}\r\nTom\r\n".encode())
    assert printed.startswith(f"{TEXT}\nTom".encode())


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_piped_input_in_a_code_page_is_refused(piped, command):
    with pytest.raises(SystemExit, match="Standard input is not UTF-8"):
        piped(command, "--model", PUBLISHED, typed="thé\r\n".encode("cp1252"))


def test_a_reader_that_leaves_ends_the_command_quietly(piped, tmp_path):
    class ClosedPipe(io.FileIO):
        def write(self, data):
            if os.path.sameopenfile(self.fileno(), original.fileno()):
                raise OSError(errno.EINVAL, "Invalid argument")
            return super().write(data)

    with (tmp_path / "pipe").open("wb") as original, pytest.raises(SystemExit) as stop:
        output = io.BufferedWriter(ClosedPipe(original.name, "w"))
        piped("generate", "Tom", "--model", PUBLISHED, typed=b"", output=output)
    assert stop.value.code == 1


def test_a_checkout_without_symlinks_runs_its_own_code(tmp_path):
    skipped = shutil.ignore_patterns("__pycache__", "atom-mini")
    for name in ("atom_hf", "modeling", "training"):
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True, ignore=skipped)
    for link in [path for path in tmp_path.rglob("*") if path.is_symlink()]:
        target = link.readlink()
        link.unlink()
        link.write_text(str(target))  # as Git checks one out on Windows
    code = "import atom_hf.cli, atom_hf.training as t, atom_hf.modeling as m; print(t, m)"
    path = os.pathsep.join([str(tmp_path), sysconfig.get_path("purelib")])
    for flags in (["-S"], []):  # without and with any editable install of another checkout
        done = python(*flags, "-P", "-c", code, env={"PYTHONPATH": path})
        assert done.stdout.count(tmp_path.name) == 2


def test_git_checks_out_lf_where_it_would_make_crlf(tmp_path):
    if not shutil.which("git"):
        pytest.skip("needs git")
    shutil.copy(ROOT / ".gitattributes", tmp_path)
    (file := tmp_path / "chat_template.jinja").write_bytes(TEMPLATE.encode())
    for words in (["init"], ["add", "."], ["checkout-index", "--prefix=out/", file.name]):
        subprocess.run(["git", "-c", "core.autocrlf=true", *words], cwd=tmp_path, check=True)
    assert (tmp_path / "out" / file.name).read_bytes() == TEMPLATE.encode()


@pytest.mark.parametrize(("system", "programs"), [("win32", "Scripts"), ("darwin", "bin")])
def test_the_demo_and_the_tests_need_no_make(system, programs, tmp_path, monkeypatch):
    for name in ("make.py", "pyproject.toml", "constraints.txt", ".python-version"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / ".venv").mkdir()
    called = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(shutil, "which", lambda *unused, **options: "found")
    monkeypatch.setattr(subprocess, "call", lambda words: called.append(Path(words[0])))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system)
        make = runpy.run_path("make.py")["main"]
    for chore in ("demo", "test", "demo"):
        make(chore)
    assert {program.parent for program in called} == {tmp_path.resolve() / ".venv" / programs}
    assert " ".join(program.name for program in called) == (
        "pip accelerate python pip ruff ruff mypy lint-imports pytest accelerate python"
    )


def test_a_loaded_model_does_not_hold_its_files(windows, mini, tmp_path):
    folder = save_as(ATOM_CARD, *mini, tmp_path / "foreign")
    pair = atom_hf.load(folder)
    shutil.rmtree(folder)
    atom_hf.convert(pair, "converted")  # through a temporary folder, as is the next
    atom_hf.upload("converted", "you/model", dry_run=True)
    assert Path("converted/model.safetensors").exists()


def test_a_run_replaces_one_that_is_loaded_and_writes_utf8_with_lf(windows, standard):
    rows = [row | {"prompt": f"{TEXT} {index}"} for index, row in enumerate(pairs(4))]
    settings = {"model": standard, "data": rows, "output_dir": "茶", "save_steps": 1}
    atom_hf.sft(max_steps=1, **settings)
    model, tokenizer = atom_hf.load("茶")
    run = atom_hf.sft(max_steps=2, overwrite=True, learning_rate=1e-2, **settings)
    assert run.history[-1]["step"] == 2 and model.generate_text(tokenizer, "Tom", max_new_tokens=2)
    files = ("log.jsonl", "run.json", "recipe.yaml", "README.md")
    assert not [name for name in files if "\r" in Path("茶", name).read_bytes().decode()]
