"""How long each contestant's whole process takes to reach the tuned stock Trainer's loss."""

import numpy as np
from matplotlib.figure import Figure

from benchmarks.contestants import Run, ours_from_scratch, table
from benchmarks.corpus import Corpus
from benchmarks.sweep import BUDGET, sweep, train_stock, winner

OUR_BUDGET = 700_000
SEEDS = (2, 3)  # neither side was tuned on these


def measure(corpus: Corpus) -> None:
    losses = sweep(corpus)
    best = winner(losses)
    rows: list[list[object]] = [[*key, f"{loss:.3f}"] for key, loss in sorted(losses.items())]
    table(["Stock rate", "Sequences a step", "Held-out loss"], rows)

    # A few steps of each first, so that both find their compiled code and their tokens cached.
    train_stock(corpus, "warm-stock", best, seed=0, max_steps=2)
    ours_from_scratch(
        corpus, "warm-ours", "horizon", max_steps=2, torch_compile=True, eval_tokens=128
    )
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, rows = figure.subplots(), []
    for seed in SEEDS:
        runs = {
            "stock Trainer": train_stock(corpus, f"stock-{seed}", best, seed),
            "atom-hf": ours_from_scratch(
                corpus, f"ours-{seed}", "horizon", max_tokens=OUR_BUDGET, seed=seed
            ),
        }
        for (name, run), tokens, colour in zip(
            runs.items(), (BUDGET, OUR_BUDGET), ("C1", "C0"), strict=True
        ):
            loss, share = (
                corpus.held_out_loss(run.folder),
                run.seconds / runs["stock Trainer"].seconds,
            )
            rows.append(
                [seed, name, f"{tokens:,}", f"{loss:.3f}", f"{run.seconds:.0f}", f"{share:.2f}"]
            )
            axes.plot(
                *_smoothed(run), colour, linewidth=1, label=name if seed == SEEDS[0] else None
            )
            axes.plot(run.seconds, loss, f"{colour}o")
    table(
        ["Seed", "Contestant", "Tokens", "Held-out loss", "Seconds", "Share of stock's time"], rows
    )
    axes.set(xlabel="seconds since the process started", ylabel="loss", ylim=(2.6, 4.6), xlim=0)
    axes.set_title("Horizon shape: training loss (lines) and held-out loss (dots)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(corpus.work / "time-to-loss.png", dpi=110)


def _smoothed(run: Run) -> np.ndarray:
    points = np.array([(step["time"] - run.started, step["loss"]) for step in run.steps])
    return np.transpose([part.mean(0) for part in np.array_split(points, 40)])
