"""The stories that every contestant trains on, and the one scorer that judges them all."""

import gzip
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import LlamaConfig, LlamaForCausalLM

from atom_hf.hardware import cpu_has_bf16


def read_stories(path: Path) -> list[str]:
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line)["text"].strip() for line in lines]


@dataclass(frozen=True)
class Corpus:
    folder: Path
    work: Path

    @property
    def train(self) -> Path:
        return self.folder / "stories-train.jsonl.gz"

    @property
    def valid(self) -> Path:
        return self.folder / "stories-valid.jsonl"

    @property
    def tokenizer(self) -> Path:
        return self.folder / "tokenizer-8k.json"

    def tokens(self, stories: Path, tokenizer_file: Path | None = None, eos: str = "<eos>") -> Path:
        """An array file of the stories joined by their end token, made on first use."""
        tokenizer_file = tokenizer_file or self.tokenizer
        path = self.work / f"{stories.name}.{tokenizer_file.stem}.npy"
        if not path.exists():
            tokenizer = Tokenizer.from_file(str(tokenizer_file))
            rows = tokenizer.encode_batch_fast(read_stories(stories), add_special_tokens=False)
            end = tokenizer.token_to_id(eos)
            np.save(path, np.concatenate([[*row.ids, end] for row in rows]).astype(np.int32))
        return path

    @torch.inference_mode()
    def held_out_loss(self, folder: Path, stories: Path | None = None) -> float:
        """Mean loss on held-out stories, in windows of the context length, through stock Llama."""
        config = LlamaConfig.from_json_file(folder / "config.json")
        model = LlamaForCausalLM.from_pretrained(folder, config=config)
        length = config.max_position_embeddings
        tokens = torch.from_numpy(np.load(self.tokens(stories or self.valid))).long()
        windows = tokens[: len(tokens) // length * length].view(-1, length)
        with torch.autocast("cpu", torch.bfloat16, enabled=cpu_has_bf16()):
            batches = windows.split(1024 // length)
            total = sum(model(rows, labels=rows).loss.item() * len(rows) for rows in batches)
        return total / len(windows)
