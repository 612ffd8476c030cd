"""What each optimisation is worth: the same job with it and without, in turns."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from statistics import median
from unittest.mock import patch

import torch

import atom_hf
from benchmarks.contestants import SMOLLM2, ours_from_scratch, table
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


def start(corpus: Corpus) -> None:
    """These save steps, so the run without each also gets half as many again."""

    def loss(tokens: int) -> str:
        run = atom_hf.pretrain(
            corpus.train,
            hidden_size=128,
            num_hidden_layers=2,
            max_tokens=tokens,
            sampled_softmax=0,
            tokenizer_documents=100_000,
            eval_strategy="no",
            output_dir=corpus.work / "start",
            overwrite=True,
        )
        return f"{run.results['eval_loss']:.3f}"

    module = "atom_hf.training.initialisation"
    changes: dict[str, AbstractContextManager[object]] = {
        "As it is": nullcontext(),
        "No wired heads": patch(f"{module}.wire_heads"),
        "Random embeddings": patch(f"{module}.pmi_embeddings", lambda _, *size: torch.randn(size)),
    }
    budgets = (SHORT_RUN, SHORT_RUN * 3 // 2)
    rows: list[list[object]] = []
    for name, change in changes.items():
        with change:
            rows.append([name, *map(loss, budgets)])
    table(["The start", *(f"{tokens:,} tokens" for tokens in budgets)], rows)


def shortcuts(corpus: Corpus) -> None:
    """Each run has the same time, so what a shortcut costs a token counts against what it saves."""
    changes: dict[str, dict[str, object]] = {
        "As it is": {},
        "All layers from the start": {"grow_layers": False},
        "The whole softmax": {"sampled_softmax": 0},
    }
    ours_from_scratch(corpus, "shortcuts", "horizon", dry_run=True)  # which caches the tokens
    rows: list[list[object]] = []
    for name, flags in changes.items():
        run = ours_from_scratch(corpus, "shortcuts", "horizon", time="90s", **flags)
        loss = corpus.held_out_loss(run.folder)
        rows.append([name, f"{run.seconds:.0f}", f"{run.tokens:,}", f"{loss:.3f}"])
    table(["Horizon shape, --time 90s", "Seconds", "Tokens", "Held-out loss"], rows)
