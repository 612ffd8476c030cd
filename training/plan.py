"""Resolves everything that a run was not told: its batch, length, rates, precision and so on."""

import json
import logging
import math
from dataclasses import dataclass
from typing import Any

from transformers import LlamaConfig

from atom_hf import hardware
from atom_hf.modeling.errors import AtomError
from atom_hf.packed.collator import LONGEST_DEFAULT_WINDOW
from atom_hf.packed.forward import Recompute
from atom_hf.training.settings import Settings

logger = logging.getLogger(__name__)

SFT_EPOCHS = 3
# Floating-point operations past which compiling repays its cost, by device.
COMPILE_FROM = {"cpu": 3e13, "cuda": 2e16}


@dataclass(frozen=True)
class Plan:
    steps: int
    steps_per_epoch: int
    batch_size: int
    tokens: int
    eval_tokens: int
    optimizer: str
    embedding_learning_rate: float | None
    word_weight: float
    precision: str
    compiled: bool
    recompute: Recompute
    trainer: dict[str, Any]  # `TrainingArguments`
    lean_moments = False  # AdamW's state is always fp32


def sequence_length(settings: Settings, context: int) -> int:
    length = settings.sequence_length or min(context, LONGEST_DEFAULT_WINDOW)
    if length < 2 or (length > context and "sequence_length" in settings.flags):
        raise AtomError(f"--sequence_length must be from 2 to the model's context, {context}.")
    if length > context:
        logger.info(
            f"The recipe's sequence_length is {length}; using this model's context, {context}."
        )
    return min(length, context)


def choose_optimizer(settings: Settings) -> str:
    sharded = hardware.is_sharded(settings.trainer)
    if settings.optimizer == "muon" and (
        sharded or settings.lora_rank or "optim" in settings.trainer
    ):
        raise AtomError("--optimizer muon does not combine with FSDP, --lora_rank or --optim.")
    # Weights that AdamW trained do best with AdamW again.
    fits_muon = settings.shape and not sharded and "optim" not in settings.trainer
    return settings.optimizer or ("muon" if fits_muon else "adamw")


