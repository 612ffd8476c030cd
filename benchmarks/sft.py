"""SFT response tokens per second on the Atom shape, against TRL and the card's padded batches."""

import json
import random
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from transformers import LlamaConfig, LlamaForCausalLM

from atom_hf import story_prompt
from atom_hf.data.bpe import train_tokenizer
from atom_hf.data.sources import Source
from benchmarks.contestants import STOCK_SETTINGS, Run, llama_config, ours, run, table
from benchmarks.corpus import Corpus, read_stories

EXAMPLES, BATCH, EPOCHS = 32, 32, 4


def prepare(corpus: Corpus) -> tuple[Path, Path, int]:
    """A model folder, a file of examples, and how many response tokens the file holds."""
    model, data = corpus.work / "sft-model", corpus.work / "sft.jsonl"
    tokenizer = train_tokenizer([Source(str(corpus.valid)).locate()], 8192)
    tokenizer.save_pretrained(model)
    LlamaForCausalLM(LlamaConfig.from_json_file(llama_config(corpus, "atom"))).save_pretrained(
        model
    )
    draws, rows = random.Random(0), []
    for story in draws.sample(read_stories(corpus.train), 4 * EXAMPLES):
        # Three of its words, with a few of its sentences standing in for the summary.
        sentences = re.split(r"(?<=[.!?])\s+", story)
        words = draws.sample(sorted(set(re.findall("[a-z]{4,}", story))), 3)
        prompt = story_prompt(words, ["Dialogue"] * ('"' in story), " ".join(sentences[:3]))
        if len(tokenizer.encode(prompt + story)) < 510:
            rows.append({"prompt": prompt, "completion": story})
    data.write_text("".join(json.dumps(row) + "\n" for row in rows[:EXAMPLES]))
    (corpus.work / "sft-held.jsonl").write_text(json.dumps(rows[EXAMPLES]))
    return model, data, sum(len(tokenizer.encode(row["completion"])) + 1 for row in rows[:EXAMPLES])


def measure(corpus: Corpus) -> None:
    """Every step is one epoch, so each contestant's steps hold exactly the same examples."""
    model, data, response_tokens = prepare(corpus)
    common = {"model": model, "data": data, "num_train_epochs": EPOCHS}

    def trl(size: int, **flags: object) -> Run:
        split = {"per_device_train_batch_size": size, "gradient_accumulation_steps": BATCH // size}
        settings = (
            STOCK_SETTINGS | common | split | {"max_length": 512, "gradient_checkpointing": False}
        )
        return run(["-m", "benchmarks.peers.trl_sft"], corpus.work / "sft", **settings | flags)

    grouped = {"train_sampling_strategy": "group_by_length"}
    card = "The card's batches: padded to 512, fp32"
    contestants: dict[str, Callable[[], Run]] = {
        card: partial(trl, 4, pad_to_multiple_of=512, bf16=False, num_train_epochs=2),
        "TRL, one example at once": partial(trl, 1),
        "TRL, 4 at once, grouped by length": partial(trl, 4, **grouped),
        "TRL, packed": partial(trl, 1, packing=True),
        "TRL, one example at once, compiled": partial(trl, 1, torch_compile=True),
        "atom-hf": partial(
            ours, corpus, "sft", "sft", batch_size=BATCH, torch_compile=True,
            eval_data=corpus.work / "sft-held.jsonl", **common,
        ),
    }  # fmt: skip
    paces = {name: contestant().pace(response_tokens) for name, contestant in contestants.items()}
    best = max(pace for name, pace in paces.items() if name.startswith("TRL"))
    table(
        ["SFT, Atom shape", "Response tokens/s", "Of TRL's best", "Of the card's"],
        [
            [name, f"{pace:,.0f}", f"{pace / best:.2f}x", f"{pace / paces[card]:.2f}x"]
            for name, pace in paces.items()
        ],
    )
