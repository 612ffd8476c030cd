"""Documents and examples to token ids and a loss mask. The ids are those that inference sees."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from tokenizers import Encoding, Tokenizer
from transformers import PreTrainedTokenizerFast

from atom_hf.data.chat import Renderer, conversation_template
from atom_hf.data.documents import Passage
from atom_hf.data.examples import Example
from atom_hf.modeling.prompts import leading_ids, open_sequence
from atom_hf.words import word_pattern

WEIGHTED = 2  # the flag of a trained token whose loss `--word_weight` multiplies
# Put inside a special token's spelling, so that it stays text: the tokenizer looks for special
# tokens first, and only then normalises these noncharacters away.
ESCAPE = "\ufdd0\ufdd1"
T = TypeVar("T")


class Labelled(NamedTuple):
    ids: list[int]
    trained: list[int] | None = None  # 0, 1 or WEIGHTED for each token. None: all are trained.


class Encoder:
    """Encodes in batches, which the tokenizer spreads over the cores."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, end_ids: Sequence[int] = ()) -> None:
        """`end_ids` are the tokens that may close a turn, beside the tokenizer's end token."""
        self.tokenizer, self.specification = tokenizer, tokenizer.backend_tokenizer.to_str()
        self.leading, self.end = leading_ids(tokenizer), tokenizer.eos_token_id
        ends = [token for token in (self.end, *end_ids) if token < len(tokenizer)]
        self.ends = dict(zip(tokenizer.convert_ids_to_tokens(ends), ends, strict=True))
        added = tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special} | self.ends.keys()
        self.spelling = re.compile(f"(?={'|'.join(map(re.escape, special))})(.)", re.DOTALL)
        self.renderers = {
            kind: Renderer(
                tokenizer, conversation_template(tokenizer, kind == "mapped"), [*self.ends]
            )
            for kind in ("chat", "mapped")
        }
        self.backends: dict[tuple[bool, bool], Tokenizer] = {}

    def escape(self, value: T) -> T:
        """The same text, or nested texts, with no special token in it."""
        escaped: Any = value
        if isinstance(value, str):
            escaped = self.spelling.sub(rf"\1{ESCAPE}", value)
        elif isinstance(value, list):
            escaped = [self.escape(item) for item in value]
        elif isinstance(value, dict):
            escaped = {self.escape(key): self.escape(item) for key, item in value.items()}
        return escaped

    def passages(self, passages: list[Passage]) -> list[Labelled]:
        """A special token's spelling means that token, as in a prompt to `generate_text`."""
        encoded = self._encode([(passage.text, passage.opens) for passage in passages])
        return [
            Labelled(self.leading * opens + part.ids + [self.end] * closes)
            for (_, opens, closes), part in zip(passages, encoded, strict=True)
        ]

    def examples(self, examples: list[Example], max_length: int) -> list[list[Labelled]]:
        """Each example's sequences: as a rule one, and none if it is too long."""
        completions = iter(
            self._completions([item for item in examples if item.kind not in self.renderers])
        )
        results = []
        for example in examples:
            is_chat = example.kind in self.renderers
            sequences = self._conversation(example, max_length) if is_chat else [next(completions)]
            results.append([] if len(sequences[-1].ids) > max_length else sequences)
        return results

    def _completions(self, examples: list[Example]) -> list[Labelled]:
        """Prompt and response are encoded apart, so the prompt has `generate_text`'s ids."""
        prompts = [
            self.escape(item.texts[0]) if item.kind == "story" else item.texts[0]
            for item in examples
        ]
        responses = [self.escape(item.texts[1]) for item in examples]
        encoded_prompts = self._encode([(prompt, True) for prompt in prompts])
        encoded_responses = self._encode(
            [(response, False) for response in responses], offsets=True
        )
        results = []
        for example, text, prompt, response in zip(
            examples, responses, encoded_prompts, encoded_responses, strict=True
        ):
            ids, flags = open_sequence(prompt.ids, self.leading, self.end), [1] * len(response)
            for use in filter(None, (word_pattern(word).search(text) for word in example.words)):
                for token in map(response.char_to_token, range(*use.span())):
                    if token is not None:
                        flags[token] = WEIGHTED
            results.append(Labelled([*ids, *response.ids, self.end], [0] * len(ids) + flags + [1]))
        return results

    def _conversation(self, example: Example, max_length: int) -> list[Labelled]:
        """A reply extends the sequence so far only if its own prompt begins with that sequence."""
        escaped = example._replace(
            messages=self.escape(example.messages), tools=self.escape(example.tools)
        )
        sequences: list[Labelled] = []
        for prompt, reply, end in self.renderers[example.kind].turns(escaped):
            encoded = self._encode([(prompt, True), (prompt + reply, True)])
            prompt_ids, joint = (part.ids for part in encoded)
            if prompt_ids and joint[: len(prompt_ids)] == prompt_ids:
                reply_ids = joint[len(prompt_ids) :]
            else:  # a token would straddle the boundary, but at inference the prompt ends there
                reply_ids = self._encode([(reply, False)])[0].ids
            flags = [0] * len(prompt_ids)
            if sequences and prompt_ids[: len(sequences[-1].ids)] == sequences[-1].ids:
                earlier = sequences.pop().trained or []
                flags[: len(earlier)] = earlier
            reply_ids.append(self.ends[end])
            sequences.append(Labelled(prompt_ids + reply_ids, flags + [1] * len(reply_ids)))
            if len(sequences[-1].ids) > max_length:
                break
        return sequences

    def _encode(self, requests: list[tuple[str, bool]], offsets: bool = False) -> list[Encoding]:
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
                    parts[stage] = _without_prefix_space(parts[stage])
            if escaped:
                remove = {"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}
                stages = [remove, *filter(None, [parts["normalizer"]])]
                parts["normalizer"] = {"type": "Sequence", "normalizers": stages}
                for token in parts["added_tokens"]:
                    token["normalized"] &= not self.spelling.match(token["content"])
            self.backends[opens, escaped] = Tokenizer.from_str(json.dumps(parts))
        return self.backends[opens, escaped]


def _without_prefix_space(stage: object) -> object:
    """A tokenizer stage that adds no space before its text, as text that continues needs."""
    if isinstance(stage, list):
        return [_without_prefix_space(item) for item in stage]
    if not isinstance(stage, dict):
        return stage
    if stage.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    off = {"add_prefix_space": False, "prepend_scheme": "never"}
    return {key: off.get(key, _without_prefix_space(value)) for key, value in stage.items()}
