"""`generate --input`."""

import csv
import signal
import subprocess
import sys
import time

import pytest
from filelock import FileLock
from openpyxl import load_workbook

import atom_hf
from atom_hf.tasks import file_to_file
from tests.atom_hf.tasks.support import LABELS, read_jsonl, tickets
from tests.support import posix_only, write_jsonl


@pytest.fixture
def words(router, tmp_path):
    def command(rows, output="out.jsonl"):
        source = write_jsonl(tmp_path / "in.jsonl", rows) if isinstance(rows, list) else rows
        return [
            "generate",
            "--model",
            router.output_dir,
            "--input",
            source,
            "--output",
            tmp_path / output,
        ]

    return command


def test_rows_keep_their_columns_and_order_even_with_no_answer(words, cli, tmp_path):
    rows = [
        {"Row ID": n, "Text": text, "Extra": {"a": [n]}} for n, (text, _) in enumerate(tickets(300))
    ]
    rows[1]["Text"], rows[2]["Text"], rows[3]["Extra"] = " ", "long " * 99, "\ud83d"
    printed = cli(*words(rows))
    written = read_jsonl(tmp_path / "out.jsonl")
    assert [list(row.items())[:3] for row in written] == [list(row.items()) for row in rows]
    labels = [label for _, label in tickets(300)]
    assert [row["response"] for row in written] == [labels[0], None, None, *labels[3:]]
    assert "no prompt" in written[1]["response_error"] and "context" in written[2]["response_error"]
    assert "2 row(s) have no response" in printed.err and not printed.out
    assert sorted(file.name for file in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_a_threshold_adds_the_probability_that_classify_gives(words, router, cli, tmp_path):
    (lines := tmp_path / "in.txt").write_text("1 my tea\n\n?\n")
    sure, doubtful = atom_hf.classify(*atom_hf.load(router.output_dir), ["1 my tea", "?"])
    middle = (sure.probabilities["café"] + doubtful.probabilities[doubtful.label]) / 2
    cli(*words(lines), "--threshold", middle, "--probabilities")
    first, second = read_jsonl(tmp_path / "out.jsonl")
    assert (first["text"], first["response"], second["response"]) == ("1 my tea", "café", None)
    assert second["response_probabilities"] == pytest.approx(doubtful.probabilities, abs=1e-4)


def test_no_cell_of_a_sheet_is_a_formula(words, cli, tmp_path):
    cells = ["=1+1", "@SUM(A1)", "-2+3", "-5", "a\x01b"]
    (source := tmp_path / "in.csv").write_text(
        "\ufefftext,=note\n" + "".join(f"x,{cell}\n" for cell in cells)
    )
    for name in ("out.csv", "out.xlsx"):
        cli(*words(source, name), "--choices", "+cmd")
    header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header == ["\ufefftext", "'=note", "response"]
    assert [row[1] for row in rows] == ["'=1+1", "'@SUM(A1)", "'-2+3", "-5", "a\x01b"]
    assert {row[2] for row in rows} == {"'+cmd"}
    sheet = load_workbook(tmp_path / "out.xlsx").active
    assert [cell.value for cell in sheet["B"]][:5] == ["=note", *cells[:4]]
    assert {cell.data_type for row in sheet for cell in row} == {"s"}


@posix_only
def test_a_killed_job_goes_on_to_the_same_file(words, cli, refusal, tmp_path):
    rows, output = [{"text": text} for text, _ in tickets(400)], tmp_path / "out.jsonl"
    sampled = ["--raw", "--temperature", 2, "--seed", 1, "--max_new_tokens", 20]
    command = [sys.executable, "-m", "atom_hf", *map(str, words(rows) + sampled)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (output.exists() and output.stat().st_size > 500):
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    output.write_bytes(output.read_bytes()[:-9])  # as if in the middle of a row
    assert "another input, model or settings" in refusal(*words(rows))
    assert "Resuming after row" in cli(*words(rows), *sampled).err
    cli(*words(rows, "whole.jsonl"), *sampled)
    assert output.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


def test_a_sheet_appears_only_when_it_is_whole(words, cli, tmp_path, monkeypatch):
    rows = [{"text": text} for text, _ in tickets(9)]
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(
            file_to_file, "write_sheet", lambda *unused: signal.raise_signal(signal.SIGINT)
        )
        cli(*words(rows, "out.tsv"))
    assert not (tmp_path / "out.tsv").exists()
    assert "Resuming after row 9" in cli(*words(rows, "out.tsv")).err
    written = csv.DictReader((tmp_path / "out.tsv").read_text().splitlines(), delimiter="\t")
    assert [row["response"] for row in written] == [label for _, label in tickets(9)]


def test_nothing_is_overwritten(words, cli, refusal, tmp_path):
    rows = [{"text": "1 my tea", "Response": "mine"}]
    assert "--output_column" in refusal(*words(rows))
    assert "already exists" in refusal(*words(rows, "in.jsonl"), "--output_column", "guess")
    with FileLock(tmp_path / ".out.jsonl.lock"):
        assert "Another process" in refusal(*words(rows), "--output_column", "guess")
    cli(*words(rows), "--output_column", "guess")
    assert read_jsonl(tmp_path / "out.jsonl") == [rows[0] | {"guess": "café"}]


def test_a_conversation_is_answered_and_a_missing_column_is_named(words, cli, refusal, tmp_path):
    assert "found: body" in refusal(*words([{"body": "1 my tea"}]))
    assert "No row got a response" in refusal(*words([{"text": ""}]))
    assert "must end in" in refusal(*words([{"text": "a"}], "out.txt"))
    turns = [{"from": "human", "value": "1 my card"}, {"from": "gpt", "value": "?"}]
    cli(*words([{"conversations": turns}]))
    assert read_jsonl(tmp_path / "out.jsonl")[0]["response"] == LABELS[0]
