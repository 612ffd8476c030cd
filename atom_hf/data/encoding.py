"""Documents and examples to token ids, with labels from boundaries that are already known."""

import json
from collections import defaultdict
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from atom_hf.data.documents import Passage
from atom_hf.data.examples import Example
from atom_hf.modeling.prompts import leading_ids, open_sequence

WEIGHTED = STRESSED = 2


class Labelled(NamedTuple):
    ids: list[int]
    trained: list[int] | None = None  # 0, 1 or STRESSED for each token. None: all are trained.
    closes: bool = True  # false for all but the last part of a long document
    document_start: int = 0  # records are the same document if they agree from here on


class Encoder:
    """Encodes in batches, which the tokenizer spreads over the cores."""

    def __init__(self, tokenizer: Any) -> None:
        self.specification = tokenizer.backend_tokenizer.to_str()
        self.leading, self.end = leading_ids(tokenizer), tokenizer.eos_token_id
        self.backends: dict[tuple[bool, bool], Tokenizer] = {}

    def passages(self, passages: list[Passage]) -> list[Labelled]:
        encoded = self._encode([(passage.text, passage.opens, False) for passage in passages])
        return [
            Labelled(self.leading * opens + part.ids + [self.end] * closes, closes=closes)
            for (_, opens, closes), part in zip(passages, encoded, strict=True)
        ]

    def examples(self, examples: list[Example]) -> list[Labelled]:
        # Encoded apart, so the prompt has the same ids here as at inference.
        requests = [
            (segment.text, index == 0, segment.markup)
            for example in examples
            for index, segment in enumerate(example.segments)
        ]
        encoded, results = iter(self._encode(requests, offsets=True)), []
        for example in examples:
            ids = open_sequence(next(encoded).ids, self.leading, self.end)
            trained = [0] * len(ids)
            for segment in example.segments[1:]:
                part = next(encoded)
                more = part.ids + [self.end] * segment.trained
                flags = [int(segment.trained)] * len(more)
                for span in segment.stressed:
                    for token in {part.char_to_token(place) for place in range(*span)} - {None}:
                        flags[token] = STRESSED
                ids, trained = ids + more, trained + flags
            # One story may come with several prompts, and must not lie on both sides of a split.
            start = trained.count(0) if example.kind == "story" else 0
            results.append(Labelled(ids, trained, document_start=start))
        return results

    def _encode(self, requests: list[tuple[str, bool, bool]], offsets: bool = False) -> list[Any]:
        """Each request is (text, whether it opens a sequence, whether it is markup)."""
        groups = defaultdict(list)
        for index, (_, opens, markup) in enumerate(requests):
            groups[opens, markup].append(index)
        results: list[Any] = [None] * len(requests)
        for mode, indices in groups.items():
            texts = [requests[index][0] for index in indices]
            backend = self._backend(*mode)
            encode = backend.encode_batch if offsets else backend.encode_batch_fast
            encodings = encode(texts, add_special_tokens=False)
            for index, encoding in zip(indices, encodings, strict=True):
                results[index] = encoding
        return results

    def _backend(self, opens: bool, markup: bool) -> Tokenizer:
        if (opens, markup) not in self.backends:
            parts = json.loads(self.specification) | {"padding": None, "truncation": None}
            if not opens:
                for stage in ("normalizer", "pre_tokenizer"):
                    parts[stage] = _without_prefix(parts[stage])
            backend = self.backends[opens, markup] = Tokenizer.from_str(json.dumps(parts))
            backend.encode_special_tokens = not markup
        return self.backends[opens, markup]


def _without_prefix(stage: Any) -> Any:
    """A tokenizer stage that adds no space before its text, as text that continues needs."""
    if isinstance(stage, list):
        return [_without_prefix(item) for item in stage]
    if not isinstance(stage, dict):
        return stage
    if stage.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    off = {"add_prefix_space": False, "prepend_scheme": "never"}
    return {key: off.get(key, _without_prefix(value)) for key, value in stage.items()}
