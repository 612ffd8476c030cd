import json

import pytest

from tests.support import PUBLISHED, STORIES, pairs, write_jsonl

SHAPE = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
    "max_position_embeddings": 32,
    "vocab_size": 300,
}


@pytest.fixture
def commands(tmp_path):
    """A small run of each kind, with the default optimizer and four steps to an epoch."""
    (tmp_path / "shape.json").write_text(json.dumps(SHAPE))
    text = write_jsonl(tmp_path / "text.jsonl", [{"text": story[:40]} for story in STORIES[:14]])
    sft = ["sft", "--model", PUBLISHED, "--data", write_jsonl(tmp_path / "pairs.jsonl", pairs())]
    kinds = {
        "pretrain": ["pretrain", "--shape", tmp_path / "shape.json", "--data", text],
        "sft": sft,
        "lora": [*sft, "--lora_rank", 4],
    }
    return {name: [*words, "--batch_size", 4, "--threads", 1] for name, words in kinds.items()}
