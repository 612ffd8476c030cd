"""A plan in a few lines, as a run announces it and `--dry_run` prints it."""

from collections.abc import Sequence

from tqdm import tqdm

from atom_hf import hardware
from atom_hf.training import cost
from atom_hf.training.inputs import Inputs
from atom_hf.training.plan import Plan
from atom_hf.training.shortcuts import FIRST_LAYERS


def describe(plan: Plan, inputs: Inputs) -> str:
    config, model, steps = plan.config, inputs.start.model, plan.expected_steps
    shape, parameters = model.config, model.num_parameters()
    machine = hardware.describe_hardware(hardware.device_type(config.use_cpu))
    size = [
        f"{parameters:,} parameters",
        f"{shape.num_hidden_layers} layers of width {shape.hidden_size}",
        f"vocabulary {shape.vocab_size:,}",
        f"context {shape.max_position_embeddings:,}",
        config.lora_rank and f"an adapter of rank {config.lora_rank}",
    ]
    length = (
        f"{'about ' * bool(config.time)}{plan.tokens:,} tokens in {steps:,} steps of "
        f"{plan.batch_size} sequences ({steps / plan.steps_per_epoch:.2f} epochs)"
    )
    rates = [
        config.optimizer,
        f"rate {config.learning_rate:.2g}",
        f"weight decay {config.weight_decay:.2g}",
        config.input_noise and steps > plan.steps_per_epoch and "noise on repeats",
        config.grow_layers and shape.num_hidden_layers > FIRST_LAYERS and "growing layers",
        config.sampled_softmax and "sampled softmax",
    ]
    threads = f", {machine['threads']} threads" if machine["device"] == "cpu" else ""
    device = [
        f"{machine['device']} ({machine['name']}{threads})",
        plan.precision,
        plan.compiled and "compiled",
        f"{machine['processes']} process(es)",
    ]
    lines: dict[str, Sequence[object]] = {
        "Model": size,
        "Training": [length],
        "Optimizer": rates,
        "Device": device,
    }
    return "\n".join(
        f"{name:<10} {', '.join(str(part) for part in parts if part)}"
        for name, parts in lines.items()
    )


def describe_cost(plan: Plan, inputs: Inputs) -> str:
    config, model = plan.config, inputs.start.model
    shape, parameters = model.config, model.num_parameters()
    rate = cost.tokens_per_second(config, parameters, shape.vocab_size, shape.hidden_size)
    seconds = cost.OVERHEAD_SECONDS + plan.tokens / rate
    micro_batch = plan.tokens / plan.expected_steps / (config.gradient_accumulation_steps or 1)
    memory = cost.memory_bytes(config, shape, parameters, micro_batch / hardware.processes())
    return f"{'Expected':<10} about {tqdm.format_interval(seconds)} and {memory / 1e9:.1f} GB"
