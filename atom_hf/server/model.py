"""The served model: a request's parameters become completions, prompted as it was trained."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, cast

from atom_hf.constraints.grammar import Grammar
from atom_hf.modeling.completion import Completion
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.interfaces import LanguageModel, TextTokenizer
from atom_hf.modeling.sampling import Sampling
from atom_hf.server.errors import ApiError, unsupported
from atom_hf.server.limits import Limits
from atom_hf.server.parameters import ChatParameters, Parameters, TextParameters
from atom_hf.server.penalties import Penalties, logit_bias
from atom_hf.tasks.prompting import Message, as_messages
from atom_hf.tasks.responder import Responder

TEXT_MAX_TOKENS = 16  # OpenAI's default on /v1/completions
COLDEST = 1e-5  # a lower temperature is greedy; dividing by it could overflow
LONG_TEXT = 4096  # characters, which take a few milliseconds to tokenise
Notify = Callable[[Completion], None]


@dataclass(frozen=True)
class Choice:
    completion: Completion
    grammar: Grammar | None
    echo: str | None = None  # the prompt, if the response starts with it


@dataclass(frozen=True)
class _Prompt:
    content: str | list[int]
    is_framed: bool  # in the model's format, so that its recorded answers apply
    echo: str | None = None


class ServedModel:
    def __init__(
        self,
        name: str,
        model: LanguageModel,
        tokenizer: TextTokenizer,
        quantize: str | None,
        limits: Limits,
    ) -> None:
        self.name, self.limits, self.backend = name, limits, tokenizer.backend_tokenizer
        self.responder = Responder(model, tokenizer, quantize=quantize)
        self.completer, self.prompter = self.responder.completer, self.responder.prompter
        self.is_task = bool(self.prompter.labels or self.prompter.schema)
        self._temperature = Sampling.resolve(model.generation_config, {}).temperature
        self._max_tokens: int | None = model.generation_config.max_new_tokens

    def choices(self, request: Parameters, notify: Notify) -> list[Choice]:
        """Checked, and not yet started. For a grammar or a label, this can take a while."""
        prompts = self._prompts(request)
        settings = [self._options(request, prompt) for prompt in prompts]
        asked = self._grammar(request, prompts)
        grammars = [asked] * len(prompts) if asked else self._recorded_grammars(request, prompts)
        bias = logit_bias(request, self.completer.vocab_size)
        is_steered = request.logit_bias or request.frequency_penalty or request.presence_penalty
        choices: list[Choice] = []
        for prompt, options, grammar in zip(prompts, settings, grammars, strict=True):
            for _ in range(request.n):
                penalties = Penalties(request, bias) if is_steered else None
                completion = self.completer.complete(
                    prompt.content,
                    grammar=grammar,
                    steer=penalties,
                    index=len(choices),
                    notify=notify,
                    **options,
                )
                self._check_length(len(completion.prompt_ids), "prompt")
                if penalties:
                    penalties.written = completion.tokens
                choices.append(Choice(completion, grammar, prompt.echo))
        self._check_logprobs(request, choices, options["max_new_tokens"])
        return choices

    def _prompts(self, request: Parameters) -> list[_Prompt]:
        if isinstance(request, ChatParameters):
            return [self._framed([item.for_template() for item in request.messages], "messages")]
        assert isinstance(request, TextParameters)
        return [self._text_prompt(prompt, request.echo) for prompt in request.prompt]

    def _framed(self, messages: Sequence[Message], param: str) -> _Prompt:
        read = messages
        if self.prompter.is_single_turn:
            read = [*takewhile(lambda item: item["role"] == "system", messages[:-1]), messages[-1]]
        if len(text := "\n".join(message["content"] for message in read)) > LONG_TEXT:
            self._check_text(text, param)
        try:
            ids = self.prompter.ids(messages)
        except AtomError as error:
            raise ApiError(str(error), param) from None
        search = self.responder.search
        self._check_length(len(ids) + (search.depth - 1 if search else 0), param)
        return _Prompt(ids, is_framed=True)

    def _text_prompt(self, prompt: str | list[int], echo: bool) -> _Prompt:
        if isinstance(prompt, str):
            if self.is_task and not echo:
                return self._framed(as_messages(prompt), "prompt")
            if echo or len(prompt) > LONG_TEXT:
                self._check_text(prompt, "prompt")
            return _Prompt(prompt, False, prompt if echo else None)
        self._check_length(len(prompt), "prompt")
        if min(prompt) < 0 or max(prompt) >= (size := self.completer.vocab_size):
            raise ApiError(f"Token ids must be from 0 to {size - 1}.", "prompt")
        text = self.backend.decode(prompt, skip_special_tokens=False) if echo else None
        return _Prompt(prompt, False, text)

    def _check_text(self, text: str, param: str) -> None:
        """Unlike `encode`, this call lets other threads run while it reads a long text."""
        start = text[: 8 * self.completer.context]  # of most texts, about twice what fits
        for part in dict.fromkeys([start, text]):
            self._check_length(len(self.backend.encode_batch_fast([part])[0]), param)

    def _check_length(self, tokens: int, param: str) -> None:
        if tokens > (context := self.completer.context):
            raise ApiError(
                f"This model's maximum context length is {context} tokens, and the prompt needs "
                f"at least {tokens}. Shorten it.",
                param,
                "context_length_exceeded",
            )

    def _check_logprobs(self, request: Parameters, choices: list[Choice], max_tokens: int) -> None:
        if request.alternatives is None:
            return
        echoed = sum(len(each.completion.prompt_ids) for each in choices if each.echo is not None)
        count = (echoed + len(choices) * max_tokens) * (request.alternatives + 1)
        if count > (most := self.limits.max_logprobs):
            message = f"That is up to {count:,} log-probabilities, and the limit is {most:,}."
            raise ApiError(f"{message} Ask for fewer tokens or alternatives.", "logprobs")

    def _options(self, request: Parameters, prompt: _Prompt) -> dict[str, Any]:
        temperature = request.temperature
        if temperature is None and request.top_p in (None, 1) and (request.top_k or 0) <= 0:
            temperature = self._temperature  # neutral cuts do not make a greedy model sample
        if request.top_p == 0 or (temperature is not None and temperature < COLDEST):
            temperature = 0
        is_scored = request.alternatives is not None and prompt.echo is not None
        return {
            "max_new_tokens": self._new_tokens(request, prompt),
            "min_new_tokens": request.min_tokens,
            "temperature": temperature,
            "top_p": request.top_p or None,
            "top_k": request.top_k and max(0, request.top_k),
            "repetition_penalty": request.repetition_penalty,
            "seed": request.seed,
            "stop": self._stops(request, prompt) or None,
            "logprobs": request.alternatives,
            "logprobs_from": 1 if is_scored else None,
        }

    def _new_tokens(self, request: Parameters, prompt: _Prompt) -> int:
        name = "max_tokens" if request.max_completion_tokens is None else "max_completion_tokens"
        count, most = getattr(request, name), self.limits.max_tokens
        if count is None:
            room = self._max_tokens or self.completer.context - len(prompt.content)
            count = min(max(room if prompt.is_framed else TEXT_MAX_TOKENS, 1), most)
        if count > most:
            raise ApiError(f"{name} can be at most {most} on this server.", name)
        if request.min_tokens > count:
            raise ApiError(f"min_tokens can be at most {name}, which is {count}.", "min_tokens")
        return count

    def _stops(self, request: Parameters, prompt: _Prompt) -> list[str]:
        labels = self.prompter.labels if prompt.is_framed else None
        stops = [s for s in request.stop if not labels or any(s in label for label in labels)]
        if request.json_schema is not None or (prompt.is_framed and self.is_task):
            for name, value in (("stop", stops), ("min_tokens", request.min_tokens)):
                if value:
                    raise unsupported(name, "a label or a JSON answer ends where it is whole.")
        return stops

    def _grammar(self, request: Parameters, prompts: list[_Prompt]) -> Grammar | None:
        if (schema := request.json_schema) is None:
            return None
        param, most = "response_format", self.limits.max_schema_bytes
        if self.prompter.labels and any(prompt.is_framed for prompt in prompts):
            raise unsupported(param, "this model answers only with its labels.")
        if request.response_format and request.response_format.type == "json_object":
            schema = self.prompter.schema or schema
        elif len(text := json.dumps(schema)) > most:
            raise ApiError(f"A schema can be at most {most:,} bytes.", param)
        elif '"patternProperties":' in text:  # answers are checked with `re`, which can backtrack
            raise unsupported(param, "its schema has patternProperties.")
        try:
            return self.prompter.grammar(json_schema=schema)
        except AtomError as error:
            raise ApiError(str(error), param, "invalid_json_schema") from None

    def _recorded_grammars(
        self, request: Parameters, prompts: list[_Prompt]
    ) -> list[Grammar | None]:
        """What each prompt's answer is kept to, if the model was tuned for a task."""
        if not (self.is_task and any(prompt.is_framed for prompt in prompts)):
            return [None] * len(prompts)
        if request.temperature or request.logit_bias or not self.responder.search:
            return [self.prompter.grammar() if prompt.is_framed else None for prompt in prompts]
        # The likeliest label, as `classify` gives it. Writing it out yields its log-probabilities.
        framed = (cast(list[int], prompt.content) for prompt in prompts if prompt.is_framed)
        labels = (reply.text or "" for reply in self.responder.replies(framed))
        return [self.prompter.grammar([next(labels)]) if p.is_framed else None for p in prompts]
