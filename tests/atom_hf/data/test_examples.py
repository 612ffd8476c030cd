import copy
from collections import Counter
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, processors

from atom_hf import AtomError
from atom_hf.data.examples import read_examples
from atom_hf.data.sources import Source
from atom_hf.data.store import labelled_records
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
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def examples(path, tokenizer):
    counts = Counter()
    found = read_examples(Source(str(path)), tokenizer, counts)
    return [[segment.text for segment in example.segments] for example in found], counts


def stretches(path, tokenizer):
    """The first example's ids, as the collator labels them: untrained, trained, and so on."""
    record = next(labelled_records(Source(str(path)), tokenizer, 10_000, Counter()))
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


def test_raw_records_fill_the_template_and_a_late_summary_goes_into_the_prompt(tmp_path, tiny):
    (tmp_path / "raw.txt").write_text(RAW)
    assert examples(tmp_path / "raw.txt", tiny[1]) == (PARSED, {"broken": 3})


@pytest.mark.parametrize("split_at", ["\n", END])
def test_raw_text_in_rows_of_lines_or_of_records(tmp_path, tiny, split_at):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"text": part} for part in RAW.split(split_at)])
    assert examples(path, tiny[1]) == (PARSED, {"broken": 3})


def test_the_real_records_all_parse(real_data, tiny):
    found, counts = examples(real_data / "instruct-records.txt", tiny[1])
    assert (len(found), counts) == (71, {})
    labels = ("Summary", "Words", "Features", "Random sentence")
    assert [sum(f"\n{name}: " in prompt for prompt, _ in found) for name in labels] == [
        71,
        47,
        35,
        19,
    ]
    assert not any(f"{name}:" in story for _, story in found for name in labels)
    assert examples(real_data / "instruct-cut-edges.txt", tiny[1])[1] == {"broken": 2}


def test_each_kind_of_row(tmp_path, tiny):
    rows = [
        {"prompt": "2+2=", "completion": " 4"},
        {"instruction": "Add.", "input": "2 2", "output": 4},
        {"instruction": "Greet.", "input": None, "output": "Hi."},
        {"words": "a;b", "story": "Text.\nSummary: Late."},
        {"prompt": "No answer", "completion": " "},
        {"messages": [{"role": "user", "content": "Alone"}]},
    ]
    assert examples(write_jsonl(tmp_path / "a.jsonl", rows), tiny[1]) == (
        [
            ["2+2=", " 4"],
            ["### Instruction:\nAdd.\n\n2 2\n### Response:\n", "4"],
            ["### Instruction:\nGreet.\n### Response:\n", "Hi."],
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


@pytest.mark.parametrize("template", [None, CHATML])
def test_a_conversation_trains_the_assistant_only_on_the_ids_of_inference(tmp_path, tiny, template):
    tokenizer = copy.deepcopy(tiny[1])
    tokenizer.chat_template = template
    roles = ["system", "user", "assistant", "user", "assistant", "user"]
    turns = [{"role": role, "content": f"Turn {index}."} for index, role in enumerate(roles)]
    parts = stretches(write_jsonl(tmp_path / "a.jsonl", [{"messages": turns}]), tokenizer)
    assert [tokenizer.decode(ids) for ids in parts[1::2]] == [f"Turn 2.{END}", f"Turn 4.{END}"]
    assert len(parts) == 4
    if template:
        asked = tokenizer.apply_chat_template(turns[:4], add_generation_prompt=True)["input_ids"]
        assert [*parts[0], *parts[1], *parts[2]] == asked


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "a", "answer": "b"}, r"line 1 has no instruction columns \(found: question"),
        ({"prompt": "a", "story": "b"}, "line 1 has prompt beside story"),
        ({"messages": "hello"}, "line 1: messages must be a list"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "line 1 has the role robot"),
        ({"prompt": "a", "completion": {"b": 1}}, "line 1: completion must be text"),
    ],
)
def test_rows_of_the_wrong_shape_are_named(tmp_path, tiny, row, message):
    with pytest.raises(AtomError, match=message):
        examples(write_jsonl(tmp_path / "a.jsonl", [row]), tiny[1])


def test_no_part_of_a_prompt_or_story_is_lost_or_moved(tmp_path, tiny):
    rows = [
        {"system": "Be brief.", "instruction": "Who?", "context": "Tom ran.", "output": "Tom."},
        {"words": "['a' 'b']", "story": "He wrote:\nSummary: none.\nThen he slept."},
        {"instruction": " ", "output": "Nothing was asked."},
        {"text": "Story: He wrote:\nSummary: none.\nThen he slept."},
        {"prompt": "a", "completion": f"b{END}"},
    ]
    assert examples(write_jsonl(tmp_path / "a.jsonl", rows), tiny[1]) == (
        [
            ["Be brief.\n### Instruction:\nWho?\n\nTom ran.\n### Response:\n", "Tom."],
            [f"{HEAD}Words: a, b\n### Story:\n", rows[1]["story"]],
            ["a", f"b{END}"],
        ],
        {"broken": 2, "spelled end token": 1},
    )


def test_only_the_first_use_of_each_requested_word_is_stressed(tmp_path, tokenizer):
    row = {"words": ["hop", "cat", "absent"], "story": "Zoë's cat hopped. The cat can hop."}
    source = Source(str(write_jsonl(tmp_path / "a.jsonl", [row])))
    record = next(labelled_records(source, tokenizer, 999, Counter()))
    stressed = [i for i, flag in zip(record.ids, record.trained, strict=True) if flag == 2]
    assert tokenizer.decode(stressed).split() in (["cat", "hopped"], ["cathopped"])
