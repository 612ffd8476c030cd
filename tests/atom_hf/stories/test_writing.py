import copy
import json
import re
from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from atom_hf import AtomError, write_story
from atom_hf.stories.text import sentence_pattern, whole_sentences
from atom_hf.words import word_pattern
from tests.support import STORIES, through_torch, write_jsonl


def assert_holds(story, words):
    for word in words:  # spelled out here, apart from the code that it checks
        stem = re.escape(word[:-1] if len(word) > 2 else word)
        assert re.search(rf"(?<!\w){stem}\w{{0,5}}(?!\w)", story.text, re.I), story
    assert re.search(r"""[.!?]["'”’]?$""", story.text)
    assert "Summary:" not in story.text


@pytest.mark.parametrize("engine", [True, False])
def test_rare_words_and_a_sentence_are_placed_apart_on_either_decoder(mini, engine):
    words, sentence = ["zeppelin", "Zoë", "ice cream"], "Nobody knew where the lamp had gone."
    with nullcontext() if engine else through_torch(mini[0]):
        story = write_story(*mini, words, ["dialogue"], sentence=sentence, seed=1)
    assert_holds(story, words)
    assert sentence in story.text
    assert story.help == "guided"
    assert not re.search(r"(zeppelin|Zoë)\W+(and )?(zeppelin|Zoë)", story.text)


@settings(max_examples=15)
@given(
    st.lists(st.text("abcxyzé", min_size=1, max_size=9), min_size=1, max_size=4), st.integers(0, 99)
)
def test_any_words_appear(mini, words, seed):
    assert_holds(write_story(*mini, words, seed=seed), words)


@pytest.mark.parametrize("more", [{"max_new_tokens": 60}, {"temperature": 0}, {"quantize": "int8"}])
def test_words_appear_under_other_settings(mini, more):
    story = write_story(*mini, "walrus, gloomy", seed=np.int64(0), **more)
    assert_holds(story, ["walrus", "gloomy"])
    assert len(mini[1].encode(story.text)) <= more.get("max_new_tokens", 512)


def test_a_trailing_summary_is_cut(mini):
    model, tokenizer = copy.deepcopy(mini[0]), mini[1]
    script = iter(tokenizer.encode("The cat ran.\nSummary: A cat runs."))

    def force(module, inputs, logits):
        logits[..., next(script, 0)] += 1e4

    model.lm_head.register_forward_hook(force)
    assert write_story(model, tokenizer, ["cat"]).text == "The cat ran."


def test_the_command_repeats_with_a_seed_and_says_what_help_it_needed(cli, mini):
    shown = json.loads(cli("story", "--words", "run,shiny,happy", "--seed", 4, "--json").out)
    assert shown["text"] == write_story(*mini, ["run", "shiny", "happy"], seed=4).text
    assert shown["help"] in ("none", "resampled", "guided")


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"features": ["Dialog"]}, "Dialog. The features are BadEnding, Conflict, Dialogue"),
        ({"words": [f"word{n}" for n in range(60)]}, "needs at least"),
        ({"summary": "long " * 600}, "leave it 0"),
        ({"sentence": "Summary: none"}, "cannot be made to hold"),
        ({"summary": "caf\udce9"}, "not UTF-8"),
        ({"words": [1]}, "words must be text"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused(mini, asked, message):
    with pytest.raises(AtomError, match=message):
        write_story(*mini, **asked)


@pytest.mark.parametrize(
    ("word", "forms", "others"),
    [
        ("hat", "hat Hats hat's", "hated that hates chat"),
        ("hop", "hops hopped hopping", "hoped hope"),
        ("cry", "cries cried crying", "crystal"),
        ("vanish", "vanishes vanished", "vanishment"),
        ("smile", "smiles smiled smiling", "smiley"),
        ("visit", "visited", "visitor"),
        ("won", "won", "won't"),
        ("see", "sees seeing", "seed"),
    ],
)
def test_plain_inflections_count_and_other_words_do_not(word, forms, others):
    assert all(map(word_pattern(word).search, forms.split()))
    assert not word_pattern(word).search(others)


def test_a_sentence_does_not_count_inside_other_words():
    found = [
        bool(sentence_pattern("he was hot").search(text))
        for text in ("She was hot", "he was hotter", '"he  was hot."')
    ]
    assert found == [False, False, True]


def test_a_story_is_cut_at_a_sentence_outside_quotation_marks():
    assert (
        whole_sentences('He saw Mr. Fox. "Hi!" He said, "Wait. Do not') == 'He saw Mr. Fox. "Hi!"'
    )


def test_annotated_rows_are_true_of_their_stories_and_train(cli, refusal, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in [*STORIES, "Too few."]])
    command = ("annotate", "--data", data, "--output", tmp_path / "b.jsonl", "--words", 3, 5)
    assert "72 examples" in cli(*command).err
    rows = [json.loads(line) for line in (tmp_path / "b.jsonl").read_text().splitlines()]
    for row, count in zip(rows, [3, 5] * 36, strict=True):
        assert len(set(row["words"]) & set(re.findall(r"\w+", row["story"])) - {"the"}) == count
        assert ("Dialogue" in row["features"]) == ('"' in row["story"])
        assert (row["sentence"] or "") in row["story"]
    assert any(row["sentence"] for row in rows)
    assert "Words: " in cli("sft", "--data", tmp_path / "b.jsonl", "--preview").out
    assert "already exists" in refusal(*command)
