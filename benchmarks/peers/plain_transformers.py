"""The plain transformers way to do a job, as a whole process: JOB MODEL ARGUMENT..."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers as hf


def generate(model: Any, tokenizer: Any, tokens: str) -> None:
    inputs = tokenizer("Once upon a time", return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=int(tokens), min_new_tokens=int(tokens))
    print(tokenizer.decode(ids[0]))


@torch.no_grad()
def perplexity(model: Any, tokenizer: Any, data: str) -> None:
    texts = [json.loads(line)["text"] for line in Path(data).read_text().splitlines()]
    ids = [token for row in tokenizer(texts).input_ids for token in (*row, tokenizer.eos_token_id)]
    length = model.config.max_position_embeddings
    windows = torch.tensor(ids[: len(ids) // length * length]).view(-1, length)
    print(torch.stack([model(rows, labels=rows).loss for rows in windows.split(4)]).mean().exp())


if __name__ == "__main__":
    job, folder, *arguments = sys.argv[1:]
    loaded = (
        hf.AutoModelForCausalLM.from_pretrained(folder),
        hf.AutoTokenizer.from_pretrained(folder),
    )
    {"generate": generate, "perplexity": perplexity}[job](*loaded, *arguments)
