"""A tokenizer as llguidance needs it."""

import json
from typing import Any
from weakref import WeakKeyDictionary

from llguidance import LLTokenizer

from atom_hf.modeling.errors import AtomError
from atom_hf.task_record import FastTokenizer
from atom_hf.text_encoding import ESCAPE, without_prefix_space

# Beside the tokenizer and not on it, as these cannot be pickled.
_known: WeakKeyDictionary[FastTokenizer, dict[tuple[int, ...], LLTokenizer]] = WeakKeyDictionary()


def vocabulary_of(tokenizer: FastTokenizer, end_ids: list[int]) -> LLTokenizer:
    backend = tokenizer.backend_tokenizer
    size = backend.get_vocab_size()
    ends = [token for token in end_ids if token < size]
    known, key = _known.setdefault(tokenizer, {}), (size, *ends)
    if key not in known:
        try:
            known[key] = LLTokenizer(_verbatim(json.loads(backend.to_str()), ends), size, ends)
        except ValueError as error:
            raise AtomError(
                f"choices and json_schema need a byte-level or byte-fallback tokenizer ({error})."
            ) from error
    return known[key]


def _verbatim(parts: dict[str, Any], end_ids: list[int]) -> str:
    """A tokenizer whose tokens for a text spell that very text, as forced tokens must."""
    normalizer = parts["normalizer"] or {}
    stages = normalizer.get("normalizers", [normalizer])
    spaces = [stage for stage in stages if stage.get("pattern") == {"String": " "}]  # SentencePiece
    parts["normalizer"] = {"type": "Sequence", "normalizers": spaces} if spaces else None
    parts["pre_tokenizer"] = without_prefix_space(parts["pre_tokenizer"])
    vocabulary = parts["model"]["vocab"]
    for token in parts["added_tokens"]:
        name = token["content"]
        token["special"] |= token["id"] in end_ids
        # Under another name, its spelling stays text. llguidance takes any <name> for special.
        if token["special"] or (name.startswith("<") and name.endswith(">")):
            token["content"] = f"<{ESCAPE}{token['id']}>"
            if isinstance(vocabulary, dict) and name in vocabulary:
                vocabulary[token["content"]] = vocabulary.pop(name)
    return json.dumps(parts | {"padding": None, "truncation": None})
