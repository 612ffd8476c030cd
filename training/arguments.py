"""Turns a plan into `TrainingArguments`, closing the gaps in which the Trainer fails silently."""

import logging
import os
from pathlib import Path

import torch
from accelerate.utils import parse_flag_from_env
from transformers import Trainer, TrainingArguments, get_scheduler
from transformers.integrations import get_reporting_integration_callbacks

from atom_hf import hardware
from atom_hf.devices import announce_device
from atom_hf.modeling.errors import AtomError
from atom_hf.training.config import NO_SHARDING, TrainingConfig
from atom_hf.training.plan import Plan

logger = logging.getLogger(__name__)

GPU_LOGGING_STEPS = 20  # reading the loss makes the host wait for the device


def on_device(config: TrainingConfig) -> TrainingConfig:
    """Chooses and logs where the run will be. `use_cpu` then says so, as the Trainer reads that."""
    told = parse_flag_from_env("ACCELERATE_USE_CPU")
    if (config.use_cpu or told) and config.device in ("cuda", "mps"):
        cause = "--use_cpu" if config.use_cpu else "ACCELERATE_USE_CPU"
        raise AtomError(f"Give {cause} or --device {config.device}, not both.")
    reason = "as ACCELERATE_USE_CPU asks" if told else None
    if config.task == "sft" and not told and hardware.device_type() == "mps":
        reason = "the default for SFT on a Mac, whose GPU keeps a graph for each shape of batch"
    is_cpu = announce_device("cpu" if config.use_cpu else config.device, reason) == "cpu"
    return config.changed(use_cpu=is_cpu)


def check_launch() -> None:
    for name in ("FSDP", "DeepSpeed"):
        if parse_flag_from_env(f"ACCELERATE_USE_{name.upper()}"):
            raise AtomError(f"accelerate was set to use {name}, but {NO_SHARDING}.")


def training_arguments(plan: Plan, output: Path, validates: bool) -> TrainingArguments:
    config, device = plan.config, hardware.device_type(plan.config.use_cpu)
    defaults = {
        "logging_steps": 1 if device == "cpu" else GPU_LOGGING_STEPS,
        "per_device_eval_batch_size": config.per_device_train_batch_size,
        "save_strategy": "steps" if config.save_steps else "no",
        "eval_strategy": "steps" if config.eval_steps else "no",
        "ddp_find_unused_parameters": bool(config.grow_layers),
        "ddp_broadcast_buffers": False,
    }
    fixed = {
        "output_dir": str(output),
        "use_cpu": device == "cpu",
        "logging_nan_inf_filter": False,
        "average_tokens_across_devices": True,
        "save_total_limit": None,  # `Checkpointer` removes old ones, once the new one is whole
        "load_best_model_at_end": False,  # `EarlyStopping` sees to it
        "torch_compile": False,  # `PackedForward` compiles its own parts
    }
    if plan.precision == "fp32":
        os.environ.pop("ACCELERATE_MIXED_PRECISION", None)
    try:
        arguments = TrainingArguments(**defaults | config.training_arguments() | fixed)
    except ValueError as error:
        raise AtomError(str(error)) from error
    _try_out(arguments)
    if arguments.world_size != hardware.processes():
        raise AtomError(
            f"{hardware.processes()} processes were launched but did not join up, so each would "
            "train a model of its own. Launch with torchrun or `accelerate launch --multi_gpu`."
        )
    if arguments.eval_strategy != "no" and not validates:
        raise AtomError(
            "There is too little data to hold any out for validation. Pass --eval_data."
        )
    if arguments.n_gpu > 1:
        logger.info(
            "Using one GPU. To use them all, start the run with `accelerate launch --multi_gpu`."
        )
        arguments._n_gpu = 1  # DataParallel cannot split a packed batch
    return arguments


def _try_out(arguments: TrainingArguments) -> None:
    """Builds what the Trainer builds from flags, so that a bad one fails before any work."""
    flags = "--report_to"
    try:
        for callback in get_reporting_integration_callbacks(arguments.report_to):
            callback()
        flags = "--optim or its settings"
        probe = torch.nn.Linear(2, 2, device=arguments.device)
        kind, options = Trainer.get_optimizer_cls_and_kwargs(arguments, probe)
        optimizer = kind(probe.parameters(), **options)
        flags = "--lr_scheduler_type or --lr_scheduler_kwargs"
        steps = arguments.warmup_steps, arguments.max_steps
        get_scheduler(arguments.lr_scheduler_type, optimizer, *steps, arguments.lr_scheduler_kwargs)
    except (ValueError, TypeError, ImportError, RuntimeError) as error:
        raise AtomError(f"{flags} cannot be used: {str(error).strip()}") from error
