"""Builds a run's Trainer, and takes it from the newest checkpoint to a saved model."""

import json
import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PrinterCallback, TrainerCallback, TrainingArguments
from transformers.trainer import DEFAULT_PROGRESS_CALLBACK

from atom_hf.formats import adapters
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.strict_loading import read_json
from atom_hf.training import models
from atom_hf.training.checkpoints import (
    Checkpointer,
    CheckpointingTrainer,
    Interrupted,
    checkpoint_to_resume,
    step_of,
)
from atom_hf.training.config import TrainingConfig
from atom_hf.training.initialisation import initialise
from atom_hf.training.inputs import Inputs, save_inputs
from atom_hf.training.plan import Plan
from atom_hf.training.progress import Progress
from atom_hf.training.run_folder import RunFolder
from atom_hf.training.trainer import AtomTrainer, packed_forward

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    """All that is known of a run before it touches its folder."""

    config: TrainingConfig
    inputs: Inputs
    plan: Plan
    args: TrainingArguments
    recipe: dict[str, Any]
    record: dict[str, Any]


def make_trainer(
    setup: Setup, run: RunFolder, output: Path, callbacks: Sequence[TrainerCallback]
) -> AtomTrainer:
    """The trainer writes to `run`, whose files will end up in `output`."""
    config, args = setup.config, setup.args
    start, data = setup.inputs.start, setup.inputs.data
    args.output_dir = str(run.path)
    model = start.model
    if config.shape and setup.plan.config.optimizer == "muon":
        initialise(model, data.train)
    if config.model and config.lora_rank and config.lora_scale:
        base = Path(config.model).expanduser()
        if start.transient:
            base = run.path / adapters.BASE_COPY
            if args.should_save:
                run.keep_base(start.transient)
        name = str(base.resolve()) if start.transient or base.exists() else config.model
        model = models.with_lora(model, config.lora_rank, config.lora_scale, name, args.seed)

    def save_extras(target: Path) -> None:
        save_inputs(setup.inputs, target)
        if config.lora_rank:
            adapters.record_base(target, start.fingerprint)
            (target / "README.md").unlink(missing_ok=True)  # peft's unfilled form
            if start.transient:  # the copy moves to `output` with the rest of the run
                file, copy = target / "adapter_config.json", output.resolve() / adapters.BASE_COPY
                adapter = read_json(file) | {"base_model_name_or_path": str(copy)}
                file.write_text(json.dumps(adapter, indent=2))

    trainer = CheckpointingTrainer(
        setup.plan,
        save_extras,
        model=model,
        args=args,
        train_dataset=data.train,
        eval_dataset=data.validation,
    )
    trainer.remove_callback(DEFAULT_PROGRESS_CALLBACK)  # a terminal's bar or a notebook's table
    trainer.remove_callback(PrinterCallback)
    if args.should_save:
        trainer.add_callback(Progress(run.path, lambda: trainer.tokens_seen))
    for callback in callbacks:
        trainer.add_callback(callback)
    return trainer


def fit(trainer: AtomTrainer, setup: Setup, run: RunFolder, checkpointer: Checkpointer) -> None:
    args, config, validates = trainer.args, setup.config, len(setup.inputs.data.validation) > 0
    _announce(trainer, setup.plan, setup.record)
    trainer.add_callback(checkpointer)
    checkpoint = checkpoint_to_resume(run.path)
    results = run.record().get("results", {})
    with ExitStack() as stack:
        # FSDP and these options hook into the stock forward pass, which takes the same batches.
        if not (trainer.is_fsdp_enabled or args.label_smoothing_factor or args.use_liger_kernel):
            llama = trainer.model.get_base_model() if config.lora_rank else trainer.model
            stack.enter_context(packed_forward(llama, trainer.plan))
        elif config.word_weight:
            raise AtomError("--word_weight does not combine with FSDP, Liger or label smoothing.")
        if checkpoint:
            logger.info(f"Resuming from step {step_of(checkpoint):,}.")
        elif config.model and validates and not trainer.is_fsdp_enabled:
            results = {"eval_loss_before": trainer.validate()["eval_loss"]}
            logger.info(f"Validation loss before training: {results['eval_loss_before']:.4f}")
            if args.should_save:
                run.update(results=results)
        began = time.monotonic()
        trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
        if checkpointer.stop_with:
            logger.info(f"Saved step {trainer.state.global_step:,}. Run the same command to go on.")
            raise Interrupted(checkpointer.stop_with)
        if trainer.tokens_seen:
            results["tokens_per_second"] = round(trainer.tokens_seen / (time.monotonic() - began))
        if validates:
            results |= trainer.evaluate()
    trainer.save_model(str(run.staged_model))
    if args.should_save:
        run.commit_model(results)
    trainer.optimizer.state.clear()  # room for the decoder's copy of the weights


def _announce(trainer: AtomTrainer, plan: Plan, record: dict[str, Any]) -> None:
    trained, machine = trainer.get_num_trainable_parameters(), record["hardware"]
    size = f"{record['parameters']:,} parameters"
    threads = f", {machine['threads']} threads" if machine["device"] == "cpu" else ""
    logger.info(
        f"Model     {size}{f', adapter of {trained:,}' * (trained != record['parameters'])}\n"
        f"Training  {plan.tokens:,} tokens in {plan.steps:,} steps of {plan.batch_size} sequences "
        f"({plan.steps / plan.steps_per_epoch:.2f} epochs), {plan.config.optimizer}, "
        f"rate {trainer.args.learning_rate:.2g}\n"
        f"Device    {machine['device']} ({machine['name']}{threads}), {plan.precision}"
        f"{', compiled' * plan.compiled}, {machine['processes']} process(es)"
    )
