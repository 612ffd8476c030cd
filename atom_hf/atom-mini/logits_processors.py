"""The rest of a checkpoint's generation config: followed as transformers would, or refused."""

import re
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any, TypeVar

import torch
import transformers as hf  # which imports each processor only when it is first named
from torch import Tensor

from .errors import AtomError
from .sampling import Sampling

Processor = Callable[[Tensor, Tensor], Tensor]  # [1, length] ids, [1, vocabulary] logits -> logits
T = TypeVar("T")

# Both tables are in the order of `generate`. Of the arguments: the field's value, the prompt's
# length, the greatest total length and the end tokens.
PROCESSORS: dict[str, Callable[[Any, int, int, list[int]], Processor]] = {
    "sequence_bias": lambda bias, *_: hf.SequenceBiasLogitsProcessor(bias),
    "no_repeat_ngram_size": lambda size, *_: hf.NoRepeatNGramLogitsProcessor(size),
    "bad_words_ids": lambda ids, start, end, eos: hf.NoBadWordsLogitsProcessor(ids, eos),
    "min_length": lambda length, start, end, eos: hf.MinLengthLogitsProcessor(length, eos),
    "forced_eos_token_id": lambda ids, start, end, eos: hf.ForcedEOSTokenLogitsProcessor(end, ids),
    "suppress_tokens": lambda ids, *_: hf.SuppressTokensLogitsProcessor(ids),
    "begin_suppress_tokens": lambda ids, start, *_: hf.SuppressTokensAtBeginLogitsProcessor(
        ids, start
    ),
}
# These follow top-p, and only when sampling.
WARPERS = {
    "min_p": "MinPLogitsWarper",
    "typical_p": "TypicalLogitsWarper",
    "epsilon_cutoff": "EpsilonLogitsWarper",
    "eta_cutoff": "EtaLogitsWarper",
}
FOLLOWED = {*PROCESSORS, *WARPERS, *(field.name for field in fields(Sampling))}
FOLLOWED |= {"do_sample", "max_length", "stop_strings", "eos_token_id"}
# Caches, outputs, speculative decoding, and what counts only in a beam search, which is refused.
HARMLESS = re.compile(
    r"_.*|.*(cache|compile|assistant_|lookbehind|_version).*|(output|return|prefill)_.*"
    r"|(pad|bos|decoder_start)_token_id|prompt_lookup_num_tokens|max_matching_ngram_size"
    r"|renormalize_logits|remove_invalid_values|early_stopping|length_penalty|low_memory"
)
OFF_AT_ONE = {"num_beams", "num_beam_groups", "num_return_sequences", "guidance_scale"}
OFF_AT_ONE |= {"typical_p", "encoder_repetition_penalty"}
LIBRARY_DEFAULTS = vars(hf.GenerationConfig())


def fields_in_force(config: hf.GenerationConfig) -> dict[str, Any]:
    """The fields that change the text. One that is unknown here is refused, however new it is."""
    found = {}
    for name, default in LIBRARY_DEFAULTS.items():
        value = getattr(config, name, None)
        off = None if name.endswith("token_id") else 1 if name in OFF_AT_ONE else 0
        if value in (None, default, off, []) or HARMLESS.fullmatch(name):
            continue
        if name not in FOLLOWED:
            raise AtomError(
                f"The model's generation config sets {name}, which generate_text cannot follow. "
                f"Use model.generate, or remove {name} from generation_config.json."
            )
        found[name] = value
    return found


def build_processors(
    stored: dict[str, Any], start: int, end: int, end_ids: list[int]
) -> list[Processor]:
    names = [name for name in PROCESSORS if name in stored]
    return [_build(name, PROCESSORS[name], stored[name], start, end, end_ids) for name in names]


def build_warpers(stored: dict[str, Any]) -> list[Processor]:
    names = [name for name in WARPERS if name in stored]
    return [_build(name, getattr(hf, WARPERS[name]), stored[name]) for name in names]


def build_criterion(
    stored: dict[str, Any], tokenizer: hf.PreTrainedTokenizerFast
) -> Callable[[list[int]], bool] | None:
    """Whether the last token completes one of `stop_strings`. As in `generate`, it is kept."""
    if not stored.get("stop_strings"):
        return None
    criterion = _build("stop_strings", hf.StopStringCriteria, tokenizer, stored["stop_strings"])
    return lambda ids: bool(criterion(torch.tensor([ids]), torch.empty(1, 0)))


def _build(name: str, build: Callable[..., Processor], *arguments: object) -> Processor:
    """A processor whose faults name its field. Some show only once it has seen the logits."""

    def checked(call: Callable[..., T], *given: object) -> T:
        try:
            return call(*given)
        except (ValueError, TypeError, IndexError) as error:
            raise AtomError(f"The generation config has a faulty {name}: {error}") from error

    return partial(checked, checked(build, *arguments))
