"""Token ids in, token ids out: decoding with a KV cache, on any torch device."""

import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import entry_points

import numpy as np
import torch
from torch import Tensor
from transformers import (
    Cache,
    PreTrainedModel,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from .sampling import Sampling


@dataclass
class Row:
    """One sequence of a batch. The engine reads these fields by name, so they must not change."""

    window: list[int]  # the tokens that the model sees
    draws: random.Random  # its own RNG, so that neither its batch nor the decoder changes its text
    steer: Callable[[np.ndarray], None] | None = None  # changes its logits before each choice
    written: int = 0  # new tokens so far
    active: bool = True


# Takes the rows, the settings and the vocabulary's size, and yields as `decode` does.
Decoder = Callable[[list[Row], Sampling, int], Iterator[list[int]]]


def choose_decoder(model: PreTrainedModel, quantize: str | None) -> Decoder:
    """The CPU engine of the atom-hf package, if it is installed and can run this model."""
    engine = _engine() if model.device.type == "cpu" else None
    compiled = engine(model, quantize) if engine else None
    return compiled or partial(decode, model)


@cache
def _engine() -> Callable[[PreTrainedModel, str | None], Decoder | None] | None:
    for entry in entry_points(group="atom_hf.decoder.v1"):
        with suppress(ModuleNotFoundError):
            return entry.load()
    return None


def decode(
    model: PreTrainedModel, rows: list[Row], sampling: Sampling, vocabulary: int
) -> Iterator[list[int]]:
    """Yields a token for each active row, or -1 if its logits are not finite.

    Between steps, the caller adds the tokens to the windows and deactivates rows.
    """
    ids = _left_padded(rows, model.device)
    lengths = torch.tensor([len(row.window) for row in rows], device=model.device)
    mask = torch.arange(ids.shape[1], 0, -1, device=model.device) <= lengths[:, None]
    past: dict[str, Cache] = {}
    while True:
        with torch.inference_mode():
            positions = (mask.cumsum(-1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
            output = model(**inputs, **past, use_cache=True, logits_to_keep=1)
            # An embedding may have spare rows, which no text decodes to.
            logits = output.logits[:, -1, :vocabulary].float().cpu()
            for row, values in zip(rows, logits.numpy(), strict=True):
                if row.steer:
                    row.steer(values)
            finite = logits.amax(-1, keepdim=True).isfinite()
            ids = _sample(logits, rows, sampling).where(finite, -1)
        yield ids.flatten().tolist()
        kept = [index for index, row in enumerate(rows) if row.active]
        if not kept:
            return
        name = "cache" if "cache" in output else "past_key_values"  # renamed within version 5
        past, ids = {name: output[name]}, ids.to(model.device)
        if len(kept) < len(rows):
            past[name].batch_select_indices(torch.tensor(kept, device=model.device))
            rows, ids, mask = [rows[index] for index in kept], ids[kept], mask[kept]
        mask = torch.nn.functional.pad(mask, (0, 1), value=True)


def _left_padded(rows: list[Row], device: torch.device) -> Tensor:
    # A row is padded with its own first token, which the repetition penalty counts anyway.
    width = max(len(row.window) for row in rows)
    padded = [row.window[:1] * (width - len(row.window)) + row.window for row in rows]
    return torch.tensor(padded, device=device)


def warp(ids: Tensor, logits: Tensor, sampling: Sampling) -> Tensor:
    """[rows, vocabulary] logits after the repetition penalty, temperature, top-k and top-p."""
    if sampling.repetition_penalty != 1:
        logits = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(ids, logits)
    if sampling.temperature == 0:
        return logits
    # With the largest logit at 0, the smallest temperature cannot overflow.
    logits = (logits - logits.amax(-1, keepdim=True)) / max(sampling.temperature, 1e-30)
    if sampling.top_k:
        logits = TopKLogitsWarper(int(sampling.top_k))(ids, logits)
    if sampling.top_p < 1:  # nucleus sampling (Holtzman et al., 2020)
        logits = TopPLogitsWarper(sampling.top_p)(ids, logits)
    return logits


def _sample(logits: Tensor, rows: list[Row], sampling: Sampling) -> Tensor:
    """[rows, vocabulary] logits -> [rows, 1] token ids, by inverse transform sampling."""
    logits = warp(_left_padded(rows, logits.device), logits, sampling)
    if sampling.temperature == 0:
        return logits.argmax(-1, keepdim=True)
    cumulative = logits.softmax(-1).double().cumsum(-1)
    uniform = torch.tensor([[row.draws.random()] for row in rows], dtype=torch.float64)
    return torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)
