"""What a run that is given only its text and its time comes to, on text that it never saw."""

import math
import shutil
import sysconfig
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import atom_hf
from atom_hf.run_record import read_recipe
from benchmarks.contestants import Run, ours, table
from benchmarks.corpus import Corpus

GERMAN = Path("/usr/share/games/fortunes/de/zitate")  # from Debian's fortunes-de
TEST_BYTES = 60_000
MINUTES = (10, 3, 1)
Texts = dict[str, tuple[Path, Path]]
Cell = tuple[str, str]  # a run's label, and its text


def shakespeare(corpus: Corpus) -> None:
    train, test = _plays(corpus)
    rows: list[list[object]] = []
    for time in ("1m", "5m"):
        run = ours(corpus, f"shakespeare-{time}", "pretrain", data=train, time=time)
        nats = _bits_per_byte(run.folder, test) * math.log(2)  # a byte is a character here
        tokens = f"{run.tokens:,}"
        rows.append([time, f"{run.seconds:.0f}", _shape(run.folder), tokens, f"{nats:.3f}"])
    table(["--time", "Seconds", "Shape", "Tokens", "Nats a character"], rows)


def extension(corpus: Corpus) -> None:
    """A run that is given twice the budget once it has finished, and one that had it at once."""
    train, test = _plays(corpus)
    rows: list[list[object]] = []
    for name, tokens, is_new in (
        ("extended", 270_000, True),
        ("extended", 540_000, False),
        ("planned", 540_000, True),
    ):
        folder = corpus.work / name
        if is_new:
            shutil.rmtree(folder, ignore_errors=True)
        atom_hf.pretrain(train, max_tokens=tokens, output_dir=folder)
        score = f"{_bits_per_byte(folder, test):.3f}"
        rows.append(["From the start" if is_new else "Extended", tokens, _shape(folder), score])
    table(["Run", "Tokens", "Shape", "Bits per byte"], rows)


def longer(corpus: Corpus) -> None:
    """Whether more time is ever worse."""
    texts = _texts(corpus)
    jobs = {(f"{minutes}m", name): {"time": f"{minutes}m"} for minutes in MINUTES for name in texts}
    runs = _train_all(corpus, texts, jobs)
    _tabulate(texts, runs, lambda run: f" ({_shape(run.folder)}, {run.seconds:.0f} s)")


def other_settings(corpus: Corpus) -> None:
    """Whether one minute is better spent in another way than the plan's."""
    texts = _texts(corpus)
    plans = _train_all(corpus, texts, {("the plan", name): {} for name in texts})
    jobs = {
        (label, name): flags
        for (_, name), plan in plans.items()
        for label, flags in _alternatives(plan).items()
    }
    _tabulate(texts, plans | _train_all(corpus, texts, jobs), lambda run: "")


def _train_all(
    corpus: Corpus, texts: Texts, jobs: Mapping[Cell, Mapping[str, object]]
) -> dict[Cell, Run]:
    """Two runs at a time, each on one thread, and for a minute unless its flags say otherwise."""

    def train(cell: Cell) -> Run:
        flags = {"data": texts[cell[1]][0], "time": "1m", "threads": 1, **jobs[cell]}
        start = partial(ours, corpus, "-".join(("planner", *cell)).replace(" ", "-"), "pretrain")
        start(**flags, dry_run=True)  # or the first setting alone would pay for tokenising
        return start(**flags)

    with ThreadPoolExecutor(2) as pool:
        return dict(zip(jobs, pool.map(train, jobs), strict=True))


def _tabulate(texts: Texts, runs: dict[Cell, Run], note: Callable[[Run], str]) -> None:
    rows: dict[str, list[object]] = {}
    for (label, name), run in runs.items():
        score = _bits_per_byte(run.folder, texts[name][1])
        rows.setdefault(label, [label]).append(f"{score:.3f}{note(run)}")
    table(["Run", *texts], list(rows.values()))


def _plays(corpus: Corpus) -> tuple[Path, Path]:
    return corpus.folder / "shakespeare-train.txt", corpus.folder / "shakespeare-valid.txt"


def _alternatives(default: Run) -> dict[str, dict[str, object]]:
    """Each differs from the plan in one way."""
    plan = read_recipe(default.folder)
    rate, embedding_rate = plan["learning_rate"], plan["embedding_learning_rate"]
    shape = {name: plan[name] for name in ("hidden_size", "num_hidden_layers", "vocab_size")}
    return {
        "the mini shape": {"shape": "mini"},
        "twice the layers": shape | {"num_hidden_layers": 2 * plan["num_hidden_layers"]},
        "half the vocabulary": shape | {"vocab_size": plan["vocab_size"] // 2},
        "half the context": {"sequence_length": plan["sequence_length"] // 2},
        "half the batch": {"batch_size": plan["batch_size"] // 2},
        "twice the rates": {
            "learning_rate": 2 * rate,
            "embedding_learning_rate": 2 * embedding_rate,
        },
        "a third of the decay": {"weight_decay": plan["weight_decay"] / 3},
        "no regularisation": {"weight_decay": 0, "input_noise": 0},
    }


def _texts(corpus: Corpus) -> Texts:
    """The training file and the test file of each. A text's end is its test."""
    library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    whole = {
        "Plays": _plays(corpus)[0].read_text()[:62_500],
        "German": GERMAN.read_text(),
        "Python": "".join(file.read_text() for file in library),
    }
    files = {}
    for name, text in whole.items():
        cut = len(text) - min(TEST_BYTES, len(text) // 5)
        files[name] = corpus.work / f"{name}-train.txt", corpus.work / f"{name}-test.txt"
        for file, part in zip(files[name], (text[:cut], text[cut:]), strict=True):
            file.write_text(part)
    return files | {"Stories": (corpus.train, corpus.valid)}


def _bits_per_byte(folder: Path, test: Path) -> float:
    return atom_hf.evaluate_perplexity(*atom_hf.load(folder), test).bits_per_byte


def _shape(folder: Path) -> str:
    plan = read_recipe(folder)
    return f"{plan['num_hidden_layers']} x {plan['hidden_size']}"
