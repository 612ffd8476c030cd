"""What each optimisation is worth: the same job with it and without, in turns."""

import time
from collections.abc import Callable
from statistics import median
from unittest.mock import patch

import torch

import atom_hf
from atom_hf.training.initialisation import pmi_embeddings
from benchmarks.contestants import SMOLLM2, table
from benchmarks.corpus import Corpus
from benchmarks.decoding import PROMPT, ours

PAIRS = 10
SHORT_RUN = 200_000  # tokens


def measure(corpus: Corpus) -> None:
    packing = _decoding("atom_hf.engine.weights.COMPRESSED_FROM", fine_tuned=False)
    speculation = _decoding("atom_hf.engine.weights.SPECULATE_FROM", fine_tuned=True)
    rows = [
        ["12-bit packing, tokens/s", *_paired(*packing)],
        ["Speculative decoding, tokens/s", *_paired(*speculation)],
    ]
    table(["Trick", "With", "Without", "Median gain"], rows)
    _pmi_embeddings(corpus)


def _paired(on: Callable[[], float], off: Callable[[], float]) -> list[object]:
    """Both median rates, and the median share of the time that is saved."""
    pairs = [(on(), off()) for _ in range(PAIRS)]
    rates = [round(median(side)) for side in zip(*pairs, strict=True)]
    return [*rates, f"{median(1 - without / rate for rate, without in pairs):.0%}"]


def _decoding(threshold: str, fine_tuned: bool) -> list[Callable[[], float]]:
    """SmolLM2's rate as it is, and with the trick's size threshold out of reach."""

    def contestant() -> Callable[[], float]:
        model, tokenizer = atom_hf.load(SMOLLM2, dtype=torch.float32)
        if fine_tuned:  # which leaves weights that bf16 cannot hold
            for weight in model.parameters():
                weight.data.mul_(1 + 1e-4)
        return ours((model, tokenizer), PROMPT, 96)

    on = contestant()
    with patch(threshold, 2**60):
        return [on, contestant()]


def _pmi_embeddings(corpus: Corpus) -> None:
    """This one saves steps, so the run without it also gets half as many again."""

    def train(tokens: int, seed: int) -> tuple[float, float]:
        began = time.perf_counter()
        run = atom_hf.pretrain(
            corpus.train,
            hidden_size=128,
            num_hidden_layers=2,
            max_tokens=tokens,
            seed=seed,
            eval_strategy="no",
            output_dir=corpus.work / "tricks",
            overwrite=True,
        )
        return run.results["eval_loss"], time.perf_counter() - began

    def gaussian(tokens: object, *size: int) -> torch.Tensor:
        return torch.randn(size)

    train(SHORT_RUN // 100, seed=0)  # fills the caches
    rows: list[list[object]] = []
    for name, tokens in (("PMI", SHORT_RUN), ("random", SHORT_RUN), ("random", SHORT_RUN * 3 // 2)):
        embeddings = pmi_embeddings if name == "PMI" else gaussian
        with patch("atom_hf.training.initialisation.pmi_embeddings", embeddings):
            losses, seconds = zip(*(train(tokens, seed) for seed in (1, 2, 3)), strict=True)
        rows.append([name, f"{tokens:,}", f"{median(losses):.3f}", f"{median(seconds):.1f}"])
    table(["Embeddings at the start", "Tokens", "Validation loss", "Seconds"], rows)
