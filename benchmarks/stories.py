"""What `write_story` makes of a child's name, a less common noun and a common word."""

import json
import random
import time
from collections import Counter
from statistics import mean, median

import atom_hf
from atom_hf.evaluation.adherence import DOUBLED, invented_words
from atom_hf.stories.annotation import content_words
from atom_hf.stories.request import Request
from atom_hf.stories.text import WORD, hero_of, repeated_share
from benchmarks.contestants import table
from benchmarks.corpus import Corpus, read_stories

STORIES = 200
COMMON = 1000  # uses in the training stories
# Both lists are model-written, and nothing was tuned on them.
NAMES = """Aaliyah Arjun Beatrix Caleb Chiara Dmitri Elif Emeka Esme Farah Felix Giulia Hamza Harper
Hiro Imani Ingrid Isaac Jasper Keisha Leila Logan Maeve Malik Naomi Nikhil Omar Paloma Rafael Rohan
Saoirse Soren Thea Tobias Uma Wyatt Ximena Yusuf Zainab Zeke""".split()  # noqa: SIM905
NOUNS = """accordion anchor apricot armadillo badger bagpipe banjo beehive blizzard boomerang canyon
carousel catapult chimney cobweb comet dandelion dumpling ferry flamingo fossil glacier goblet
hammock harp hourglass iceberg kayak koala ladle lemur llama locket lobster marshmallow mermaid
mitten noodle orchard otter paddle parachute pelican pinecone porcupine pretzel quilt raccoon radish
satchel scarecrow seahorse sled snorkel tambourine toucan tuba unicycle wheelbarrow windmill
""".split()  # noqa: SIM905


def measure(corpus: Corpus) -> None:
    """Also keeps the stories, as stories.jsonl, to be read."""
    known = Counter(WORD.findall(" ".join(read_stories(corpus.train)).lower()))
    real, rng = read_stories(corpus.valid)[:STORIES], random.Random(0)
    requests = []
    for story in real:
        common = [word for word in content_words(story) if word.islower() and known[word] > COMMON]
        requests.append(Request.parse([rng.choice(words) for words in (NAMES, NOUNS, common)]))
    model, tokenizer = atom_hf.load()
    texts, seconds = [], []
    for seed, request in enumerate(requests):
        began = time.perf_counter()
        texts.append(atom_hf.write_story(model, tokenizer, request.words, seed=seed).text)
        seconds.append(time.perf_counter() - began)
    pairs = list(zip(requests, texts, strict=True))
    lines = (json.dumps({"words": request.words, "story": text}) for request, text in pairs)
    (corpus.work / "stories.jsonl").write_text("\n".join(lines))

    rows: list[list[object]] = [
        [
            name,
            sum(bool(invented_words(text, request, known)) for request, text in answered),
            sum(bool(DOUBLED.search(text)) for _, text in answered),
            f"{mean(repeated_share(text, 4) for _, text in answered):.1%}",
            round(mean(len(text.split()) for _, text in answered)),
        ]
        for name, answered in {"Ours": pairs, "Real": [(Request(), text) for text in real]}.items()
    ]
    table([f"Of {STORIES}", "Invent a word", '"X and X"', "Repeated phrases", "Words"], rows)
    whole = sum(not request.missing(text) for request, text in pairs)
    heroes = sum(hero_of(text) == request.names[0] for request, text in pairs)
    print(f"{whole} hold every word, and {heroes} have the name for their hero.")
    print(f"A story took a median {median(seconds):.2f} s, and at most {max(seconds):.2f} s.\n")
