import copy
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from atom_hf import AtomError
from atom_hf.data import documents, store
from atom_hf.data.encoding import Encoder
from atom_hf.data.records import Documents, Examples
from atom_hf.data.sources import Source
from atom_hf.modeling.prompts import RESPONSE, chat_template
from atom_hf.training.data import corpus
from atom_hf.training.data.batches import StepSampler
from tests.support import STORIES, pairs, write_jsonl


def source(folder, texts, name="a.jsonl", **options):
    return Source(str(write_jsonl(folder / name, [{"text": text} for text in texts])), **options)


def open_store(source, tokenizer, length=None):
    form = Examples(length) if length else Documents()
    return store.open_store(source.locate(), Encoder(tokenizer), form)


def prepare(sources, eval_sources, tokenizer, *rest):
    located = ([item.locate() for item in side] for side in (sources, eval_sources))
    return corpus.prepare(*located, Encoder(tokenizer), *rest)


def predicted(side):
    """The ids that carry loss: all of each window but its first."""
    return [i for index in range(len(side)) for i in side[index]["input_ids"][1:].tolist()]


def texts_of(side, tokenizer):
    ids = [side[0]["input_ids"][0], *predicted(side)]
    return [text for text in tokenizer.decode(ids).split(tokenizer.eos_token) if text]


def test_each_document_ends_in_one_end_token_in_a_uint16_map(tmp_path, tiny):
    tokens = open_store(source(tmp_path, STORIES), tiny[1]).tokens
    assert (type(tokens.base), tokens.dtype) == (np.memmap, np.uint16)
    assert tokens.tolist() == [i for story in STORIES for i in [*tiny[1].encode(story), 0]]


def test_a_large_vocabulary_is_not_wrapped_around(tmp_path, tiny):
    tokenizer = copy.deepcopy(tiny[1])
    tokenizer.add_tokens([f"<{number}>" for number in range(66_000)])
    assert open_store(source(tmp_path, ["<65999>"]), tokenizer).tokens.tolist() == [66_383, 0]


@pytest.mark.parametrize("gap", [" ", "\n\n"])
def test_a_long_document_is_read_in_parts_with_the_ids_of_the_whole(
    tmp_path, mini, monkeypatch, gap
):
    monkeypatch.setattr(documents, "PASSAGE", 100)
    halves = [gap.join(STORIES[:9]), gap.join(STORIES[9:])]
    (tmp_path / "book.txt").write_text("<|endoftext|>".join(halves))
    made = open_store(Source(str(tmp_path / "book.txt")), mini[1])
    assert made.index["length"].max() < 100
    assert made.tokens.tolist() == [i for half in halves for i in [*mini[1].encode(half), 0]]


def test_a_store_is_reused_until_something_that_decides_it_changes(tmp_path, tiny, mini, capsys):
    rows = [{"instruction": str(tmp_path), "output": "Yes."}]
    data, chatty = Source(str(write_jsonl(tmp_path / "a.jsonl", rows))), copy.deepcopy(tiny[1])
    chatty.chat_template = chat_template(RESPONSE + "Well, ")

    def tokenises(*arguments):
        open_store(data, *arguments)
        return "Tokenising" in capsys.readouterr().err

    assert [tokenises(tiny[1], 500), tokenises(tiny[1], 500)] == [True, False]
    assert all([tokenises(tiny[1], 499), tokenises(mini[1], 500), tokenises(chatty, 500)])
    write_jsonl(tmp_path / "a.jsonl", [rows[0] | {"output": "Yep."}])
    assert tokenises(tiny[1], 500)


def test_a_half_written_or_damaged_store_is_never_used(tmp_path, tiny, monkeypatch):
    data = source(tmp_path, [str(tmp_path), *STORIES])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(store, "json", SimpleNamespace(dumps=lambda summary: 1 / 0))
        open_store(data, tiny[1])
    made = open_store(data, tiny[1])
    expected = made.tokens.tolist()
    assert expected.count(0) == len(STORIES) + 1
    (made.folder / "tokens").write_bytes(b"\0\0")
    assert open_store(data, tiny[1]).tokens.tolist() == expected


def test_a_document_lies_on_one_side_whatever_stands_beside_it(tmp_path, tiny):
    texts = [f"Story number {number}." for number in range(1000, 3000)]

    def held_out(texts, seed=0):
        data = prepare([source(tmp_path, texts)], [], tiny[1], 16, False, seed)
        held = set(texts_of(data.validation, tiny[1]))
        assert texts_of(data.train, tiny[1]) == [text for text in texts if text not in held]
        return held

    held = held_out(texts)
    assert 80 < len(held) < 120
    assert held_out(texts[::-1] * 2) == held
    assert held_out(texts[:1500]) == held & set(texts[:1500])
    assert len(held_out(texts, seed=1) & held) < 20


