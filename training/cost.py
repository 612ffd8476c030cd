"""Estimates of a run's time and memory, before it has taken a step. They are fitted on a CPU."""

import timeit
from pathlib import Path

import torch
from transformers import LlamaConfig

from atom_hf import hardware
from atom_hf.data.cache import cached
from atom_hf.training.config import TrainingConfig

# A step does this share of the arithmetic that the machine does in bare matrix products.
EFFICIENCY = 0.32
OPERATIONS_A_TOKEN = 2e6  # that the rest of its work is worth, whatever the model's size
OVERHEAD_SECONDS = 12  # imports, tokenising and saving
LIBRARY_BYTES = 6e8
FEWEST_CANDIDATES = 1024  # of a sampled softmax. With half as many, the loss is 2% higher.


def training_seconds(time: float) -> float:
    """What is left of a whole command's time for its steps."""
    return max(time - OVERHEAD_SECONDS, time / 4)


def saving_seconds(parameters: int) -> float:
    """For the last checkpoint, the model, its card and a sample."""
    return 2 + 6e-8 * parameters


def with_shortcuts(config: TrainingConfig, vocab_size: int) -> TrainingConfig:
    """They need Muon's start. A GPU takes none by default, since they rule out CUDA graphs."""
    if (config.sampled_softmax or 0) >= vocab_size:
        config = config.changed(sampled_softmax=0)
    if config.model or config.optim or config.optimizer == "adamw":
        return config.changed(grow_layers=None)
    pays = config.task == "pretrain" and hardware.device_type(config.use_cpu) == "cpu"
    size = max(FEWEST_CANDIDATES, vocab_size // 8)
    sampled = size if pays and vocab_size >= 3 * size else 0
    return config.with_defaults(grow_layers=pays, sampled_softmax=sampled)


def tokens_per_second(
    config: TrainingConfig, parameters: int, vocab_size: int, width: int
) -> float:
    if sampled := with_shortcuts(config, vocab_size).sampled_softmax:
        parameters -= (vocab_size - sampled) * width
    # An adapter's frozen weights need no gradients of their own.
    operations = (4 if config.lora_rank else 6) * parameters + OPERATIONS_A_TOKEN
    return EFFICIENCY * _operations_per_second(config) * hardware.processes() / operations


def memory_bytes(
    config: TrainingConfig, shape: LlamaConfig, parameters: int, tokens: float
) -> float:
    """With `tokens` in a micro-batch. A trained weight has a gradient and up to two moments."""
    per_parameter = 4 if config.lora_rank else 12 if config.optimizer == "muon" else 16
    return (
        LIBRARY_BYTES + per_parameter * parameters + tokens * hardware.activation_bytes(shape) / 2
    )


def _operations_per_second(config: TrainingConfig) -> float:
    """Measured once and kept, so that every process, and every run, makes the same plan."""
    device = hardware.device_type(config.use_cpu)
    precision = hardware.choose_precision(device, config.bf16, config.fp16)
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]

    def measure(folder: Path) -> None:
        rows = 2048 if device == "cpu" else 2**16
        left, right = (
            torch.ones(size, dtype=dtype, device=device) for size in ((rows, 256), (256, 768))
        )
        seconds = min(timeit.repeat(lambda: (left @ right)[0, 0].item(), number=1, repeat=40))
        (folder / "rate").write_text(str(2 * left.numel() * right.shape[1] / seconds))

    folder = cached("speed", (hardware.describe_hardware(device), precision), measure)
    return float((folder / "rate").read_text())
