import json
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, processors

from atom_hf import AtomError
from atom_hf.data.encoding import Encoder
from atom_hf.data.examples import read_examples
from atom_hf.data.records import Examples, read_records
from atom_hf.data.rows import Report
from atom_hf.data.sources import Source
from atom_hf.formats.tokenizer_files import wrap_tokenizer
from atom_hf.training.data.batches import collate
from tests.support import PUBLISHED, write_jsonl

END = "<|endoftext|>"
HEAD = "### Instruction:\nWrite a short story.\n"
RAW = f"""ing in the middle. The end.
Summary: A cut record.
{END}
Random sentence: It was red.
Features: Dialogue, Twist
Words: cat, hat{" "}
Story:{" "}

First line.{" "}

Second line.
Summary: A cat finds a hat.
{END}
Summary: Short.
Story: On the same line.
{END}
Words: no, story
Features: Twist
{END}
Story: It stops in the mid"""
PARSED = [
    [
        f"{HEAD}Words: cat, hat\nFeatures: Dialogue, Twist\nSummary: A cat finds a hat.\n"
        "Random sentence: It was red.\n### Story:\n",
        "First line.\n\nSecond line.",
    ],
    [f"{HEAD}Summary: Short.\n### Story:\n", "On the same line."],
]


def read(path, **options):
    report = Report()
    return list(read_examples(Source.parse(path, **options).locate(), report)), report


def examples(path, **options):
    found, report = read(path, **options)
    return [example.texts for example in found], report.counts


def first_record(path, tokenizer):
    source = Source.parse(path).locate()
    return next(read_records(source, Encoder(tokenizer), Examples(10_000), Report()))


def stretches(path, tokenizer):
    """The first example's ids, as the collator labels them: untrained, trained, and so on."""
    record = first_record(path, tokenizer)
    batch = collate([{"input_ids": record.ids, "trained": record.trained}])
    pairs = zip(batch["input_ids"][0].tolist(), batch["labels"][0].tolist(), strict=True)
    return [[i for i, _ in run] for _, run in groupby(pairs, lambda pair: pair[1] == pair[0])]


@pytest.fixture(scope="module", params=["plain", "adds a space and an end token"])
def tokenizer(request):
    backend = Tokenizer.from_file(str(PUBLISHED / "tokenizer.json"))
    if request.param != "plain":
        backend.pre_tokenizer.add_prefix_space = True
        backend.post_processor = processors.TemplateProcessing(f"$A {END}", None, [(END, 0)])
    wrapped = wrap_tokenizer(backend)
    wrapped.pad_token = END
    return wrapped


def test_raw_records_fill_the_template_and_a_late_summary_goes_into_the_prompt(tmp_path):
    (tmp_path / "raw.txt").write_text(RAW)
    assert examples(tmp_path / "raw.txt") == (PARSED, {"broken": 3})


@pytest.mark.parametrize("split_at", ["\n", END])
def test_raw_text_in_rows_of_lines_or_of_records(tmp_path, split_at):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"text": part} for part in RAW.split(split_at)])
    assert examples(path) == (PARSED, {"broken": 3})


def test_the_real_records_all_parse(real_data):
    found, counts = examples(real_data / "instruct-records.txt")
    assert (len(found), counts) == (71, {})
    labels = ("Summary", "Words", "Features", "Random sentence")
    assert [sum(f"\n{name}: " in prompt for prompt, _ in found) for name in labels] == [
        71,
        47,
        35,
        19,
    ]
    assert not any(f"{name}:" in story for _, story in found for name in labels)
    assert examples(real_data / "instruct-cut-edges.txt")[1] == {"broken": 2}


def test_each_kind_of_row(tmp_path):
    rows = [
        {"prompt": "2+2=", "completion": " 4"},
        {"instruction": "Add.", "input": "2 2", "output": 4},
        {"instruction": "Greet.", "input": None, "output": "Hi."},
        {"words": "a;b", "story": "Text.\nSummary: Late."},
        {"prompt": "No answer", "completion": " "},
        {"messages": [{"role": "user", "content": "Alone"}]},
    ]
    assert examples(write_jsonl(tmp_path / "a.jsonl", rows)) == (
        [
            ["2+2=", " 4"],
            ["Add.\n\n2 2", "4"],
            ["Greet.", "Hi."],
            [f"{HEAD}Words: a, b\nSummary: Late.\n### Story:\n", "Text."],
        ],
        {"broken": 2},
    )


MARKERS = st.sampled_from([END, "### Story:\n", "### Response:\n", "### Instruction:\n", " ", "\n"])
ANY_TEXT = (
    st.lists(MARKERS | st.text(max_size=8), min_size=1, max_size=5)
    .map("".join)
    .filter(lambda text: text.strip() and "\r\n" not in text)
)


@given(prompt=ANY_TEXT, response=ANY_TEXT, kind=st.integers(0, 3))
def test_labels_are_exactly_the_response_and_its_end(tmp_path, tokenizer, prompt, response, kind):
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
    row = [
        {"prompt": prompt, "completion": response},
        {"instruction": prompt, "output": response},
        {"messages": turns},
        {"summary": prompt, "story": response},
    ][kind]
    before, trained = stretches(write_jsonl(tmp_path / "a.jsonl", [row]), tokenizer)
    assert tokenizer.decode(trained[:-1]) == (response.strip() if "story" in row else response)
    assert trained.index(tokenizer.eos_token_id) == len(trained) - 1
    if "prompt" in row:
        assert before == tokenizer.encode(prompt, add_special_tokens=False)
    else:
        assert tokenizer.eos_token_id not in before


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


