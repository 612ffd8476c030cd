"""Writes responses and their streamed chunks in OpenAI's form."""

import codecs
import secrets
import time
from collections import defaultdict
from collections.abc import Sequence

from pydantic_core import to_json

from atom_hf.server.jobs import Delta
from atom_hf.server.model import Choice
from atom_hf.server.parameters import Parameters
from atom_hf.server.token_bytes import TokenBytes

Json = dict[str, object]
LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for -inf, which JSON lacks
DONE = b"data: [DONE]\n\n"


def event(data: Json) -> bytes:
    return b"data: %b\n\n" % to_json(data)


class Writer:
    """Of one response."""

    prefix: str
    kind: str
    chunk_kind: str

    def __init__(self, model: str, request: Parameters, tokens: TokenBytes) -> None:
        self.request, self.tokens = request, tokens
        self._head: Json = {
            "id": f"{self.prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_kind if request.stream else self.kind,
            "created": int(time.time()),
            "model": model,
        }
        if request.stream and request.stream_options.include_usage:
            self._head["usage"] = None

    def whole(self, deltas: Sequence[Delta]) -> bytes:
        deltas = sorted(deltas, key=lambda delta: delta.index)
        usage = self._usage([delta.choice for delta in deltas])
        return to_json(self._head | {"choices": list(map(self._choice, deltas)), "usage": usage})

    def chunks(self, deltas: Sequence[Delta]) -> bytes:
        return b"".join(event(self._head | {"choices": [self._choice(each)]}) for each in deltas)

    def last_chunks(self, choices: Sequence[Choice]) -> bytes:
        if not self.request.stream_options.include_usage:
            return DONE
        return event(self._head | {"choices": [], "usage": self._usage(choices)}) + DONE

    def _choice(self, delta: Delta) -> Json:
        logprobs = None if self.request.alternatives is None else self._logprobs(delta)
        rest = {"logprobs": logprobs, "finish_reason": delta.finish_reason}
        return {"index": delta.index, **self._content(delta), **rest}

    def _usage(self, choices: Sequence[Choice]) -> Json:
        firsts = [choice.completion for choice in choices[:: self.request.n]]  # one per prompt
        read = sum(len(completion.prompt_ids) for completion in firsts)
        written = sum(len(choice.completion.tokens) for choice in choices)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
        }

    def _content(self, delta: Delta) -> Json:
        raise NotImplementedError

    def _logprobs(self, delta: Delta) -> Json:
        raise NotImplementedError


class ChatWriter(Writer):
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def chunks(self, deltas: Sequence[Delta]) -> bytes:
        """The role has a chunk of its own: OpenAI's client counts a first chunk's scores twice."""
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        roles = (
            event(self._head | {"choices": [{"index": i, **opening, "finish_reason": None}]})
            for i in (delta.index for delta in deltas if delta.is_first)
        )
        return b"".join(roles) + super().chunks(deltas)

    def _content(self, delta: Delta) -> Json:
        if self.request.stream:
            return {"delta": {"content": delta.text} if delta.text else {}}
        return {"message": {"role": "assistant", "content": delta.text, "refusal": None}}

    def _logprobs(self, delta: Delta) -> Json:
        content = [
            self._entry(token, logprob) | {"top_logprobs": [self._entry(*pair) for pair in top]}
            for token, logprob, top in delta.logprobs
            if not self.tokens.is_special(token)  # which is not in the text either
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        spelling = list(self.tokens(token))
        return {"token": self.tokens.text(token), "logprob": _finite(logprob), "bytes": spelling}


class TextWriter(Writer):
    prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, request: Parameters, tokens: TokenBytes) -> None:
        super().__init__(model, request, tokens)
        self._offsets: defaultdict[int, _Offset] = defaultdict(_Offset)

    def _content(self, delta: Delta) -> Json:
        return {"text": (delta.choice.echo or "") * delta.is_first + delta.text}

    def _logprobs(self, delta: Delta) -> Json:
        """The end token is listed too: lm-eval takes the last entry to be the new token."""
        tokens = [entry.token for entry in delta.logprobs]
        scores: list[float | None] = [_finite(entry.logprob) for entry in delta.logprobs]
        tops: list[dict[str, float] | None] = [
            {self.tokens.text(other): _finite(score) for other, score in [*top, (token, logprob)]}
            for token, logprob, top in delta.logprobs
        ]
        if delta.is_first and delta.choice.echo is not None:  # nothing predicts the first token
            first = delta.choice.completion.prompt_ids[0]
            tokens, scores, tops = [first, *tokens], [None, *scores], [None, *tops]
        offset = self._offsets[delta.index]
        return {
            "tokens": list(map(self.tokens.text, tokens)),
            "token_logprobs": scores,
            "top_logprobs": tops,
            "text_offset": [offset.advance(self.tokens(token)) for token in tokens],
        }


class _Offset:
    """Counts characters, of which one may span several tokens."""

    def __init__(self) -> None:
        self._decoder, self._count = codecs.getincrementaldecoder("utf-8")("replace"), 0

    def advance(self, spelling: bytes) -> int:
        """Returns where the token starts."""
        start = self._count
        self._count += len(self._decoder.decode(spelling))
        return start


def _finite(logprob: float) -> float:
    return max(LEAST_LOGPROB, logprob)
