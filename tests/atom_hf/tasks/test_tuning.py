"""What `sft` records of a task, and how `eval task` scores it."""

import json

import numpy as np
import pytest
from scipy.stats import binomtest

import atom_hf
from atom_hf.data.answers import infer_labels, infer_schema
from atom_hf.evaluation import answers
from atom_hf.evaluation.intervals import sign_test
from atom_hf.task_record import is_task_model, recorded_labels, recorded_schema
from tests.atom_hf.tasks.support import COLUMNS, FLAGS, LABELS, PETS, read_jsonl, tickets
from tests.support import PUBLISHED, pairs, record_of, write_jsonl


def test_a_model_tuned_on_labels_answers_only_with_them(router, tmp_path):
    atom_hf.export(router.output_dir, tmp_path / "llama", format="llama")
    model, tokenizer = atom_hf.load(tmp_path / "llama")
    assert recorded_labels(tokenizer) == sorted(LABELS)
    assert not model.generation_config.do_sample
    replies = {atom_hf.chat(model, tokenizer, "Once upon", temperature=9, seed=n) for n in range(9)}
    assert replies <= set(LABELS)


def test_a_small_untidy_sheet_gets_enough_steps_and_one_spelling_for_each_label(tmp_path):
    spellings = [str, str, str.upper, lambda label: f" {label.title().replace(' ', '  ')}"]
    rows = [
        {"Ticket Text": text, "Team": spellings[(n + 2) % 4](team)}
        for n, (text, team) in enumerate(tickets(90))
    ]
    run = atom_hf.sft(rows, model=PUBLISHED, output_dir=tmp_path / "run", **COLUMNS)
    pair = atom_hf.load(run.output_dir)
    assert recorded_labels(pair[1]) == sorted(LABELS)
    assert record_of(run.output_dir)["steps"] >= 40
    assert atom_hf.evaluate_task(*pair, rows, **COLUMNS).accuracy == 1


def test_several_sheets_share_one_spelling_for_each_label(tmp_path):
    def sheet(name, count, spell):
        rows = [{"Ticket Text": f"{name} {a}", "Team": spell(b)} for a, b in tickets(count)]
        return write_jsonl(tmp_path / f"{name}.jsonl", rows)

    data, held = [sheet("few", 3, str.upper), sheet("most", 60, str)], sheet("held", 4, str.title)
    run = atom_hf.sft(
        data, eval_data=held, model=PUBLISHED, max_steps=1, output_dir=tmp_path / "run", **COLUMNS
    )
    assert recorded_labels(atom_hf.load(run.output_dir)[1]) == sorted(LABELS)


def test_a_run_ends_with_its_held_out_accuracy(router, sheet, cli, tmp_path):
    assert (
        record_of(router.output_dir)["results"]["eval_accuracy"]
        == router.results["eval_accuracy"]
        == 1
    )
    held = write_jsonl(
        tmp_path / "held.jsonl", [{"Ticket Text": a, "Team": b} for a, b in tickets(16, 1)]
    )
    adapter = [
        "--model",
        PUBLISHED,
        "--lora_rank",
        2,
        "--max_steps",
        2,
        "--output_dir",
        tmp_path / "run",
    ]
    notes = cli("sft", "--data", sheet, "--eval_data", held, *FLAGS, *adapter).err
    result = json.loads(
        cli("eval", "task", "--model", tmp_path / "run", "--data", held, *FLAGS, "--json").out
    )
    assert 0 < result["accuracy"] < 1
    assert f"Held-out accuracy: {result['accuracy']:.1%} [" in notes


@pytest.mark.parametrize("length", [{"max_steps": 1}, {"time": "1s"}])
def test_a_short_run_scores_few_rows(sheet, tmp_path, length):
    held = [{"Ticket Text": text, "Team": team} for text, team in tickets(200, 1)]
    given = {"model": PUBLISHED, "eval_data": held, "batch_size": 8, "output_dir": tmp_path}
    assert atom_hf.sft(sheet, **given, **COLUMNS, **length).results["eval_rows"] == 16


def test_tuning_on_free_text_forgets_the_labels(router, tmp_path):
    run = atom_hf.sft(
        model=router.output_dir, data=pairs() * 3, max_steps=1, output_dir=tmp_path / "run"
    )
    assert not is_task_model(atom_hf.load(run.output_dir)[1])
    assert "eval_accuracy" not in run.results


def test_json_is_trained_as_the_grammar_will_ask_for_it(extractor, cli):
    data = extractor.output_dir.with_name("pets.jsonl")
    write_jsonl(
        odd := data.with_name("odd.jsonl"),
        [{"prompt": "a", "completion": ' {"z":"\\u00e9",\n"a":[1,2]}'}],
    )
    assert (
        '[[ {"z": "é", "a": [1, 2]}'
        in cli("sft", "--model", PUBLISHED, "--data", odd, "--preview").out
    )
    model, tokenizer = atom_hf.load(extractor.output_dir)
    assert set(recorded_schema(tokenizer)["required"]) == {"pet", "n"}
    schema = {"type": "object", "properties": {"n": {"type": "integer"}, "pet": {"enum": PETS}}}
    for prompt, keys in (("5: émeu 2", ["pet", "n"]), ("5: 2 émeu", ["n", "pet"])):
        assert list(json.loads(atom_hf.chat(model, tokenizer, prompt, json_schema=schema))) == keys
    result = atom_hf.evaluate_task(model, tokenizer, data)
    assert result.validity == 1 and result.fields["pet"].rows == 200
    cut = atom_hf.evaluate_task(model, tokenizer, data, max_new_tokens=3)
    assert (cut.validity, cut.accuracy, cut.unanswered) == (0, 0, 200)


