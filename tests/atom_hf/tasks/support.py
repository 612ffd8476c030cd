"""A task that the tiny model learns in a second."""

import json
import random

WORDS = {"card": "card", "card lost": "stolen", "café": "tea"}  # by label
LABELS = list(WORDS)
PETS = ["cat", "dog", "émeu"]
COLUMNS = {"prompt_column": "Ticket Text", "response_column": "Team"}
FLAGS = [word for name, column in COLUMNS.items() for word in (f"--{name}", column)]


def tickets(count, seed=0):
    rng = random.Random(seed)
    labels = (rng.choice(LABELS) for _ in range(count))
    return [(f"{rng.randrange(1000)} my {WORDS[label]}", label) for label in labels]


def said(*texts, system=None):
    turns = [
        {"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)
    ]
    return [{"role": "system", "content": system}] * bool(system) + turns


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]
