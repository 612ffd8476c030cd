"""Documents and examples to token ids and a loss mask. The ids are those that inference sees."""

from collections.abc import Sequence
from typing import NamedTuple

from transformers import PreTrainedTokenizerFast

from atom_hf.data.chat import Renderer, conversation_template
from atom_hf.data.documents import Passage
from atom_hf.data.examples import Example
from atom_hf.modeling.prompts import leading_ids, open_sequence
from atom_hf.text_encoding import TextEncoder
from atom_hf.words import word_pattern

WEIGHTED = 2  # the flag of a trained token whose loss `--word_weight` multiplies


class Labelled(NamedTuple):
    ids: list[int]
    trained: list[int] | None = None  # 0, 1 or WEIGHTED for each token. None: all are trained.


class Encoder(TextEncoder):
    def __init__(
        self, tokenizer: PreTrainedTokenizerFast, end_ids: Sequence[int] = (), tidies: bool = True
    ) -> None:
        """`end_ids` are the tokens that may close a turn, beside the tokenizer's end token.

        `tidies` says whether responses pass through `tidy_responses`.
        """
        super().__init__(tokenizer.backend_tokenizer, [tokenizer.eos_token_id, *end_ids])
        self.tokenizer, self.tidies = tokenizer, tidies
        self.leading, self.end = leading_ids(tokenizer), tokenizer.eos_token_id
        self.renderers = {
            kind: Renderer(
                tokenizer, conversation_template(tokenizer, kind == "mapped"), [*self.ends]
            )
            for kind in ("chat", "mapped")
        }

    def passages(self, passages: list[Passage]) -> list[Labelled]:
        """A special token's spelling means that token, as in a prompt to `generate_text`."""
        encoded = self.encode([(passage.text, passage.opens) for passage in passages])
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
        encoded_prompts = self.encode([(prompt, True) for prompt in prompts])
        encoded_responses = self.encode([(response, False) for response in responses], offsets=True)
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
            encoded = self.encode([(prompt, True), (prompt + reply, True)])
            prompt_ids, joint = (part.ids for part in encoded)
            if prompt_ids and joint[: len(prompt_ids)] == prompt_ids:
                reply_ids = joint[len(prompt_ids) :]
            else:  # a token would straddle the boundary, but at inference the prompt ends there
                reply_ids = self.encode([(reply, False)])[0].ids
            flags = [0] * len(prompt_ids)
            if sequences and prompt_ids[: len(sequences[-1].ids)] == sequences[-1].ids:
                earlier = sequences.pop().trained or []
                flags[: len(earlier)] = earlier
            reply_ids.append(self.ends[end])
            sequences.append(Labelled(prompt_ids + reply_ids, flags + [1] * len(reply_ids)))
            if len(sequences[-1].ids) > max_length:
                break
        return sequences
