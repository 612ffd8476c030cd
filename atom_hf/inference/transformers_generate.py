"""`model.generate` on the CPU engine, as a `custom_generate` loop.

transformers still prepares the inputs, the logits processors and the stopping criteria. The loop
takes the quickest way that honours them: sampling in the kernels, or else a step at a time.
"""

import copy
import random
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import transformers as hf
from torch import Tensor
from transformers.generation import BaseStreamer, GenerationMode

from atom_hf.engine.lockstep import Lockstep
from atom_hf.engine.scheduler import Engine
from atom_hf.engine.torch_model import engine_for
from atom_hf.modeling.decoding import CachedForward
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.interfaces import Request
from atom_hf.modeling.sampling import Sampling, listed

POSITIONAL = ("inputs", "generation_config", "logits_processor", "stopping_criteria")
# Any other argument that is no setting, such as a cache or embeddings, needs the stock loop.
HANDLED = {*POSITIONAL, "input_ids", "attention_mask", "prefix_allowed_tokens_fn"}
HANDLED |= {"streamer", "tokenizer"}
STOCK_SETTINGS = ("return_dict_in_generate", "token_healing", "cache_implementation")
IN_KERNELS = (
    hf.MinLengthLogitsProcessor,
    hf.MinNewTokensLengthLogitsProcessor,
    hf.RepetitionPenaltyLogitsProcessor,
    hf.TemperatureLogitsWarper,
    hf.TopKLogitsWarper,
    hf.TopPLogitsWarper,
)


def generate(
    model: hf.PreTrainedModel, stock: Callable[..., Any], /, *arguments: Any, **options: Any
) -> Any:
    """Takes and returns what `stock`, the model's inherited `generate`, does."""
    call = dict(zip(POSITIONAL, arguments, strict=False)) | options
    config = _merged_config(model, call)
    is_plain = len(call) == len(arguments) + len(options) and _is_plain_call(model, config, call)
    if not (engine := is_plain and engine_for(model)):
        return stock(*arguments, **options)
    if config.stop_strings is not None:  # a custom loop's call has its tokenizer taken away
        strings = hf.StopStringCriteria(call["tokenizer"], config.stop_strings)
        criteria = hf.StoppingCriteriaList([*(call.get("stopping_criteria") or ()), strings])
        call |= {"stop_strings": None, "stopping_criteria": criteria}

    def loop(
        model: hf.PreTrainedModel,
        input_ids: Tensor,
        logits_processor: hf.LogitsProcessorList,
        stopping_criteria: hf.StoppingCriteriaList,
        generation_config: hf.GenerationConfig,
        **model_kwargs: Any,
    ) -> Tensor:
        mask, streamer = model_kwargs.get("attention_mask"), call.get("streamer")
        batch = _Batch(input_ids, mask, generation_config, stopping_criteria, streamer)
        if not call.get("logits_processor") and set(map(type, logits_processor)) <= {*IN_KERNELS}:
            is_watched = streamer is not None or call.get("stopping_criteria") or config.max_time
            _sample_in_kernels(engine, batch, generation_config, bool(is_watched))
        _sample_in_torch(engine, model, batch, logits_processor, generation_config.do_sample)
        if streamer is not None:
            streamer.end()
        return batch.ids

    return stock(**call | {"custom_generate": loop})


def _merged_config(model: hf.PreTrainedModel, call: dict[str, Any]) -> hf.GenerationConfig:
    config, passed = copy.copy(model.generation_config), call.get("generation_config")
    settings = vars(config)
    if passed is not None:
        settings.update({name: value for name, value in vars(passed).items() if value is not None})
    settings.update({name: value for name, value in call.items() if name in settings})
    return config


def _is_plain_call(
    model: hf.PreTrainedModel, config: hf.GenerationConfig, call: dict[str, Any]
) -> bool:
    given = {name for name, value in call.items() if value is not None and value is not False}
    # Prompt tuning, for one, adds its own inputs here.
    prepare = getattr(model.prepare_inputs_for_generation, "__func__", None)
    if (
        given - HANDLED - vars(config).keys()
        or prepare is not hf.LlamaForCausalLM.prepare_inputs_for_generation
        or any(getattr(config, name, None) for name in STOCK_SETTINGS)
        or (config.stop_strings is not None and "tokenizer" not in given)
        or config.get_generation_mode() not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
    ):
        return False
    ids, mask = call.get("inputs" if "inputs" in given else "input_ids"), call.get("attention_mask")
    if ids is None:
        return mask is None
    context = model.config.max_position_embeddings
    if not (isinstance(ids, Tensor) and ids.ndim == 2 and ids.numel() and ids.shape[1] <= context):
        return False
    # The engine leaves padding out, and a row that is padded on the right goes on from a pad.
    if mask is not None:
        return isinstance(mask, Tensor) and mask.shape == ids.shape and bool(mask[:, -1].all())
    pad = config.pad_token_id  # from which a mask is made, unless it is an end token
    return pad is None or pad in _ids(config.eos_token_id) or pad not in ids[:, -1]


