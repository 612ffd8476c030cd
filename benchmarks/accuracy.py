"""What the engine costs in quality."""

import json
from typing import Any

import numpy as np
import torch

import atom_hf
from atom_hf.data.encoding import Encoder
from atom_hf.data.records import Documents
from atom_hf.data.sources import Source
from atom_hf.data.store import open_store
from atom_hf.engine.lockstep import Lockstep
from atom_hf.engine.scheduler import Engine
from atom_hf.engine.torch_model import engine_for
from atom_hf.modeling.interfaces import Request as EngineRequest
from atom_hf.modeling.sampling import Sampling
from benchmarks.contestants import SMOLLM2, table
from benchmarks.corpus import Corpus


def engine_of(model: Any, quantised: bool = False) -> Engine:
    engine = engine_for(model, "int8" if quantised else None)
    assert engine
    return engine


def engine_perplexity(model: Any, windows: np.ndarray, quantised: bool) -> float:
    requests = (EngineRequest(ids, Sampling(0), logprobs_from=1) for ids in windows.tolist())
    submitted = list(map(engine_of(model, quantised).submit, requests))
    return float(np.exp(-np.mean([each.result().logprobs for each in submitted], dtype=np.float64)))


@torch.no_grad()
def agreement(pair: Any, prompts: list[str], tokens: int) -> tuple[float, int]:
    """The largest difference from torch's next logits, and how many greedy texts are the same."""
    model, tokenizer = pair
    greedy: dict[str, Any] = {"temperature": 0, "max_new_tokens": tokens}
    ids = tokenizer(prompts)["input_ids"]
    logits = [model(torch.tensor([row]), logits_to_keep=1).logits[0].numpy() for row in ids]
    with Lockstep(engine_of(model), ids) as batch:
        gap = np.abs(batch.forward() - np.concatenate(logits)).max()
    ours = atom_hf.generate_text(model, tokenizer, prompts, **greedy)
    with model.lm_head.register_forward_hook(lambda *unused: None):  # which keeps it on torch
        theirs = atom_hf.generate_text(model, tokenizer, prompts, **greedy)
    return float(gap), sum(map(str.__eq__, ours, theirs, strict=True))


def engine(corpus: Corpus) -> None:
    openings = json.loads((corpus.folder / "story-openings.json").read_text())
    rows: list[list[object]] = []
    for name, count in (("atom-mini", None), (SMOLLM2, 32)):
        pair = atom_hf.load(name)
        tokens = open_store(
            Source(str(corpus.valid)).locate(), Encoder(pair[1]), Documents()
        ).tokens
        windows = tokens[: len(tokens) // 256 * 256].reshape(-1, 256)[:count].astype(np.int64)
        exact, rounded = (engine_perplexity(pair[0], windows, int8) for int8 in (False, True))
        gap, same = agreement(pair, openings, 32)
        change = f"{rounded / exact - 1:+.2%} on {windows[:, 1:].size:,} tokens"
        rows.append([name, f"{gap:.1e}", f"{same} of {len(openings)}", change])
    table(["Model", "Largest logit difference", "Same greedy text", "int8 perplexity"], rows)
