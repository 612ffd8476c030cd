"""How much sooner our whole process reaches the loss of a stock Trainer with `torch.optim.Muon`."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from benchmarks.contestants import SHAPES, Run, ours_from_scratch, stock_pretrain, table
from benchmarks.corpus import Corpus


class Setting(NamedTuple):
    muon_rate: float
    adamw_rate: float
    momentum: float
    batch_tokens: int


class Race(NamedTuple):
    shape: str
    peer_tokens: int
    peer_settings: tuple[Setting, ...]
    our_tokens: tuple[int, ...]  # tried in turn, until one beats every run of the peer


class Result(NamedTuple):
    name: str
    tokens: int
    loss: float
    run: Run


HORIZON = Race(
    "horizon",
    1_000_000,
    (Setting(0.01, 0.006, 0.9, 2048), Setting(0.015, 0.012, 0.9, 2048)),
    (460_000, 540_000, 630_000, 740_000),
)
MINI = Race(
    "mini",
    10_000_000,
    (Setting(0.01, 0.008, 0.9, 8192),),
    (4_500_000, 5_600_000, 7_000_000),
)
SEED = 2  # which nothing was tuned on


def measure(race: Race, corpus: Corpus) -> None:
    def result(name: str, tokens: int, run: Run) -> Result:
        done = Result(name, tokens, corpus.held_out_loss(run.folder), run)
        print(f"{name}, {tokens:,} tokens: {done.loss:.3f} in {run.seconds:.0f} s", flush=True)
        return done

    # A few steps of each first, so that both find their compiled code and their tokens cached.
    _peer(corpus, race, race.peer_settings[0], tokens=2 * race.peer_settings[0].batch_tokens)
    ours_from_scratch(corpus, "warm", race.shape, max_steps=2, eval_tokens=128)
    tokens = race.peer_tokens
    peers = [
        result("stock: {}, {}, {}, {}".format(*item), tokens, _peer(corpus, race, item, tokens))
        for item in race.peer_settings
    ]
    own: list[Result] = []
    for tokens in race.our_tokens:
        run = ours_from_scratch(corpus, f"ours-{tokens}", race.shape, max_tokens=tokens, seed=SEED)
        own.append(result("atom-hf", tokens, run))
        if own[-1].loss <= min(peer.loss for peer in peers):
            break
    rows: list[list[object]] = [
        [item.name, f"{item.tokens:,}", f"{item.loss:.3f}", f"{item.run.seconds:.0f}", lead]
        for item, lead in [(peer, _lead(peer, own)) for peer in peers] + [(run, "") for run in own]
    ]
    table(["Contestant", "Tokens", "Held-out loss", "Seconds", "We are sooner by"], rows)
    best = min(peers, key=lambda peer: peer.loss)
    _draw({"stock Trainer, Muon": best, "atom-hf": own[-1]}, race.shape, corpus.work)


def _peer(corpus: Corpus, race: Race, setting: Setting, tokens: int) -> Run:
    """On our schedule."""
    steps = tokens // setting.batch_tokens
    return stock_pretrain(
        corpus,
        "stock-{}-{}-{}-{}".format(*setting),
        race.shape,
        muon_rate=setting.muon_rate,
        learning_rate=setting.adamw_rate,
        per_device_train_batch_size=2048 // SHAPES[race.shape][-1],  # where it is fastest
        gradient_accumulation_steps=setting.batch_tokens // 2048,
        max_steps=steps,
        warmup_steps=0,
        lr_scheduler_type="warmup_stable_decay",
        lr_scheduler_kwargs=json.dumps({"decay_type": "linear", "num_decay_steps": 0.7 * steps}),
        adam_beta1=setting.momentum,
        adam_beta2=0.95,
        torch_compile=True,
        seed=SEED,
    )


def _lead(peer: Result, own: list[Result]) -> str:
    seconds = [item.run.seconds for item in own if item.loss <= peer.loss]
    return f"{peer.run.seconds / min(seconds):.2f}x" if seconds else "not reached"


def _draw(results: dict[str, Result], shape: str, folder: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, (_, _, loss, run) in results.items():
        points = np.array([(step["time"] - run.started, step["loss"]) for step in run.steps])
        smoothed = np.transpose([part.mean(0) for part in np.array_split(points, 40)])
        (line,) = axes.plot(*smoothed, linewidth=1, label=name)
        axes.plot(run.seconds, loss, "o", color=line.get_color())
    axes.set(xlabel="seconds since the process started", ylabel="loss", xlim=0)
    axes.set_ylim(loss - 0.3, loss + 1.7)
    axes.set_title(f"{shape.title()} shape: training loss (lines) and held-out loss (dots)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(folder / f"time-to-loss-{shape}.png", dpi=110)
