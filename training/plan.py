"""Resolves everything that a run was not told: its batch, length, rates, precision and so on."""

import logging
import math
from dataclasses import dataclass

from transformers import LlamaConfig

from atom_hf import hardware
from atom_hf.modeling.errors import AtomError
from atom_hf.packed.collator import LONGEST_DEFAULT_WINDOW
from atom_hf.packed.forward import Recompute
from atom_hf.training.config import TrainingConfig

logger = logging.getLogger(__name__)

SFT_EPOCHS = 3
# Floating-point operations past which compiling repays its cost, by device.
COMPILE_FROM = {"cpu": 3e13, "cuda": 2e16}


@dataclass(frozen=True)
class Plan:
    config: TrainingConfig  # with what was not given filled in
    steps: int
    steps_per_epoch: int
    batch_size: int
    tokens: int
    eval_tokens: int
    precision: hardware.Precision
    compiled: bool
    recompute: Recompute


def sequence_length(config: TrainingConfig, context: int) -> int:
    length = config.sequence_length or min(context, LONGEST_DEFAULT_WINDOW)
    if length < 2 or (length > context and "sequence_length" not in config.from_recipe):
        raise AtomError(f"--sequence_length must be from 2 to the model's context, {context}.")
    if length > context:
        logger.info(
            f"The recipe's sequence_length is {length}; using this model's context, {context}."
        )
    return min(length, context)


