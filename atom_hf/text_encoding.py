"""Text to token ids for both training and prompting. A special token's spelling can stay text."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tokenizers import Encoding, Tokenizer

# Put inside a special token's spelling, so that it stays text: the tokenizer looks for special
# tokens first, and only then normalises these noncharacters away.
ESCAPE = "\ufdd0\ufdd1"


class TextEncoder:
    """Encodes in batches, which the tokenizer spreads over the cores."""

    def __init__(self, backend: Tokenizer, end_ids: Sequence[int]) -> None:
        self.source = backend
        self.ends = {name: token for token in end_ids if (name := backend.id_to_token(token))}
        added = backend.get_added_tokens_decoder().values()
        special = {token.content for token in added if token.special} | self.ends.keys()
        self.spelling = re.compile(f"(?={'|'.join(map(re.escape, special))})(.)", re.DOTALL)
        self.backends: dict[tuple[bool, bool], Tokenizer] = {}

    @cached_property
    def specification(self) -> str:
        return self.source.to_str()

    def escape[T](self, value: T) -> T:
        """The same text, or nested texts, with no special token in it."""
        escaped: Any = value
        if isinstance(value, str):
            escaped = self.spelling.sub(rf"\1{ESCAPE}", value)
        elif isinstance(value, list):
            escaped = [self.escape(item) for item in value]
        elif isinstance(value, dict):
            escaped = {self.escape(key): self.escape(item) for key, item in value.items()}
        return escaped

    def encode(self, requests: list[tuple[str, bool]], offsets: bool = False) -> list[Encoding]:
        """Each request is (text, whether it opens a sequence)."""
        modes = [(opens, ESCAPE in text) for text, opens in requests]
        encoded = {}
        for mode in set(modes):
            texts = [text for (text, _), own in zip(requests, modes, strict=True) if own == mode]
            backend = self._backend(*mode)
            encode = backend.encode_batch if offsets else backend.encode_batch_fast
            encoded[mode] = iter(encode(texts, add_special_tokens=False))
        return [next(encoded[mode]) for mode in modes]

    def _backend(self, opens: bool, escaped: bool) -> Tokenizer:
        if (opens, escaped) not in self.backends:
            parts = json.loads(self.specification) | {"padding": None, "truncation": None}
            if not opens:
                for stage in ("normalizer", "pre_tokenizer"):
                    parts[stage] = without_prefix_space(parts[stage])
            if escaped:
                remove = {"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}
                stages = [remove, *filter(None, [parts["normalizer"]])]
                parts["normalizer"] = {"type": "Sequence", "normalizers": stages}
                for token in parts["added_tokens"]:
                    token["normalized"] &= not self.spelling.match(token["content"])
            self.backends[opens, escaped] = Tokenizer.from_str(json.dumps(parts))
        return self.backends[opens, escaped]


def without_prefix_space(stage: object) -> object:
    """A tokenizer stage that adds no space before its text, as text that continues needs."""
    if isinstance(stage, list):
        return [without_prefix_space(item) for item in stage]
    if not isinstance(stage, dict):
        return stage
    if stage.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    off = {"add_prefix_space": False, "prepend_scheme": "never"}
    return {key: off.get(key, without_prefix_space(value)) for key, value in stage.items()}
