"""Perplexity and bits per byte: of documents cut into windows, or of responses to prompts."""

import hashlib
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
import torch
from tqdm.auto import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from atom_hf.data.encoding import Encoder, Labelled
from atom_hf.data.examples import holds_examples
from atom_hf.data.in_memory import Data
from atom_hf.data.records import Documents, Examples, dropped, read_records
from atom_hf.data.rows import Report
from atom_hf.data.sources import Source
from atom_hf.evaluation.inputs import evaluating, one_source
from atom_hf.evaluation.intervals import Interval, ratio_interval
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.generation import end_tokens
from atom_hf.packed.batch import PackedBatch
from atom_hf.packed.collator import LONGEST_DEFAULT_WINDOW, collate
from atom_hf.packed.forward import PackedForward
from atom_hf.packed.loss import summed_loss

logger = logging.getLogger(__name__)

BATCH_TOKENS = 2048
UNPAIRED = (
    "The model and --baseline tokenise the data differently, so their perplexities cannot be "
    "paired. Evaluate each alone, and compare bits per byte."
)


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    perplexity_interval: Interval | None  # None for too few windows
    bits_per_byte: float
    bits_per_byte_interval: Interval | None
    tokens: int  # that were scored
    windows: int  # or examples
    window: int
    baseline: Perplexity | None = None
    change: float | None = None  # of the perplexity, relative to the baseline's
    change_interval: Interval | None = None


@dataclass(frozen=True)
class _Scores:
    """One entry per window or example."""

    nats: np.ndarray
    tokens: np.ndarray
    text_bytes: np.ndarray
    fingerprint: str  # of the token ids

    def summary(self, window: int, baseline: _Scores | None = None) -> Perplexity:
        if baseline and baseline.fingerprint != self.fingerprint:
            raise AtomError(UNPAIRED)
        bits, gaps = self.nats / math.log(2), self.nats - (baseline or self).nats
        return Perplexity(
            perplexity=math.exp(self.nats.sum() / self.tokens.sum()),
            perplexity_interval=_mapped(math.exp, ratio_interval(self.nats, self.tokens)),
            bits_per_byte=float(bits.sum() / max(1, self.text_bytes.sum())),
            bits_per_byte_interval=ratio_interval(bits, self.text_bytes),
            tokens=int(self.tokens.sum()),
            windows=len(self.tokens),
            window=window,
            baseline=baseline.summary(window) if baseline else None,
            change=math.expm1(gaps.sum() / self.tokens.sum()) if baseline else None,
            change_interval=_mapped(math.expm1, ratio_interval(gaps, self.tokens))
            if baseline
            else None,
        )


def _mapped(function: Callable[[float], float], interval: Interval | None) -> Interval | None:
    return (function(interval[0]), function(interval[1])) if interval else None


def evaluate_perplexity(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerFast,
    data: Data,
    *,
    baseline: tuple[PreTrainedModel, PreTrainedTokenizerFast] | None = None,
    window: int | None = None,
    max_windows: int | None = None,
    batch_size: int | None = None,
    **reading: object,
) -> Perplexity:
    """Scores one source. Of prompts and responses, only the responses are scored, as in `sft`.

    `reading` takes the flags that say how to read the data, such as `text_column`.
    """
    source = one_source(data, reading)
    pairs = [(model, tokenizer), *([baseline] if baseline else [])]
    if baseline and tokenizer.get_vocab() != baseline[1].get_vocab():
        raise AtomError(UNPAIRED)
    context = min(item.config.max_position_embeddings for item, _ in pairs)
    window = min(context, LONGEST_DEFAULT_WINDOW) if window is None else window
    if not 2 <= window <= context:
        raise AtomError(f"--window must be from 2 to the model's context, {context}.")
    for name, value in (("max_windows", max_windows), ("batch_size", batch_size)):
        if value is not None and value < 1:
            raise AtomError(f"--{name} must be above 0, not {value}.")
    form, scores = Examples(window) if holds_examples(source) else Documents(), []
    for item, its_tokenizer in pairs:
        encoder, report = Encoder(its_tokenizer, end_tokens(item, its_tokenizer)), Report()
        sequences = islice(_sequences(source, encoder, form, window, report), max_windows)
        with evaluating(item) as llama:
            scores.append(
                _score(
                    llama, its_tokenizer, sequences, batch_size or max(1, BATCH_TOKENS // window)
                )
            )
    drops, scored = (
        dropped(report.counts, form),
        "responses" if isinstance(form, Examples) else "text",
    )
    logger.info(f"{source.path}: {report}; scored the {scored}{drops and f'; dropped {drops}'}")
    return scores[0].summary(window, *scores[1:])


def _sequences(
    source: Source, encoder: Encoder, form: Documents | Examples, window: int, report: Report
) -> Iterator[Labelled]:
    records = read_records(source, encoder, form, report)
    if isinstance(form, Examples):
        yield from (Labelled(record.ids, record.trained) for record in records)
        return
    ids = chain.from_iterable(record.ids for record in records)
    while len(part := list(islice(ids, window))) > 1:
        yield Labelled(part, [0] + [1] * (len(part) - 1))


@torch.no_grad()
def _score(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerFast,
    sequences: Iterator[Labelled],
    batch_size: int,
) -> _Scores:
    forward, rows, fingerprint = PackedForward(model), [], hashlib.sha256()
    with tqdm(unit=" windows", leave=False, disable=None) as bar:
        while batch := list(islice(sequences, batch_size)):
            packed = collate([{"input_ids": ids, "trained": trained} for ids, trained in batch])
            fingerprint.update(packed["input_ids"].numpy().tobytes())
            rows_of = (packed[name][0] for name in ("input_ids", "position_ids", "labels"))
            on_device = PackedBatch.of(*rows_of).to(model.device)
            counts = [int(np.count_nonzero(trained or ())) for _, trained in batch]
            hidden = forward.hidden_states(on_device).split(counts)
            for states, targets in zip(
                hidden, on_device.tensors.targets.split(counts), strict=True
            ):
                text = tokenizer.backend_tokenizer.decode(targets.tolist())
                loss = summed_loss(states, model.lm_head.weight, targets).item()
                rows.append((loss, len(targets), len(text.encode())))
            bar.update(len(batch))
    nats, tokens, text_bytes = np.transpose(rows)
    if not np.isfinite(nats).all():
        raise AtomError("The model's loss is not finite: its weights are damaged.")
    return _Scores(nats, tokens, text_bytes, fingerprint.hexdigest())
