"""Rebuilds the lexicon's tables. It needs Faker, and Debian's wordnet-base and wamerican.

python -m atom_hf.stories.build_lexicon STORIES
"""

import importlib
import pkgutil
import re
import sys
from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from atom_hf.data.documents import read_passages
from atom_hf.data.rows import Report
from atom_hf.data.sources import Source
from atom_hf.files import write_text
from atom_hf.stories.annotation import FUNCTION_WORDS
from atom_hf.stories.lexicon import NAMES, SPELLINGS, STAND_INS, look_up, plain_letters
from atom_hf.words import endings

WORDNET, DICTIONARY = Path("/usr/share/wordnet"), Path("/usr/share/dict/american-english")
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
FAMILIAR = 120  # uses in the stories
ANIMAL, ARTIFACT, FOOD, PERSON, PLANT = 5, 6, 13, 18, 20  # WordNet's numbers for kinds of noun
DETERMINERS = {"a", "an", "the", "his", "her", "their", "my", "your", "some", "big", "little"}
SAME_KIND, SHARED_ANCESTORS, FREQUENCY = 0.25, 0.3, 0.015  # beside the cosine, by inspection


class Sense(NamedTuple):
    pos: str
    kind: int
    ancestors: frozenset[str]
    gloss: str


def commonest_senses() -> dict[str, Sense]:
    """Each word's first sense, in the part of speech that it is most often tagged with."""
    tags = Counter[tuple[str, str]]()
    for key, _, count in _rows("cntlist.rev"):
        word, code = key.split("%")
        tags[word, ["noun", "verb", "adj", "adv", "adj"][int(code[0]) - 1]] += int(count)
    senses: dict[str, Sense] = {}
    for pos in ("noun", "adj", "verb", "adv"):
        synsets = {row[0]: row for row in _rows(f"data.{pos}")}
        for word, _, count, *rest in _rows(f"index.{pos}"):
            known = senses.get(word)
            margin = 5 if known and known.kind in (ANIMAL, ARTIFACT, FOOD) else 0  # things first
            if known and tags[word, pos] <= tags[word, known.pos] + margin:
                continue
            rows = [synsets[offset] for offset in rest[-int(count) :]]
            # In lower case, a word names no place or person.
            if rows := [row for row in rows if word in (item.split("(")[0] for item in row[4:])]:
                row = _for_a_child(rows[:3])
                gloss = " ".join(row[row.index("|") + 1 :]).split(";")[0]
                senses[word] = Sense(pos, int(row[1]), _ancestors(row, synsets), gloss)
    return senses


def _rows(name: str) -> list[list[str]]:
    lines = (WORDNET / name).read_text("utf-8").splitlines()
    return [line.split() for line in lines if not line.startswith(" ")]


def _for_a_child(rows: list[list[str]]) -> list[str]:
    """WordNet's first tiger is a fierce person, and its first mango a tree."""
    first = int(rows[0][1])
    better = {PERSON: (ANIMAL,), PLANT: (FOOD,), FOOD: (ANIMAL,), ANIMAL: (), ARTIFACT: ()}
    kinds = better.get(first, (ANIMAL, ARTIFACT) if first in (4, 10, 14) else ())
    return next((row for row in rows if int(row[1]) in kinds), rows[0])


def _ancestors(row: list[str], synsets: dict[str, list[str]]) -> frozenset[str]:
    """The synset and its hypernyms or, for an adjective, the head of its cluster."""
    links = {"@", "&"} if row[2] == "s" else {"@"}
    parents = [offset for link, offset in pairwise(row[: row.index("|")]) if link in links]
    return frozenset([row[0]]).union(*(_ancestors(synsets[item], synsets) for item in parents))


