"""What the engine and the story guide cost in quality."""

import json
import random
import time
from statistics import median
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
from atom_hf.stories.annotation import content_words
from atom_hf.stories.request import Request
from benchmarks.contestants import SMOLLM2, table
from benchmarks.corpus import Corpus, read_stories

TRIPLES = 200


def engine_of(model: Any, quantised: bool = False) -> Engine:
    engine = engine_for(model, "int8" if quantised else None)
    assert engine
    return engine


def engine_perplexity(model: Any, windows: np.ndarray, quantised: bool) -> float:
    requests = (EngineRequest(ids, Sampling(0), logprobs_from=1) for ids in windows.tolist())
    scored = engine_of(model, quantised).map(requests)
    return float(np.exp(-np.mean([each.logprobs for each in scored], dtype=np.float64)))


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
    return float(gap), sum(map(str.__eq__, ours, theirs))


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


def triples(corpus: Corpus) -> list[list[str]]:
    """From held-out stories. In every other one, a word gives way to one from Wikipedia."""
    draws = random.Random(1)
    foreign = content_words((corpus.folder / "wikitext2-test.txt").read_text())
    found = [
        draws.sample(content_words(story), 3)
        for story in read_stories(corpus.valid)[200:][:TRIPLES]
    ]
    for words in found[::2]:
        words[draws.randrange(3)] = draws.choice(foreign)
    return found


@torch.no_grad()
def judged_perplexity(judge: Any, texts: list[str]) -> float:
    rows = [judge[1](judge[1].eos_token + text, return_tensors="pt").input_ids for text in texts]
    with torch.autocast("cpu", torch.bfloat16):
        nats = sum(judge[0](ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in rows)
    return float(np.exp(nats / sum(ids.numel() - 1 for ids in rows)))


def guide(corpus: Corpus) -> None:
    (model, tokenizer), asked = atom_hf.load(), triples(corpus)
    guided, seconds = [], []
    for seed, words in enumerate(asked):
        began = time.perf_counter()
        guided.append(atom_hf.write_story(model, tokenizer, words, seed=seed).text)
        seconds.append(time.perf_counter() - began)
    prompts = [atom_hf.story_prompt(words) for words in asked]
    unaided = model.generate_text(tokenizer, prompts, seed=0, return_full_text=False)
    judge = atom_hf.load(SMOLLM2)
    rows: list[list[object]] = []
    for name, texts in (("Unaided", unaided), ("write_story", guided)):
        pairs = zip(asked, texts, strict=True)
        whole = sum(not Request.parse(words).missing(text) for words, text in pairs)
        summaries = sum("Summary:" in text for text in texts)
        rows.append([name, whole, summaries, f"{judged_perplexity(judge, texts):.2f}"])
    table([f"Of {len(asked)} stories", "Hold every word", "Hold Summary:", "Perplexity"], rows)
    print(f"write_story took a median {median(seconds):.2f} s, and at most {max(seconds):.2f} s.\n")
