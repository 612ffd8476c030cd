import copy
import itertools
import json
import random
import re
from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from atom_hf import AtomError, load, write_stories, write_story
from atom_hf.stories.annotation import tidied
from atom_hf.stories.guide import Guide, Spellings
from atom_hf.stories.request import Request
from atom_hf.stories.text import hero_of, sentence_pattern, whole_sentences
from atom_hf.stories.writing import Writer
from atom_hf.words import word_pattern
from tests.support import SMOLLM2, STORIES, through_torch, write_jsonl

pytestmark = pytest.mark.usefixtures("mini_by_default")


@pytest.fixture(autouse=True)
def few_candidates(monkeypatch):
    """Which is quicker, and leaves more to the guide."""
    monkeypatch.setattr("atom_hf.stories.writing.CANDIDATES", 3)


def assert_holds(story, words):
    for word in words:  # spelled out here, apart from the code that it checks
        stem = re.escape(word[:-1] if len(word) > 2 else word)
        assert re.search(rf"(?<!\w){stem}\w{{0,5}}(?!\w)", story.text, re.I), story
    assert re.search(r"""[.!?]["'”’]?$""", story.text)
    assert "Summary:" not in story.text


@pytest.mark.parametrize("engine", [True, False])
def test_rare_words_and_a_sentence_appear_on_either_decoder(mini, engine):
    words, sentence = ["zeppelin", "Zoë", "ice cream"], "Nobody knew where the lamp had gone."
    with nullcontext() if engine else through_torch(mini[0]):
        story = write_story(*mini, words, ["dialogue"], sentence=sentence, seed=1)
    assert_holds(story, words)
    assert sentence in story.text


@given(st.integers(0, 99))
def test_the_guide_places_words_apart_and_between_whole_words(mini, seed):
    """On a model that only ever writes one word of several tokens."""
    tokenizer, words = mini[1], ("zeppelin", "walrus", "lamp")
    spellings, filler = Spellings(Request(words), tokenizer, [0]), tokenizer.encode(" quizzically")
    guide, window = Guide(spellings, 120, random.Random(seed)), [0]
    following = dict(itertools.pairwise(filler))
    for _ in range(110):
        logits = np.zeros(len(tokenizer), np.float32)
        logits[following.get(window[-1], filler[0])] = 12
        guide(window, logits)
        window.append(int(logits.argmax()))
    written = tokenizer.decode(window[1:], skip_special_tokens=True).split()[:-1]
    assert set(written) == {*words, "quizzically"}
    assert all("quizzically" in pair for pair in itertools.pairwise(written))


@settings(max_examples=10)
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


def test_a_name_is_the_heros_and_no_stand_in_shows(mini):
    story = write_story(*mini, "submarine, Oluwaseun, jump", seed=0)
    assert hero_of(story.text) == "Oluwaseun"
    assert story.stand_ins.keys() == {"Oluwaseun", "submarine"}
    assert not re.search(rf"\b({'|'.join(story.stand_ins.values())})s?\b", story.text)


def test_several_stories_differ_and_each_repeats_with_its_seed(cli, mini):
    shown = cli("story", "--names", "amara", "--count", 2, "--seed", 7, "--json").out
    first, second = map(json.loads, shown.splitlines())
    assert first["text"] != second["text"]
    assert write_story(*mini, "Amara", seed=second["seed"]).text == second["text"]
    with pytest.raises(AtomError, match="count must be from 1"):
        write_stories(*mini, 0)


def test_a_chat_model_is_asked_through_its_own_template(real_data, monkeypatch):
    model, tokenizer = load(f"{SMOLLM2}-Instruct")
    monkeypatch.setattr("atom_hf.stories.writing.CHAT_CANDIDATES", 1)
    writer = Writer(model, tokenizer, Request.parse("Amara, lantern"), {"max_new_tokens": 64})
    turn = [{"role": "user", "content": writer.request.in_plain_words}]
    assert (
        writer.prompt
        == tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
    )
    assert_holds(writer.stories(1, seed=0)[0], ["Amara", "lantern"])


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
    for row, count in zip(rows, [3] * 36 + [5] * 36, strict=True):  # so no copies are neighbours
        assert len(set(row["words"]) & set(re.findall(r"\w+", row["story"])) - {"the"}) == count
        assert ("Dialogue" in row["features"]) == ('"' in row["story"])
        assert (row["sentence"] or "") in row["story"]
    assert any(row["sentence"] for row in rows)
    assert "Words: " in cli("sft", "--data", tmp_path / "b.jsonl", "--preview").out
    assert "already exists" in refusal(*command)


@pytest.mark.parametrize(
    ("story", "kept"),
    [
        ("Tom slept. The End", "Tom slept. The End."),
        ("Tom slept.\n\nTHE END ", "Tom slept.\n\nTHE END."),
        ("Tom slept. He woke at the end", None),
    ],
)
def test_a_story_may_close_with_the_end(story, kept):
    assert tidied(story) == kept


def test_annotated_text_has_prompts_and_plain_stories_and_no_fragment(cli, tmp_path):
    data = write_jsonl(
        tmp_path / "a.jsonl", [{"text": STORIES[0]}, {"text": STORIES[1][:90] + " a"}]
    )
    command = ("annotate", "--data", data, "--output", tmp_path / "b.txt", "--words", 0, 2)
    assert "1 cut off in mid-sentence" in cli(*command).err
    plain, prompted, rest = (tmp_path / "b.txt").read_text().split("\n<|endoftext|>\n")
    assert (plain, rest) == (STORIES[0], "")
    assert re.fullmatch(
        r"### Instruction:\n.*\nWords: \w+, \w+\n(.*\n)*### Story:\n", prompted.removesuffix(plain)
    )