def embed(texts: list[str]) -> np.ndarray:
    tokenizer = AutoTokenizer.from_pretrained(ENCODER)
    encoder = AutoModel.from_pretrained(ENCODER, dtype=torch.bfloat16).requires_grad_(False)
    order = np.argsort([len(text) for text in texts], kind="stable")
    vectors = torch.empty(len(texts), encoder.config.hidden_size)
    for part in np.array_split(order, len(texts) // 64 + 1):
        batch = tokenizer([texts[index] for index in part], padding=True, return_tensors="pt")
        vectors[part] = (encoder(**batch)[0].float() * batch["attention_mask"][..., None]).sum(1)
    return torch.nn.functional.normalize(vectors).numpy()


def stand_in_rows(stories: Path) -> list[str]:
    """For each word, the two nearest familiar words that are used in the same way."""
    counts, determined = Counter[str](), Counter[str]()
    for passage in read_passages(Source(str(stories)).locate(), Report()):
        tokens = re.findall(r"[A-Za-z']+", passage.text)
        counts.update(tokens)
        determined.update(word for last, word in pairwise(tokens) if last.lower() in DETERMINERS)
    spelled = set(DICTIONARY.read_text("utf-8").split()) - FUNCTION_WORDS
    senses = {w: s for w, s in commonest_senses().items() if w in spelled and len(w) > 2}

    def is_regular(word: str) -> bool:
        wanted = {"noun": ["s"], "verb": ["s", "ed", "ing"]}.get(senses[word].pos)
        return wanted is not None and all(endings(word)[end] in spelled for end in wanted)

    def can_stand_in(word: str) -> bool:
        """It is replaced wherever it occurs, so it must have one part of speech."""
        pos, forms = senses[word].pos, endings(word)
        as_noun = determined[word] / counts[word]
        as_verb = (counts[forms["ed"]] + counts[forms["ing"]]) / counts[word]
        if pos == "noun":
            return is_regular(word) and as_noun > 0.3 and as_verb < 0.03
        return as_noun < 0.05 if pos == "verb" else as_verb < 0.03

    words = sorted(senses)
    vectors = embed(words) + embed([f"{word}: {senses[word].gloss}" for word in words])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    familiar = defaultdict(list)
    for index, word in enumerate(words):
        if counts[word] >= FAMILIAR and can_stand_in(word):
            familiar[senses[word].pos].append(index)
    rows = []
    for word, vector in zip(words, vectors, strict=True):
        sense, scores = senses[word], {}
        for index, cosine in zip(
            familiar[sense.pos], vectors[familiar[sense.pos]] @ vector, strict=True
        ):
            other = senses[words[index]]
            shared = len(sense.ancestors & other.ancestors) / len(sense.ancestors | other.ancestors)
            bonus = SAME_KIND * (sense.kind == other.kind) + SHARED_ANCESTORS * shared
            scores[words[index]] = cosine + bonus + FREQUENCY * np.log(counts[words[index]])
        nearest = sorted(scores.keys() - {word}, key=lambda other: -scores[other])[:2]
        rows.append("\t".join([word, sense.pos[0] if is_regular(word) else "-", *nearest]))
    return rows


def name_rows() -> list[str]:
    """Each first name's gender, by a vote of Faker's locales."""
    people, votes = importlib.import_module("faker.providers.person"), Counter[str]()
    for locale in pkgutil.iter_modules(people.__path__):
        lists = vars(importlib.import_module(f"{people.__name__}.{locale.name}").Provider)
        weight = 3 if locale.name in ("en_US", "en_GB") else 1
        for sign, side in ((1, "female"), (-1, "male")):
            names = {
                *lists.get(f"first_names_{side}", ()),
                *lists.get(f"first_romanized_names_{side}", ()),
            }
            for name in filter(re.compile("[a-z]+").fullmatch, map(plain_letters, names)):
                votes[name] += sign * weight
    return [f"{name}\t{'girl' if n > 0 else 'boy'}" for name, n in sorted(votes.items()) if n]


def spelling_rows() -> list[str]:
    """The dictionary's words that the table of stand-ins does not give."""
    words = {word.lower().removesuffix("'s") for word in DICTIONARY.read_text("utf-8").split()}
    return sorted(word for word in words if not look_up(word))


def _replace_rows(file: Path, rows: list[str]) -> None:
    notice = [line for line in file.read_text("utf-8").splitlines() if line.startswith("#")]
    write_text(file, "\n".join([*notice, *rows, ""]))


if __name__ == "__main__":
    _replace_rows(NAMES, name_rows())
    _replace_rows(STAND_INS, stand_in_rows(Path(sys.argv[1])))
    _replace_rows(SPELLINGS, spelling_rows())
