"""The rest of a checkpoint's generation config: followed as transformers would, or refused."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from .errors import AtomError
from .interfaces import TextTokenizer
from .sampling import Sampling

if TYPE_CHECKING:  # torch and transformers are imported only for a config that needs them
    from torch import Tensor

Processor = Callable[["Tensor", "Tensor"], "Tensor"]  # [1, length] ids, [1, vocabulary] logits
T = TypeVar("T")

# Both tables are in the order of `generate`. Each field has its class, and that class's arguments.
PROCESSORS = {
    "sequence_bias": ("SequenceBiasLogitsProcessor", "value"),
    "no_repeat_ngram_size": ("NoRepeatNGramLogitsProcessor", "value"),
    "bad_words_ids": ("NoBadWordsLogitsProcessor", "value", "end_ids"),
    "min_length": ("MinLengthLogitsProcessor", "value", "end_ids"),
    "forced_eos_token_id": ("ForcedEOSTokenLogitsProcessor", "max_length", "value"),
    "suppress_tokens": ("SuppressTokensLogitsProcessor", "value"),
    "begin_suppress_tokens": ("SuppressTokensAtBeginLogitsProcessor", "value", "prompt_length"),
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


def fields_in_force(config: object) -> dict[str, Any]:
    """The fields that change the text. One that is unknown here is refused, however new it is."""
    found = {}
    for name, default in vars(type(config)()).items():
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
    stored: dict[str, Any], prompt_length: int, max_length: int, end_ids: list[int]
) -> list[Processor]:
    known = {"prompt_length": prompt_length, "max_length": max_length, "end_ids": end_ids}
    return [
        _build(name, kind, *(known.get(argument, stored[name]) for argument in arguments))
        for name, (kind, *arguments) in PROCESSORS.items()
        if name in stored
    ]


def build_warpers(stored: dict[str, Any], sampling: Sampling) -> list[Processor]:
    """None unless the config has one that decoders lack. Then all of them, as theirs come first."""
    names = [name for name in WARPERS if name in stored and sampling.temperature]
    warpers = [_build(name, WARPERS[name], stored[name]) for name in names]
    return warpers and [partial(warp, sampling=sampling), *warpers]


def warp(ids: Tensor, logits: Tensor, sampling: Sampling) -> Tensor:
    """[rows, vocabulary] logits after the repetition penalty, temperature, top-k and top-p."""
    import transformers as hf

    if sampling.repetition_penalty != 1:
        penalty = float(sampling.repetition_penalty)
        logits = hf.RepetitionPenaltyLogitsProcessor(penalty)(ids, logits)
    if sampling.temperature == 0:
        return logits
    # With the largest logit at 0, the smallest temperature cannot overflow.
    logits = (logits - logits.amax(-1, keepdim=True)) / max(sampling.temperature, 1e-30)
    if sampling.top_k:
        logits = hf.TopKLogitsWarper(int(sampling.top_k))(ids, logits)
    if sampling.top_p < 1:  # nucleus sampling (Holtzman et al., 2020)
        logits = hf.TopPLogitsWarper(sampling.top_p)(ids, logits)
    return logits


def apply_processors(processors: list[Processor], ids: list[int], logits: np.ndarray) -> None:
    import torch

    context, scores = torch.tensor([ids]), torch.from_numpy(logits)[None]
    for processor in processors:
        scores = processor(context, scores)
    logits[:] = scores[0].numpy()


def build_criterion(
    stored: dict[str, Any], tokenizer: TextTokenizer
) -> Callable[[list[int]], bool] | None:
    """Whether the last token completes one of `stop_strings`. As in `generate`, it is kept."""
    if not stored.get("stop_strings"):
        return None
    import torch

    criterion = _build("stop_strings", "StopStringCriteria", tokenizer, stored["stop_strings"])
    return lambda ids: bool(criterion(torch.tensor([ids]), torch.empty(1, 0)))


def _build(name: str, kind: str, *arguments: object) -> Processor:
    """A processor whose faults name its field. Some show only once it has seen the logits."""

    def checked(call: Callable[..., T], *given: object) -> T:
        try:
            return call(*given)
        except (ValueError, TypeError, IndexError) as error:
            raise AtomError(f"The generation config has a faulty {name}: {error}") from error

    return partial(checked, checked(getattr(import_module("transformers"), kind), *arguments))