ASKED, ANSWERED = turn("user", "Rain?"), turn("assistant", "No.")
BRIEF = turn("system", "Be brief.")
SHAREGPT = [
    {"from": "system", "value": "Be brief."},
    {"from": "human", "value": "Rain?"},
    {"from": "gpt", "value": "No."},
]


@pytest.mark.parametrize(
    ("row", "messages", "trained"),
    [
        ({"conversations": SHAREGPT}, [BRIEF, ASKED, ANSWERED], (2,)),
        ({"conversations": json.dumps(SHAREGPT)}, [BRIEF, ASKED, ANSWERED], (2,)),
        ({"Question": "Rain?", "Answer": "No."}, [ASKED, ANSWERED], (1,)),
        ({"prompt": [ASKED], "completion": [ANSWERED]}, [ASKED, ANSWERED], (1,)),
        (
            {
                "system_prompt": "Be brief.",
                "history": [["Rain?", "No."]],
                "instruction": "Rain?",
                "output": "No.",
            },
            [BRIEF, ASKED, ANSWERED, ASKED, ANSWERED],
            (2, 4),
        ),
        (
            {"messages": [ASKED, turn("assistant", "Yes.", weight=0), ASKED, ANSWERED, ASKED]},
            [ASKED, turn("assistant", "Yes.", weight=0), ASKED, ANSWERED],
            (3,),
        ),
        (
            {"messages": [turn("user", [{"type": "text", "text": "Rain?"}]), turn("assistant", 0)]},
            [ASKED, turn("assistant", "0")],
            (1,),
        ),
        (
            {"input": "Rain?", "output": {"météo": False}},
            [ASKED, turn("assistant", '{"météo": false}')],
            (1,),
        ),
    ],
)
def test_conversations_as_other_tools_write_them(tmp_path, row, messages, trained):
    (example,), _ = read(write_jsonl(tmp_path / "a.jsonl", [row]))
    assert (example.messages, example.trained) == (messages, trained)


@pytest.mark.parametrize("mark", [{"label": False}, {"weight": 0}, {"label": "FALSE"}])
def test_a_row_that_is_marked_wrong_is_not_trained(tmp_path, mark):
    rows = [{"prompt": "1+1=", "completion": "3"} | mark, {"prompt": "1+1=", "completion": "2"}]
    found = examples(write_jsonl(tmp_path / "a.jsonl", rows))
    assert found == ([["1+1=", "2"]], {"marked wrong": 1})


def test_a_space_after_each_delimiter_is_not_trained(tmp_path):
    (tmp_path / "a.csv").write_text('question, answer\nHot?, "Yes, very."\nCold?, No.\n')
    assert examples(tmp_path / "a.csv")[0] == [["Hot?", "Yes, very."], ["Cold?", "No."]]


def test_a_weight_or_label_of_a_mapped_sheet_drops_no_row(tmp_path):
    (tmp_path / "a.csv").write_text("Item,Blurb,Weight,Label\nE-book,Weighs nothing.,0,false\n")
    found, _ = read(tmp_path / "a.csv", prompt_column=["item"], response_column="blurb")
    assert found[0].texts == ["E-book", "Weighs nothing."]


def test_flags_map_any_sheet_and_an_unused_column_is_named(tmp_path):
    (tmp_path / "a.csv").write_text("Subject,Mail body,Team,Agent\nHi,It broke.,repairs,7\n")
    found, report = read(
        tmp_path / "a.csv", prompt_column=["subject", "Mail body"], response_column="team"
    )
    assert found[0].texts == ["Hi\n\nIt broke.", "repairs"]
    assert "not using agent (see --prompt_column" in str(report)
    with pytest.raises(AtomError, match=r"subject, mail_body, team, agent.*--response_column"):
        read(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"left": "a", "right": "b"}, r"line 1 has no instruction columns \(found: left"),
        ({"prompt": "a", "story": "b"}, "line 1 has prompt beside story"),
        ({"messages": "hello"}, "line 1: messages must be a list"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "line 1 has the role robot"),
        ({"query": "a", "answer": "b", "reply": "c"}, "both answer and reply"),
        ({"messages": [turn("user", [{"type": "image_url"}])]}, "part of type image_url"),
    ],
)
def test_rows_of_the_wrong_shape_are_named(tmp_path, row, message):
    with pytest.raises(AtomError, match=message):
        examples(write_jsonl(tmp_path / "a.jsonl", [row]))


def test_no_part_of_a_prompt_or_story_is_lost_or_moved(tmp_path):
    rows = [
        {"system": "Be brief.", "instruction": "Who?", "context": "Tom ran.", "output": "Tom."},
        {"words": "['a' 'b']", "story": "He wrote:\nSummary: none.\nThen he slept."},
        {"instruction": " ", "output": "Nothing was asked."},
        {"text": "Story: He wrote:\nSummary: none.\nThen he slept."},
        {"prompt": "a", "completion": f"b{END}"},
    ]
    assert examples(write_jsonl(tmp_path / "a.jsonl", rows)) == (
        [
            ["Be brief.", "Who?\n\nTom ran.", "Tom."],
            [f"{HEAD}Words: a, b\n### Story:\n", rows[1]["story"]],
            ["a", f"b{END}"],
        ],
        {"broken": 2},
    )


def test_only_the_first_use_of_each_requested_word_is_weighted(tmp_path, tokenizer):
    row = {"words": ["hop", "cat", "absent"], "story": "Zoë's cat hopped. The cat can hop."}
    record = first_record(write_jsonl(tmp_path / "a.jsonl", [row]), tokenizer)
    weighted = [i for i, flag in zip(record.ids, record.trained, strict=True) if flag == 2]
    assert tokenizer.decode(weighted).split() in (["cat", "hopped"], ["cathopped"])
