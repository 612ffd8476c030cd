"""Two ways in which a run from scratch does less arithmetic for nearly the same lesson.

Each is a function of the step and the seed, so a resumed or extended run takes the same steps.
"""

import math

import numpy as np
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from atom_hf.packed.sampled_loss import CandidateSampler
from atom_hf.training.data.corpus import Corpus
from atom_hf.training.forward import TrainingForward
from atom_hf.training.initialisation import COUNTED_TOKENS

FIRST_LAYERS = 2  # which hold the wired heads
TOKENS_TO_JOIN = 0.25  # for each parameter of the layers up to that one
# The shares of the peak rate between which the layers join, if the tokens have been too few.
FIRST_CALL, LAST_CALL = 0.55, 0.1


class GrowLayers(TrainerCallback):
    """Progressive depth (Gong et al. 2019): early on, a shallow model learns as much from a token.

    A layer starts as the identity, so skipping it until it joins changes no output.
    """

    def __init__(self, forward: TrainingForward, tokens_a_step: float) -> None:
        layers = forward.model.model.layers
        self.forward, self.layers = forward, len(layers)
        parameters = sum(weight.numel() for weight in layers[0].parameters())
        self.steps_a_layer = TOKENS_TO_JOIN * parameters / tokens_a_step

    def on_step_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        lr_scheduler: LambdaLR,
        **unused: object,
    ) -> None:
        step = state.global_step
        rate = lr_scheduler.lr_lambdas[0](step) if step >= args.warmup_steps else 1
        called = max(0, FIRST_CALL - rate) / (FIRST_CALL - LAST_CALL)
        by_rate = FIRST_LAYERS + math.ceil(called * max(0, self.layers - FIRST_LAYERS))
        self.forward.depth = min(self.layers, max(by_rate, int(step / self.steps_a_layer)))


class SampleVocabulary(TrainerCallback):
    def __init__(self, forward: TrainingForward, corpus: Corpus, size: int) -> None:
        counts = np.bincount(
            corpus.sample(COUNTED_TOKENS), minlength=forward.model.config.vocab_size
        )
        self.forward, self.sampler = forward, CandidateSampler(counts, size)

    def on_step_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **unused: object,
    ) -> None:
        rng = np.random.default_rng([args.seed, state.global_step])
        self.forward.candidates = self.sampler.draw(rng, self.forward.model.device)
