"""What a model writes, during its training and after it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from transformers import (
    LlamaForCausalLM,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from atom_hf.modeling.generation import generate_text
from atom_hf.task_record import is_task_model
from atom_hf.training.inputs import Inputs

logger = logging.getLogger(__name__)

SHORT = 24  # tokens


def sample(inputs: Inputs, tokens: int, with_prompt: bool = True) -> str:
    """The model's own continuation of a validation prompt, or of a document's first tokens."""
    data, model, tokenizer = inputs.data, inputs.start.model, inputs.start.tokenizer
    sequence = (data.validation if len(data.validation) else data.train)[0]
    prompt_tokens = int((sequence["trained"] > 0).argmax()) if "trained" in sequence else 4
    prompt = tokenizer.decode(sequence["input_ids"][:prompt_tokens].tolist())
    with _through_torch(model):
        return generate_text(
            model.eval(),
            tokenizer,
            prompt.removeprefix(tokenizer.eos_token),
            max_new_tokens=tokens,
            temperature=0 if is_task_model(tokenizer) else 0.7,
            top_k=50,
            seed=0,
            return_full_text=with_prompt,
        )


class ShowSamples(TrainerCallback):
    """Logs a short sample after each validation but the last."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs

    def on_evaluate(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **unused: object,
    ) -> None:
        if state.global_step < state.max_steps and logger.isEnabledFor(logging.INFO):
            logger.info(f"  {sample(self.inputs, SHORT, with_prompt=False)!r}")


@contextmanager
def _through_torch(llama: LlamaForCausalLM) -> Iterator[None]:
    """Runs the stock forward pass, in place of both the packed one and the CPU engine. For a few
    tokens, the engine would take longer to pack the weights or, the first time, to compile."""
    training_pass = vars(llama).get("forward")
    llama.forward = type(llama).forward.__get__(llama)
    try:
        yield
    finally:
        del llama.forward
        if training_pass:
            llama.forward = training_pass