def make_plan(
    settings: Settings, config: LlamaConfig, parameters: int, sequences: int, data_tokens: int
) -> Plan:
    """The plan for a model and a training set of this many sequences and tokens."""
    given, length = settings.trainer, data_tokens / sequences
    for name in ("max_steps", "num_train_epochs", "learning_rate", "per_device_train_batch_size",
                 "gradient_accumulation_steps", "per_device_eval_batch_size"):  # fmt: skip
        if not 0 < given.get(name, 1) < math.inf:
            raise AtomError(f"--{name} must be above 0, not {given[name]}.")
    device, optimizer = hardware.device_type(given), choose_optimizer(settings)
    epochs = given.get("num_train_epochs", SFT_EPOCHS if settings.task == "sft" else 1)
    budget = settings.max_tokens or epochs * data_tokens

    processes = hardware.processes()
    micro_batch_tokens = hardware.micro_batch_tokens(device, config)
    micro = given.get("per_device_train_batch_size")
    accumulation = given.get("gradient_accumulation_steps")
    if settings.batch_size:
        batch = settings.batch_size
    elif micro:
        batch = micro * (accumulation or 1) * processes
    else:
        batch = _default_batch(budget, length, given.get("max_steps"))
    batch = min(batch, sequences)
    if micro or not accumulation:
        micro = micro or max(1, round(micro_batch_tokens / length))
        accumulation = math.ceil(batch / (micro * processes))
    micro = math.ceil(batch / (accumulation * processes))

    drop_last = given.get("dataloader_drop_last")
    steps_per_epoch = sequences // batch if drop_last else math.ceil(sequences / batch)
    step_tokens = length * min(batch, sequences / steps_per_epoch)
    if settings.max_tokens:
        steps = max(1, int(settings.max_tokens / (length * batch)))
    else:
        steps = given.get("max_steps") or math.ceil(epochs * steps_per_epoch)
    tokens = round(steps * (length * batch if steps < steps_per_epoch else step_tokens))

    precision = hardware.choose_precision(device, given)
    compiled = given.get("torch_compile")
    if compiled is None:
        repays = 6 * parameters * tokens / processes > COMPILE_FROM.get(device, math.inf)
        compiled = repays and hardware.can_compile(device)
    elif compiled and not hardware.can_compile(device):
        raise AtomError("--torch_compile needs g++ and Python's headers, and Triton on a GPU.")

    rates = _default_rates(settings, optimizer, config.hidden_size)
    embedding_rate = rates.pop("embedding_learning_rate", None)
    if "lr_scheduler_type" in given:
        rates.pop("lr_scheduler_kwargs")
    trainer = {"seed": 42, "max_grad_norm": 1.0} | rates | given
    trainer.pop("num_train_epochs", None)
    trainer |= {
        "max_steps": steps,
        "per_device_train_batch_size": micro,
        "gradient_accumulation_steps": accumulation,
        "bf16": precision == "bf16",
        "fp16": precision == "fp16",
        "torch_compile": compiled,
    }
    # One sequence's activations, as a multiple of what a micro-batch may hold.
    activation_memory_ratio = length / max(1, micro_batch_tokens)
    return Plan(
        steps=steps,
        steps_per_epoch=steps_per_epoch,
        batch_size=batch,
        tokens=tokens,
        # Validation costs a third of training per token, so this keeps it to about 2% of a run.
        eval_tokens=settings.eval_tokens or max(2**15, tokens // 20),
        optimizer=optimizer,
        embedding_learning_rate=settings.embedding_learning_rate or embedding_rate,
        word_weight=settings.word_weight or 1,
        precision=precision,
        compiled=compiled,
        recompute=_recompute(given, activation_memory_ratio),
        trainer=trainer | _schedule(trainer, steps, settings),
    )


def _recompute(given: dict[str, Any], activation_memory_ratio: float) -> Recompute:
    """By default, only where even one sequence at a time holds too many activations."""
    # The library has a newer and an older name for the flag.
    asked = given.get("activation_checkpointing", given.get("gradient_checkpointing"))
    if asked is not None:
        return "layers" if asked else "nothing"
    if activation_memory_ratio > 2:
        return "layers"
    return "selective" if activation_memory_ratio > 1 else "nothing"


def _default_batch(budget: float, length: float, steps: int | None) -> int:
    """Larger batches waste tokens early on but cost less each, so they grow with the budget."""
    tokens = 4096 * steps / 1000 if steps else 2048 * math.sqrt(budget / 1e6)
    tokens = 2 ** round(math.log2(min(max(tokens, 2048), 2**18)))
    return max(1, round(tokens / length))


def _default_rates(settings: Settings, optimizer: str, hidden_size: int) -> dict[str, Any]:
    schedule = {
        "lr_scheduler_type": "warmup_stable_decay",
        "lr_scheduler_kwargs": {"decay_type": "linear", "num_decay_steps": 0.7},
        "adam_beta2": 0.95,
        # At the usual 1e-8, rounding noise in a near-zero gradient becomes a whole step.
        "adam_epsilon": 1e-6,
    }
    if optimizer == "muon":  # whose steps have the same effect at any width
        scale = 1 if settings.shape else 0.1
        return schedule | {
            "learning_rate": 0.01 * scale,
            "embedding_learning_rate": 0.003 * scale,
            "warmup_steps": 0,
            "weight_decay": 0.0,
        }
    fine_tuning_scale = 0.5 if settings.lora_rank else 0.1
    rate = (0.3 if settings.shape else fine_tuning_scale) / hidden_size
    return schedule | {"learning_rate": rate, "warmup_steps": 0.05, "weight_decay": 0.01}


def _schedule(trainer: dict[str, Any], steps: int, settings: Settings) -> dict[str, Any]:
    """The warm-up and decay in whole steps. Below 1, either may be given as a share of the run."""
    options = trainer.get("lr_scheduler_kwargs") or {}
    try:
        options = dict(json.loads(options) if isinstance(options, str) else options)
    except (ValueError, TypeError) as error:
        raise AtomError(f"--lr_scheduler_kwargs must be a JSON object: {error}.") from error
    warmup = trainer["warmup_steps"]
    warmup = int(warmup * steps if warmup < 1 else warmup)
    if trainer["lr_scheduler_type"] == "warmup_stable_decay":
        decay = options.get("num_decay_steps", 0.2)
        if not isinstance(decay, int | float) or not 0 <= decay < math.inf:
            raise AtomError(f"num_decay_steps must be a count or a share of the run, not {decay}.")
        is_share = isinstance(decay, float) and decay <= 1
        options["num_decay_steps"] = min(steps, round(decay * steps if is_share else decay))
    if warmup >= steps - options.get("num_decay_steps", 0) and warmup:
        if "warmup_steps" in settings.flags:
            if "num_decay_steps" in options:
                options["num_decay_steps"] = max(0, steps - warmup)
        else:
            logger.info(
                f"A warm-up of {warmup} steps does not fit {steps} steps; using {steps // 10}."
            )
            warmup = steps // 10
    return {"warmup_steps": warmup, "lr_scheduler_kwargs": options}
