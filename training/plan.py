"""Resolves everything that a run was not told: its batch, length, rates, precision and so on."""

import logging
import math
from dataclasses import dataclass

from transformers import LlamaConfig

from atom_hf import hardware
from atom_hf.modeling.errors import AtomError
from atom_hf.packed.collator import LONGEST_DEFAULT_WINDOW
from atom_hf.training import cost, repeats
from atom_hf.training.config import TrainingConfig

logger = logging.getLogger(__name__)

SFT_EPOCHS = 3
MOST_VALIDATIONS = 10
VALIDATION_TIME = 0.02  # as a share of the run
FORWARD_COST = 1 / 3  # of a token's validation, as a share of its training
SMALLEST_BATCH, LARGEST_BATCH = 2**11, 2**18  # tokens
SMALLEST_TUNING_BATCH, FEWEST_TUNING_STEPS = 64, 200  # from weights
# Floating-point operations past which compiling repays its cost, by device.
COMPILE_FROM = {"cpu": 3e13, "cuda": 2e16}
FP32_COMPILE_GAIN = 0.1  # beside bf16's, since products take nearly all of a step


@dataclass(frozen=True)
class Plan:
    config: TrainingConfig  # with what was not given filled in
    steps: int  # under --time, the most that could help
    expected_steps: int
    decay_steps: int
    steps_per_epoch: int
    batch_size: int
    tokens: int  # in the expected steps
    eval_tokens: int
    precision: hardware.Precision
    compiled: bool
    recompute: bool
    closing_seconds: float  # under --time: for the last validation, saving, the card and a sample

    @property
    def stable_steps(self) -> int:
        """Those expected before the decay."""
        return self.expected_steps * (self.steps - self.decay_steps) // self.steps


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
    config: TrainingConfig,
    shape: LlamaConfig,
    parameters: int,
    sequences: int,
    data_tokens: int,
    validation_tokens: int = 0,
) -> Plan:
    """The plan for a model and a training set of this many sequences and tokens."""
    device, length = hardware.device_type(config.use_cpu), data_tokens / sequences
    budget = epochs_tokens = _epochs(config, data_tokens) * data_tokens
    speed = math.inf
    if config.time:
        speed = cost.tokens_per_second(config, parameters, shape.vocab_size, shape.hidden_size)
        budget = min(epochs_tokens, cost.training_seconds(config.time) * speed)
    batch = min(_batch_size(config, config.max_tokens or budget, data_tokens, length), sequences)
    micro_batch_tokens = hardware.micro_batch_tokens(device, shape)
    micro_batch, accumulation = _split(config, batch, max(1, round(micro_batch_tokens / length)))

    rounded = math.floor if config.dataloader_drop_last else math.ceil
    steps_per_epoch = rounded(sequences / batch)
    if config.max_tokens:
        steps = max(1, int(config.max_tokens / (length * batch)))
    else:
        steps = config.max_steps or math.ceil(_epochs(config, data_tokens) * steps_per_epoch)
    expected_steps = math.ceil(steps * (budget / epochs_tokens))
    # An epoch's last step may be short.
    mean_batch = (
        min(batch, sequences / steps_per_epoch) if expected_steps >= steps_per_epoch else batch
    )
    tokens = round(expected_steps * mean_batch * length)

    # Validation costs a third of training per token, so this keeps one to about 2% of a run.
    eval_tokens = config.eval_tokens or max(2**15, tokens // 20)
    validated = min(eval_tokens, validation_tokens)
    if validated and not config.eval_strategy:
        interval = _eval_steps(expected_steps, steps_per_epoch, validated / tokens)
        config = config.with_defaults(eval_steps=interval)
    precision = hardware.choose_precision(device, config.bf16, config.fp16)
    gain = FP32_COMPILE_GAIN if precision == "fp32" else 1
    compiled = _compiles(config, device, operations=gain * 6 * parameters * tokens)
    config = _with_rates(config, shape.hidden_size, steps_per_epoch, batch * length)
    config, decay_steps = _with_schedule(config, steps, expected_steps)
    config = cost.with_shortcuts(config, shape.vocab_size)
    if config.grow_layers and not decay_steps:  # which is what calls a short run's last layers in
        config = config.changed(grow_layers=False)
    config = config.with_defaults(load_best_model_at_end=config.save_strategy != "no")
    if config.task == "pretrain" and not config.model:
        config = config.with_defaults(input_noise=repeats.input_noise(parameters, data_tokens))
    resolved = config.changed(
        max_tokens=None,
        num_train_epochs=None,
        max_steps=steps,
        batch_size=batch,
        eval_tokens=eval_tokens,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=accumulation,
        bf16=precision == "bf16",
        fp16=precision == "fp16",
        torch_compile=compiled,
    )
    return Plan(
        config=resolved,
        steps=steps,
        expected_steps=expected_steps,
        decay_steps=decay_steps,
        steps_per_epoch=steps_per_epoch,
        batch_size=batch,
        tokens=tokens,
        eval_tokens=eval_tokens,
        precision=precision,
        compiled=compiled,
        recompute=_recompute(config, activation_memory_ratio=length / max(1, micro_batch_tokens)),
        closing_seconds=FORWARD_COST * validated / speed + cost.saving_seconds(parameters),
    )


def _epochs(config: TrainingConfig, data_tokens: int) -> float:
    """Where no count of tokens or steps sets the length. Under --time, the most that could help."""
    if config.num_train_epochs:
        return config.num_train_epochs
    if config.time:
        return repeats.FINE_TUNING_EPOCHS if config.model else repeats.useful_epochs(data_tokens)
    if config.task == "sft":
        return SFT_EPOCHS
    return 1 if config.model else repeats.default_tokens(data_tokens) / data_tokens


def _eval_steps(steps: int, steps_per_epoch: int, share: float) -> int | None:
    """Validates as often as 2% of the run pays for, where one validation has `share` of its tokens.
    A run that is long, or may overfit, validates up to five times whatever that costs."""
    affordable = int(VALIDATION_TIME / (FORWARD_COST * share))
    least = 5 if steps >= 5000 else min(5, steps // steps_per_epoch)
    times = max(least, min(MOST_VALIDATIONS, affordable, steps // 10))
    return math.ceil(steps / times) if times > 1 else None


def _batch_size(config: TrainingConfig, budget: float, data_tokens: int, length: float) -> int:
    """Larger batches waste tokens early on but cost less each, so they grow with the budget.
    Repeats do not count."""
    if config.batch_size:
        return config.batch_size
    if micro_batch := config.per_device_train_batch_size:
        return micro_batch * (config.gradient_accumulation_steps or 1) * hardware.processes()
    # With the square root of the tokens, from the smallest at a million. So it is in proportion
    # to the steps, from the smallest at about 500.
    growth = config.max_steps / 500 if config.max_steps else math.sqrt(budget / 1e6)
    growth = min(growth, math.sqrt(data_tokens / 1e6))
    tokens = min(LARGEST_BATCH, SMALLEST_BATCH * 2 ** round(math.log2(max(1, growth))))
    if config.model and not config.max_steps:  # a few steps teach little, however large they are
        tokens = min(tokens, max(SMALLEST_TUNING_BATCH, budget / FEWEST_TUNING_STEPS))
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


def _recompute(config: TrainingConfig, activation_memory_ratio: float) -> bool:
    """By default, only where one sequence's activations exceed what a micro-batch may hold."""
    for asked in (config.activation_checkpointing, config.gradient_checkpointing):
        if asked is not None:
            return asked
    return activation_memory_ratio > 1


def _optimizer(config: TrainingConfig) -> str:
    allows_muon = not (config.lora_rank or config.optim)
    if config.optimizer == "muon" and not allows_muon:
        raise AtomError("--optimizer muon does not combine with --lora_rank or --optim.")
    # Weights that AdamW trained do best with AdamW again.
    return config.optimizer or ("muon" if not config.model and allows_muon else "adamw")


def _with_rates(
    config: TrainingConfig, hidden_size: int, steps_per_epoch: int, batch_tokens: float
) -> TrainingConfig:
    # At the usual epsilon of 1e-8, rounding noise in a near-zero gradient becomes a whole step.
    config = config.with_defaults(optimizer=_optimizer(config), adam_beta2=0.95, adam_epsilon=1e-6)
    if config.optimizer == "muon":
        if config.model:
            return config.with_defaults(
                learning_rate=1e-3, embedding_learning_rate=3e-4, weight_decay=0.0
            )
        # Small batches go with short runs, which gain from bolder steps and a shorter memory.
        rate, momentum = (0.015, 0.8) if batch_tokens <= 2 * SMALLEST_BATCH else (0.01, 0.9)
        if batch_tokens <= SMALLEST_BATCH:  # and the shortest gain the more, the wider the model
            rate = min(0.025, round(rate * math.sqrt(max(1, hidden_size / 128)), 3))
        rate = config.learning_rate or rate
        return config.with_defaults(
            learning_rate=rate,
            embedding_learning_rate=0.02,
            adam_beta1=momentum,
            weight_decay=repeats.weight_decay(rate, steps_per_epoch),
        )
    fine_tuning_scale = 0.5 if config.lora_rank else 0.1
    rate = (fine_tuning_scale if config.model else 0.3) / hidden_size
    return config.with_defaults(learning_rate=rate, weight_decay=0.01)


def _with_schedule(
    config: TrainingConfig, steps: int, expected_steps: int
) -> tuple[TrainingConfig, int]:
    """Also returns the decay's steps. Below 1, it and the warm-up are shares of the run."""
    if not config.lr_scheduler_type:
        config = config.with_defaults(
            lr_scheduler_type="warmup_stable_decay",
            lr_scheduler_kwargs={"decay_type": "linear", "num_decay_steps": 0.7},
        )
    options, warmup = dict(config.lr_scheduler_kwargs or {}), config.warmup_steps
    insists_on_warmup = warmup is not None and "warmup_steps" not in config.from_recipe
    if warmup is None:
        warmup = 0 if config.optimizer == "muon" else 0.05
    warmup = int(warmup * expected_steps if warmup < 1 else warmup)
    decays = config.lr_scheduler_type == "warmup_stable_decay"
    if config.time and not decays:
        raise AtomError(
            f"--time needs the warmup_stable_decay schedule, not {config.lr_scheduler_type}. "
            "Leave out --lr_scheduler_type or, with a recipe, name that schedule."
        )
    decay = _decay_steps(options.get("num_decay_steps", 0.2), steps) if decays else 0
    if warmup and warmup >= steps - decay:
        if insists_on_warmup:
            decay = max(0, steps - warmup)
        else:
            logger.info(f"A warm-up of {warmup} steps does not fit {steps}; using {steps // 10}.")
            warmup = steps // 10
    if decays:
        options["num_decay_steps"] = decay
    return config.changed(warmup_steps=warmup, lr_scheduler_kwargs=options), decay


def _decay_steps(decay: object, steps: int) -> int:
    if not isinstance(decay, int | float) or not 0 <= decay < math.inf:
        raise AtomError(f"num_decay_steps must be a count or a share of the run, not {decay}.")
    is_share = isinstance(decay, float) and decay <= 1
    return min(steps, round(decay * steps if is_share else decay))
