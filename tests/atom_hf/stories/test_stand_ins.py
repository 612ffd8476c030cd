import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from atom_hf.stories import ranking
from atom_hf.stories.lexicon import gender_of, is_english, look_up
from atom_hf.stories.request import Request
from atom_hf.stories.stand_ins import NAMES, StandIns
from atom_hf.stories.text import hero_of
from atom_hf.words import endings

KNOWN = {"boat", "ship", "big", "huge", "toy", "ball", "truck", "dog", "hopped", "boats"}
KNOWN |= {*NAMES["girl"], *NAMES["boy"]}


def stand_ins(*arguments, **asked):
    request = Request.parse(*arguments, **asked)
    return StandIns.choose(request, KNOWN.__contains__), request


@pytest.mark.parametrize(
    ("words", "written", "shown"),
    [
        ("submarine", "A boat met two boats. Boat!", "A submarine met two submarines. Submarine!"),
        (
            "submarines",
            "Boats? One boat, no boathouse.",
            "Submarines? One submarine, no boathouse.",
        ),
        ("enormous", "A big dog, a bigger dog.", "An enormous dog, a bigger dog."),
        ("galloped", "Hopping, they hopped.", "Galloping, they galloped."),
        ("fire truck", "A truck. Two trucks.", "A fire truck. Two fire trucks."),
        ("Zoë, Oliver", "Lily took Tim's lily.", "Zoë took Oliver's lily."),
        ("oliver:Girl, Amara:boy", "Lily and Tim", "Oliver and Amara"),
        ("Tim, Sam", "Tim and Tom", "Tim and Sam"),
        ("boat, submarine", "A boat and a ship.", "A boat and a submarine."),
        ("unibot, ootle", "A toy and a ball.", "A unibot and an ootle."),
        ("dog", "A dog, a toy and a boat.", "A dog, a toy and a boat."),
    ],
)
def test_the_users_words_are_put_back(words, written, shown):
    assert stand_ins(words)[0].restore(written) == shown


def test_a_stand_in_enters_the_sentence_and_takes_no_word_that_is_there():
    found, request = stand_ins("Amara, submarine", sentence="Lily gave Amara a boat.")
    given = found.applied_to(request)
    assert (given.words, given.sentence) == (("Mia", "ship"), "Lily gave Mia a boat.")
    assert found.restore(given.sentence) == request.sentence


@given(
    st.lists(
        st.sampled_from(
            [
                "Ann",
                "Lily",
                "Tom",
                "canoe",
                "ship",
                "yacht",
                "gigantic",
                "big truck",
                "zork",
                "toy",
                "Zork",
            ]
        ),
        max_size=5,
    )
)
def test_what_holds_the_stand_ins_holds_the_request_once_restored(words):
    found, request = stand_ins(words)
    given = found.applied_to(request)
    assert len(set(given.words)) == len(request.words)
    assert not request.missing(found.restore(f"See {' and '.join(given.words)}."))


@pytest.mark.parametrize(
    ("words", "names", "found"),
    [
        ("lantern, Amara, TV", None, ("Amara",)),
        ("Biscuit, bone", None, ("Biscuit",)),
        ("Jump, Shiny, Oliver", None, ("Oliver",)),
        ("Christmas, amara", "amara", ("Amara",)),
        ("Christmas", [], ()),
    ],
)
def test_which_words_are_names(words, names, found):
    request = Request.parse(words, names=names)
    assert request.names == request.words[: len(found)] == found
    assert len(request.words) == len(words.split(","))


def test_the_lexicon_knows_names_spellings_and_endings():
    names = ("Amara", "Zoë", "Mary-Jane", "Zorbella", "Oliver", "José", "Zorberto")
    assert list(map(gender_of, names)) == ["girl"] * 4 + ["boy"] * 3
    assert all(map(is_english, ["lanterns", "mice", "didn’t", "Paris", "dog's"]))
    assert not any(map(is_english, ["lantle", "runned"]))
    assert look_up("puppies")[:2] == ("puppy", "s")
    assert list(endings("hop").values()) == ["hop", "hops", "hopped", "hopping"]


def test_the_hero_is_the_first_name():
    assert hero_of("One day, Mom took Tim to see Sue.") == "Tim"
    assert hero_of("Lily and Ben were twins.") == "Lily"
    assert hero_of("There was a cat. It sat.") is None


def test_each_fault_costs_a_story_its_rank():
    story = "There was a girl named Mia who had a red kite and a dog with soft brown ears."
    steady = [-1.0] * 20
    faulty = [
        (story, [-0.5] * 19 + [-10.5]),
        (story.replace("a dog", "a kite"), steady),
        (story.replace("soft brown ears", "a red kite"), steady),
        (story.replace("Mia", "Sue"), steady),
        (story.replace("girl", "crab"), steady),
        (story.replace("brown", "brownle"), steady),
        (re.sub(" and .*", ".", story), steady),
    ]
    good = ranking.cost(story, steady, "Mia", is_child=True)
    assert all(good < ranking.cost(text, logprobs, "Mia", True) for text, logprobs in faulty)