@given(
    st.lists(st.sampled_from([20, 300, 1000, 4000, 30_000, 70_000]), max_size=12),
    st.randoms(use_true_random=True),
)
def test_about_a_twentieth_is_held_out_and_every_other_token_is_trained(tmp_path, mini, sizes, rng):
    while sum(sizes) < 10_000:
        sizes.append(rng.choice([100, 700, 10_000]))
    words = " ".join(STORIES).split()
    texts = [" ".join(rng.choices(words, k=size))[:size].strip() for size in sizes]
    data = prepare([source(tmp_path, texts)], [], mini[1], 64, False)
    everything = Counter(i for text in texts for i in [*mini[1].encode(text), 0])
    assert 0.02 <= len(predicted(data.validation)) / everything.total() <= 0.10
    sides = (data.train, data.validation)
    first_tokens = [side[0]["input_ids"][0] for side in sides]  # which nothing comes before
    assert Counter(first_tokens + predicted(data.train) + predicted(data.validation)) == everything


def test_a_story_with_several_prompts_lies_on_one_side_of_the_split(tmp_path, tiny):
    rows = [{"words": word, "story": story} for word in "ab" for story in STORIES[:20]]
    data = prepare([Source(str(write_jsonl(tmp_path / "a.jsonl", rows)))], [], tiny[1], 999, True)
    assert (len(data.train), len(data.validation)) == (38, 2)


def test_a_prompt_with_several_responses_lies_on_one_side_of_the_split(tmp_path, tiny):
    rows = [{"prompt": f"{n}:", "completion": reply} for reply in "abc" for n in range(100, 200)]
    data = prepare([Source(str(write_jsonl(tmp_path / "a.jsonl", rows)))], [], tiny[1], 99, True)
    train, held = (
        {tiny[1].decode(side[index]["input_ids"])[:3] for index in range(len(side))}
        for side in (data.train, data.validation)
    )
    assert held and not held & train


def test_training_documents_in_the_evaluation_data_are_counted_and_left_out(tmp_path, tiny, capsys):
    evaluation = source(tmp_path, [f" {story}\r\n" for story in STORIES[:3]], "b.jsonl")
    data = prepare([source(tmp_path, STORIES)], [evaluation], tiny[1], 16, False, 0)
    assert texts_of(data.train, tiny[1]) == STORIES[3:]
    assert "3 also in validation" in capsys.readouterr().err
    with pytest.raises(AtomError, match="Every training document"):
        prepare([evaluation], [evaluation], tiny[1], 16, False, 0)


def test_a_mixture_meets_each_budget_and_reports_a_short_source(tmp_path, tiny, capsys):
    sources = [
        source(tmp_path, STORIES[:20], "a.jsonl", tokens=880),
        source(tmp_path, STORIES[20:35], "b.jsonl", tokens=120),
        source(tmp_path, ["Short."], "c.jsonl", tokens=500),
    ]
    data = prepare(sources, [source(tmp_path, STORIES[35:], "d.jsonl")], tiny[1], 8, False, 0)
    short = len(tiny[1].encode("Short.")) + 1
    shares = np.bincount(data.train.records["store"], data.train.records["length"])
    assert shares.tolist() == [880, 120, short]
    assert f"c.jsonl runs short, with {short} of the 500 tokens" in capsys.readouterr().err


def test_long_and_broken_rows_are_counted_and_none_usable_is_an_error(tmp_path, tiny, capsys):
    bad = [{"prompt": "a", "completion": STORIES[0]}] * 2 + [{"prompt": "a", "completion": None}]
    path = write_jsonl(tmp_path / "a.jsonl", pairs(3) + bad)
    prepare([Source(str(path))], [], tiny[1], 64, True, 0)
    log = capsys.readouterr().err
    assert "dropped 1 broken, 2 too long (over 64 tokens)" in log
    assert "no response is" in log and "line 6;" in log
    with pytest.raises(AtomError, match="no usable example: 1 broken, 2 too long"):
        prepare([Source(str(write_jsonl(path, bad)))], [], tiny[1], 64, True, 0)


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 3), st.integers(1, 3))
def test_an_epoch_holds_each_sequence_once_however_steps_are_split(size, batch, turns, processes):
    steps = -(-size // batch)

    def by_step(turns, processes):
        shares = [
            list(StepSampler(size, batch, steps, steps, turns, processes, process, seed=0))
            for process in range(processes)
        ]
        return [
            sorted(
                i for share in shares for rows in share[n * turns : (n + 1) * turns] for i in rows
            )
            for n in range(steps)
        ]

    assert by_step(turns, processes) == by_step(1, 1)
    assert sorted(i for step in by_step(1, 1) for i in step) == list(range(size))