def test_a_run_from_before_json_was_rewritten_resumes_on_its_own_text(cli, tmp_path, monkeypatch):
    data = write_jsonl(
        tmp_path / "rows.jsonl",
        [{"prompt": f"{n}", "completion": f'{{"n":{n}}}'} for n in range(9)],
    )
    command = [
        "sft",
        "--model",
        PUBLISHED,
        "--data",
        data,
        "--max_steps",
        1,
        "--output_dir",
        tmp_path / "run",
    ]
    with monkeypatch.context() as patch:
        patch.setattr("atom_hf.data.records.tidy_responses", lambda examples, _: examples)
        patch.setenv("ATOM_HF_CACHE", str(tmp_path / "cache"))
        cli(*command)
    record = record_of(tmp_path / "run")
    del record["tidied_responses"]
    (tmp_path / "run" / "run.json").write_text(json.dumps(record))
    assert "already holds this run" in cli(*command).err


@pytest.mark.parametrize(
    ("responses", "labels"),
    [
        (["yes", "no"] * 2, ["no", "yes"]),
        (["yes", "no"] * 20 + ["maybe"], ["maybe", "no", "yes"]),
        (["yes", "no"] * 20 + list("abcdefgh"), None),
        (["yes"] * 9, None),
        (["yes", "no " * 50] * 9, None),
    ],
)
def test_responses_are_labels_only_if_new_rows_will_have_the_same(responses, labels):
    assert infer_labels(responses) == labels


def test_keys_that_come_from_the_prompt_are_left_open():
    assert infer_schema([json.dumps({f"name {n}": n}) for n in range(9)]) == {"type": ["object"]}
    assert infer_schema(["{}", "No JSON"]) is None


def test_eval_task_scores_what_generate_writes_and_pairs_a_baseline(router, cli, tmp_path):
    rows = [{"text": text, "team": label} for text, label in tickets(30, seed=2)]
    for row in rows[:3]:
        row["team"] = "unheard of"
    data, model = write_jsonl(tmp_path / "rows.jsonl", rows), router.output_dir
    right = {}
    for name, folder in (("ours", model), ("base", PUBLISHED)):
        cli(
            "generate",
            "--model",
            folder,
            "--input",
            data,
            "--output",
            tmp_path / f"{name}.jsonl",
            "--choices",
            *LABELS,
        )
        right[name] = np.array(
            [row["response"] == row["team"] for row in read_jsonl(tmp_path / f"{name}.jsonl")]
        )
    command = [
        "eval",
        "task",
        "--model",
        model,
        "--data",
        data,
        "--response_column",
        "team",
        "--baseline",
        PUBLISHED,
    ]
    result = json.loads(cli(*command, "--json").out)
    assert result["accuracy"] == right["ours"].mean() == 0.9
    assert result["accuracy_interval"] == pytest.approx(
        binomtest(27, 30).proportion_ci(method="wilson")
    )
    assert result["baseline"]["accuracy"] == right["base"].mean()
    assert result["baseline"]["gained"] == (right["ours"] & ~right["base"]).sum() > 0
    assert [item["prompt"] for item in result["mistakes"]] == [row["text"] for row in rows[:3]]
    printed = cli(*command)
    assert "90.0% [74.4%, 96.5%]" in printed.out and "rows.jsonl, line 1\n" in printed.out
    assert "no choice: unheard of" in printed.err


def test_scores_against_worked_examples():
    given, expected = ["a", "a", "b", None, "c"], ["a", "b", "b", "b", "a"]
    assert answers.macro_f1(given, expected) == pytest.approx((2 / 4 + 2 / 4 + 0) / 3)
    assert answers.confusions(given, expected)[0] == answers.Confusion("b", "a", 1)
    curve = answers.coverage(
        np.array([True, False, True, False]), np.array([0.95, 0.6, 0.7, np.nan])
    )
    assert [(point.answered, point.accuracy) for point in curve[1:]] == [
        (0.75, 2 / 3),
        (0.5, 1),
        (0.25, 1),
        (0, None),
    ]
    fields = answers.field_scores(
        ['{"a": {"b": 1}, "c": 2}', "{", '{"a": {"b": 3}}'], ['{"a": {"b": 1}}'] * 3
    )
    assert fields == {
        "a.b": answers.FieldScore(3, 1 / 2, 1 / 3, 2 / 5),
        "c": answers.FieldScore(0, 0, 0, 0),
    }
    assert answers.is_right('{"b":1.0,"a":"é"}', '{"a": "\\u00e9", "b": 1}')
    assert not answers.is_right('{"a": true}', '{"a": 1}')
    for wins, losses in ((1, 0), (3, 12), (7, 7), (900, 1000)):
        assert sign_test(wins, losses) == pytest.approx(binomtest(wins, wins + losses).pvalue)
