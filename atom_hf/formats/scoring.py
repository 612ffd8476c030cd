"""Detects a checkpoint's weight layout, as the one under which it predicts English best."""

import logging
import math
from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from atom_hf.formats.options import CHOICES
from atom_hf.formats.roles import WeightLayout
from atom_hf.modeling.errors import AtomError

logger = logging.getLogger(__name__)

# Simple enough for a story model, and its repeats make a model lean on positions.
PASSAGE = (
    "Once upon a time, there was a little girl named Anna. Anna lived in a small house near the "
    "river with her mother and her dog. Every morning, she went to the river to look at the water "
    "and the birds. One day, she saw that the water was very high. She ran back to the house and "
    'told her mother. "The water is very high," said Anna. "We must go up the hill." So Anna, her '
    "mother and her dog went up the hill, and they were safe. The next day, the sun came out and "
    "the water went down. They were happy to go back to their small house near the river."
)
MARGIN = 0.1  # nats a token by which the best layout must beat every other
CONFIDENCE = 3.0  # and standard errors
FLUENT = 0.65  # the most loss, as a share of blind guessing's, that a trained model has


@torch.no_grad()
def detect_layout(
    source: str,
    unknown: list[str],
    given: dict[str, str],
    build: Callable[[WeightLayout], PreTrainedModel],
    tokenizer: PreTrainedTokenizerFast,
) -> WeightLayout:
    losses: dict[WeightLayout, Tensor] = {}
    for choices in product(*(CHOICES[name] for name in unknown)):
        layout = WeightLayout(**given | dict(zip(unknown, choices, strict=True)))
        model = build(layout)
        ids = torch.tensor(tokenizer.encode(PASSAGE)[: model.config.max_position_embeddings])
        logits = model(input_ids=ids[None]).logits[0, :-1]
        losses[layout] = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")
    best, *others = sorted(losses, key=lambda layout: losses[layout].nan_to_num(1e9).mean())
    loss, blind = losses[best].mean(), math.log(len(tokenizer))

    def options(names: list[str]) -> str:
        return " and ".join(f"--{name} {'|'.join(CHOICES[name])}" for name in names)

    if not loss < FLUENT * blind:
        raise AtomError(
            f"{source} predicts English under no reading of its tensors (best loss {loss:.2f}; "
            f"guessing gives {blind:.2f}). Its weights are scrambled, untrained or of another "
            "architecture, or its tokenizer is not theirs. For a sound model of other text, pass "
            f"{options(unknown)} to `atom-hf convert`."
        )
    for other in others:
        gaps = losses[other] - losses[best]
        if gaps.mean() < max(MARGIN, CONFIDENCE * float(gaps.std()) / len(gaps) ** 0.5):
            unsettled = [name for name in unknown if getattr(other, name) != getattr(best, name)]
            raise AtomError(
                f"{source} reads about as well in two ways (loss {loss:.2f} and "
                f"{losses[other].mean():.2f}). Look at its model code, and pass "
                f"{options(unsettled)} to `atom-hf convert`."
            )
    decided = ", ".join(f"{name}={getattr(best, name)}" for name in unknown)
    logger.warning(
        f"{source}: decided {decided} (loss {loss:.2f}; next best {losses[others[0]].mean():.2f})."
    )
    return best