def _ids(value: int | list[int] | Tensor | None) -> list[int]:
    return value.flatten().tolist() if isinstance(value, Tensor) else listed(value)


class _Batch:
    """What the stock loop does with each step's tokens: pad, stream and test for a stop."""

    def __init__(
        self,
        ids: Tensor,
        mask: Tensor | None,
        config: hf.GenerationConfig,
        criteria: hf.StoppingCriteriaList,
        streamer: BaseStreamer | None,
    ) -> None:
        self.ids, self._criteria, self._streamer = ids.long(), criteria, streamer
        kept = torch.ones_like(ids) if mask is None else mask
        self.rows = [row[keep.bool()].tolist() for row, keep in zip(ids, kept, strict=True)]
        self.end_ids = _ids(config.eos_token_id)
        self.pad_id = next(iter(_ids(config.pad_token_id) + self.end_ids), 0)  # else unused
        self.unfinished = [True] * len(ids)

    @property
    def writing(self) -> list[bool]:
        """With no end token, a row that has stopped is not padded, and goes on writing."""
        return self.unfinished if self.end_ids else [any(self.unfinished)] * len(self.rows)

    def append(self, tokens: list[int]) -> None:
        """Takes any number for a row that is not writing."""
        writing = self.writing
        for row, token, is_writing in zip(self.rows, tokens, writing, strict=True):
            if is_writing:
                row.append(token)
        pairs = zip(tokens, writing, strict=True)
        column = torch.tensor([token if is_writing else self.pad_id for token, is_writing in pairs])
        self.ids = torch.cat([self.ids, column[:, None]], dim=1)
        if self._streamer is not None:
            self._streamer.put(column)
        stops = zip(self.unfinished, self._criteria(self.ids, None).tolist(), strict=True)
        self.unfinished = [is_unfinished and not stop for is_unfinished, stop in stops]

    def finish(self, rows: list[list[int]]) -> None:
        """Takes each row's new tokens whole."""
        width = max(map(len, rows))
        padded = [row + [self.pad_id] * (width - len(row)) for row in rows]
        self.ids = torch.cat([self.ids, torch.tensor(padded)], dim=1)
        self.unfinished = [False] * len(rows)


def _sample_in_kernels(
    engine: Engine, batch: _Batch, config: hf.GenerationConfig, is_watched: bool
) -> None:
    """Leaves the batch unfinished if a row outruns the engine, as at the end of the context."""
    width = batch.ids.shape[1]
    most = config.max_length - width
    least = min(most, max(config.min_new_tokens or 0, (config.min_length or 0) - width))
    names = ("repetition_penalty", *(("temperature", "top_k", "top_p") if config.do_sample else ()))
    settings = {name: value for name in names if (value := getattr(config, name)) is not None}
    try:
        sampling = Sampling(
            most, least, **settings | ({} if config.do_sample else {"temperature": 0})
        )
    except AtomError:  # such as top_p=0, which transformers allows
        return
    seed = int(torch.randint(2**62, ())) if config.do_sample else 0
    with ExitStack() as stack:
        generations = []
        for index, row in enumerate(batch.rows):
            rng = random.Random(f"{seed}/{index}")
            generations.append(engine.submit(Request(list(row), sampling, rng, batch.end_ids)))
            stack.callback(generations[-1].cancel)
        if not is_watched and all(one.result().finish_reason != "context" for one in generations):
            return batch.finish([generation.tokens for generation in generations])
        streams = [iter(generation) for generation in generations]
        while any(writing := batch.writing):
            tokens = [next(one, -1) if on else 0 for one, on in zip(streams, writing, strict=True)]
            if -1 in tokens:
                return None
            batch.append(tokens)
            for generation, is_writing in zip(generations, batch.writing, strict=True):
                if not is_writing:
                    generation.cancel()
    return None


def _sample_in_torch(
    engine: Engine,
    model: hf.PreTrainedModel,
    batch: _Batch,
    processors: hf.LogitsProcessorList,
    do_sample: bool,
) -> None:
    def choose(logits: Tensor) -> list[int]:
        scores = processors(batch.ids, logits)
        chosen = scores.softmax(-1).multinomial(1)[:, 0] if do_sample else scores.argmax(-1)
        batch.append(tokens := chosen.tolist())
        return tokens

    def fits() -> bool:
        return any(batch.unfinished) and max(map(len, batch.rows)) <= engine.context

    if fits():
        with Lockstep(engine, [list(row) for row in batch.rows]) as lockstep:
            while fits():
                tokens = choose(torch.tensor(lockstep.forward()))
                pairs = zip(tokens, batch.writing, strict=True)
                lockstep.append([token if is_writing else None for token, is_writing in pairs])
    # The stock loop runs on past the context, where the engine does not.
    forward, new = CachedForward(model), batch.rows
    while any(batch.unfinished):
        new = [[token] for token in choose(forward(new)[:, -1].clone())]
