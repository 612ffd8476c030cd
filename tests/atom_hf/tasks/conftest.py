import csv
import json
import random

import pytest

import atom_hf
from atom_hf.inference.completer import Completer
from tests.atom_hf.tasks.support import COLUMNS, LABELS, PETS, tickets
from tests.support import PUBLISHED, write_jsonl

QUICK = {"model": PUBLISHED, "learning_rate": 5e-3, "batch_size": 16, "threads": 1}
QUICK |= {"eval_strategy": "no", "save_strategy": "no"}


@pytest.fixture(scope="session")
def sheet(tmp_path_factory):
    """Sorted by label, as exports often are."""
    path = tmp_path_factory.mktemp("sheet") / "tickets.csv"
    with path.open("w", newline="") as file:
        rows = sorted(tickets(240), key=lambda row: LABELS.index(row[1]))
        csv.writer(file).writerows([("Ticket Text", "Team"), *rows])
    return path


@pytest.fixture(scope="session")
def router(sheet):
    """A run that was tuned on labels."""
    return atom_hf.sft(
        data=sheet, output_dir=sheet.with_name("router"), max_steps=90, **COLUMNS, **QUICK
    )


@pytest.fixture(scope="session")
def extractor(tmp_path_factory):
    """A run that was tuned on untidy JSON, with its keys in either order."""
    rng, folder, rows = random.Random(0), tmp_path_factory.mktemp("pets"), []
    for number in range(200):
        pet, count = rng.choice(PETS), rng.randint(1, 3)
        fields = [("pet", pet), ("n", count)][:: rng.choice([1, -1])]
        prompt = f"{number}: {' '.join(str(value) for _, value in fields)}"
        rows.append(
            {"prompt": prompt, "completion": json.dumps(dict(fields), indent=number % 2 or None)}
        )
    data = write_jsonl(folder / "pets.jsonl", rows)
    return atom_hf.sft(data=data, output_dir=folder / "run", max_steps=60, **QUICK)


@pytest.fixture(scope="session")
def stock(tiny, as_stock):
    return as_stock(tiny[0])


@pytest.fixture
def made(monkeypatch):
    """The completions that are asked for."""
    completions, complete = [], Completer.complete

    def record(*args, **options):
        completions.append(complete(*args, **options))
        return completions[-1]

    monkeypatch.setattr(Completer, "complete", record)
    return completions
