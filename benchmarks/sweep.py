"""Tunes the stock Trainer's rate and batch size, until the winner is at no edge."""

from typing import NamedTuple

from benchmarks.contestants import SHAPES, Run, stock_pretrain
from benchmarks.corpus import Corpus

BUDGET = 2_000_000
TIE = 0.01  # losses this close differ by no more than two seeds may


class Setting(NamedTuple):
    rate: float
    batch: int

    def neighbours(self) -> list[Setting]:
        rates = [Setting(self.rate * factor, self.batch) for factor in (2, 0.5)]
        return rates + [Setting(self.rate, size) for size in (self.batch * 2, self.batch // 2)]


def train_stock(corpus: Corpus, name: str, setting: Setting, seed: int, **flags: object) -> Run:
    settings = {
        "learning_rate": setting.rate,
        "per_device_train_batch_size": setting.batch,
        "max_steps": BUDGET // (setting.batch * SHAPES["horizon"][-1]),
        "torch_compile": True,
    }
    return stock_pretrain(corpus, name, "horizon", seed=seed, **settings | flags)


def loss_with(corpus: Corpus, setting: Setting) -> float:
    """The held-out loss after the budget. Kept on disk, since it does not depend on timing."""
    name = f"sweep-{setting.rate:g}-{setting.batch}"
    result = corpus.work / f"{name}.loss"
    if not result.exists():
        run = train_stock(corpus, name, setting, seed=0)
        result.write_text(str(corpus.held_out_loss(run.folder)))
    return float(result.read_text())


def winner(losses: dict[Setting, float]) -> Setting:
    """Of those that tie for the lowest loss, the largest batch, since it is the fastest."""
    tied = [setting for setting, loss in losses.items() if loss < min(losses.values()) + TIE]
    return max(tied, key=lambda setting: (setting.batch, -losses[setting]))


def sweep(corpus: Corpus) -> dict[Setting, float]:
    """Walks downhill in factors of two, and returns the loss of every setting tried."""
    losses: dict[Setting, float] = {}
    best = Setting(1e-3, 8)
    while untried := [near for near in (best, *best.neighbours()) if near not in losses]:
        losses |= {setting: loss_with(corpus, setting) for setting in untried}
        best = winner(losses)
    return losses