def make_plan(
    config: TrainingConfig, shape: LlamaConfig, parameters: int, sequences: int, data_tokens: int
) -> Plan:
    """The plan for a model and a training set of this many sequences and tokens."""
    device, length = hardware.device_type(config.use_cpu), data_tokens / sequences
    epochs = config.num_train_epochs or (SFT_EPOCHS if config.task == "sft" else 1)
    micro_batch_tokens = hardware.micro_batch_tokens(device, shape)
    batch = min(_batch_size(config, config.max_tokens or epochs * data_tokens, length), sequences)
    micro_batch, accumulation = _split(config, batch, max(1, round(micro_batch_tokens / length)))

    rounded = math.floor if config.dataloader_drop_last else math.ceil
    steps_per_epoch = rounded(sequences / batch)
    if config.max_tokens:
        steps = max(1, int(config.max_tokens / (length * batch)))
    else:
        steps = config.max_steps or math.ceil(epochs * steps_per_epoch)
    # An epoch's last step may be short.
    mean_batch = batch if steps < steps_per_epoch else min(batch, sequences / steps_per_epoch)
    tokens = round(steps * mean_batch * length)

    precision = hardware.choose_precision(device, config.bf16, config.fp16)
    compiled = _compiles(config, device, operations=6 * parameters * tokens)
    resolved = _with_schedule(_with_rates(config, shape.hidden_size), steps).changed(
        max_tokens=None,
        num_train_epochs=None,
        max_steps=steps,
        batch_size=batch,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=accumulation,
        bf16=precision == "bf16",
        fp16=precision == "fp16",
        torch_compile=compiled,
    )
    return Plan(
        config=resolved,
        steps=steps,
        steps_per_epoch=steps_per_epoch,
        batch_size=batch,
        tokens=tokens,
        # Validation costs a third of training per token, so this keeps it to about 2% of a run.
        eval_tokens=config.eval_tokens or max(2**15, tokens // 20),
        precision=precision,
        compiled=compiled,
        recompute=_recompute(config, activation_memory_ratio=length / max(1, micro_batch_tokens)),
    )


def _batch_size(config: TrainingConfig, budget: float, length: float) -> int:
    """Larger batches waste tokens early on but cost less each, so they grow with the budget."""
    if config.batch_size:
        return config.batch_size
    if micro_batch := config.per_device_train_batch_size:
        return micro_batch * (config.gradient_accumulation_steps or 1) * hardware.processes()
    tokens = 4096 * config.max_steps / 1000 if config.max_steps else 2048 * math.sqrt(budget / 1e6)
    tokens = 2 ** round(math.log2(min(max(tokens, 2048), 2**18)))
    return max(1, round(tokens / length))


def _split(config: TrainingConfig, batch: int, fitting: int) -> tuple[int, int]:
    """Returns (micro-batch size, accumulation steps), where `fitting` sequences fit in memory."""
    per_process = batch / hardware.processes()
    given, accumulation = config.per_device_train_batch_size, config.gradient_accumulation_steps
    if given or not accumulation:
        accumulation = math.ceil(per_process / (given or fitting))
    return math.ceil(per_process / accumulation), accumulation


def _compiles(config: TrainingConfig, device: str, operations: float) -> bool:
    if config.torch_compile is None:
        repays = operations / hardware.processes() > COMPILE_FROM.get(device, math.inf)
        return repays and hardware.can_compile(device)
    if config.torch_compile and not hardware.can_compile(device):
        raise AtomError("--torch_compile needs g++ and Python's headers, and Triton on a GPU.")
    return config.torch_compile


def _recompute(config: TrainingConfig, activation_memory_ratio: float) -> Recompute:
    """By default, only where one sequence's activations exceed what a micro-batch may hold."""
    for asked in (config.activation_checkpointing, config.gradient_checkpointing):
        if asked is not None:
            return "layers" if asked else "nothing"
    if activation_memory_ratio > 2:
        return "layers"
    return "selective" if activation_memory_ratio > 1 else "nothing"


def _optimizer(config: TrainingConfig) -> str:
    allows_muon = not (hardware.is_sharded(config.fsdp) or config.lora_rank or config.optim)
    if config.optimizer == "muon" and not allows_muon:
        raise AtomError("--optimizer muon does not combine with FSDP, --lora_rank or --optim.")
    # Weights that AdamW trained do best with AdamW again.
    return config.optimizer or ("muon" if config.shape and allows_muon else "adamw")


def _with_rates(config: TrainingConfig, hidden_size: int) -> TrainingConfig:
    # At the usual epsilon of 1e-8, rounding noise in a near-zero gradient becomes a whole step.
    config = config.with_defaults(optimizer=_optimizer(config), adam_beta2=0.95, adam_epsilon=1e-6)
    if config.optimizer == "muon":  # whose steps have the same effect at any hidden_size
        scale = 1 if config.shape else 0.1
        return config.with_defaults(
            learning_rate=0.01 * scale, embedding_learning_rate=0.003 * scale, weight_decay=0.0
        )
    fine_tuning_scale = 0.5 if config.lora_rank else 0.1
    rate = (0.3 if config.shape else fine_tuning_scale) / hidden_size
    return config.with_defaults(learning_rate=rate, weight_decay=0.01)


def _with_schedule(config: TrainingConfig, steps: int) -> TrainingConfig:
    """The warm-up and decay in whole steps. Below 1, either may be given as a share of the run."""
    if not config.lr_scheduler_type:
        config = config.with_defaults(
            lr_scheduler_type="warmup_stable_decay",
            lr_scheduler_kwargs={"decay_type": "linear", "num_decay_steps": 0.7},
        )
    options, warmup = dict(config.lr_scheduler_kwargs or {}), config.warmup_steps
    insists_on_warmup = warmup is not None and "warmup_steps" not in config.from_recipe
    if warmup is None:
        warmup = 0 if config.optimizer == "muon" else 0.05
    warmup = int(warmup * steps if warmup < 1 else warmup)
    decays = config.lr_scheduler_type == "warmup_stable_decay"
    decay = _decay_steps(options.get("num_decay_steps", 0.2), steps) if decays else 0
    if warmup and warmup >= steps - decay:
        if insists_on_warmup:
            decay = max(0, steps - warmup)
        else:
            logger.info(f"A warm-up of {warmup} steps does not fit {steps}; using {steps // 10}.")
            warmup = steps // 10
    if decays:
        options["num_decay_steps"] = decay
    return config.changed(warmup_steps=warmup, lr_scheduler_kwargs=options)


def _decay_steps(decay: object, steps: int) -> int:
    if not isinstance(decay, int | float) or not 0 <= decay < math.inf:
        raise AtomError(f"num_decay_steps must be a count or a share of the run, not {decay}.")
    is_share = isinstance(decay, float) and decay <= 1
    return min(steps, round(decay * steps if is_share else decay))
