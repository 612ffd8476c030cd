"""Builds a run's Trainer, and takes it from the newest checkpoint to a saved model."""

import json
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import (
    PreTrainedTokenizerFast,
    PrinterCallback,
    TrainerCallback,
    TrainingArguments,
)
from transformers.trainer import DEFAULT_PROGRESS_CALLBACK

from atom_hf.files import write_text
from atom_hf.formats import adapters
from atom_hf.modeling.strict_loading import read_json
from atom_hf.training import models
from atom_hf.training.checkpoints import (
    Checkpointer,
    CheckpointingTrainer,
    Interrupted,
    shared_checkpoint,
    step_of,
)
from atom_hf.training.config import TrainingConfig
from atom_hf.training.deadline import Deadline, ElasticDecay, Lengths
from atom_hf.training.early_stopping import EarlyStopping
from atom_hf.training.initialisation import initialise
from atom_hf.training.inputs import Inputs, save_inputs
from atom_hf.training.plan import Plan
from atom_hf.training.progress import Clock, Progress
from atom_hf.training.run_folder import RunFolder
from atom_hf.training.samples import ShowSamples
from atom_hf.training.summary import describe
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
    setup: Setup, run: RunFolder, output: Path, clock: Clock, callbacks: Sequence[TrainerCallback]
) -> CheckpointingTrainer:
    """The trainer writes to `run`, whose files will end up in `output`."""
    config, args = setup.config, setup.args
    start, data = setup.inputs.start, setup.inputs.data
    args.output_dir = str(run.path)
    model = start.model
    if not config.model and setup.plan.config.optimizer == "muon":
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
                write_text(file, json.dumps(adapter, indent=2))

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
        trainer.add_callback(Progress(run.path, clock, lambda: trainer.tokens_seen))
        trainer.add_callback(ShowSamples(setup.inputs))
    if config.time:
        trainer.add_callback(_deadline(setup, run, clock))
    elif config.timed_lengths:
        trainer.add_callback(ElasticDecay(config.timed_lengths))
    if setup.plan.config.load_best_model_at_end:
        is_length_fixed = config.max_steps or config.max_tokens or config.num_train_epochs
        trainer.add_callback(EarlyStopping(may_stop=not is_length_fixed))
    for callback in callbacks:
        trainer.add_callback(callback)
    return trainer


def _deadline(setup: Setup, run: RunFolder, clock: Clock) -> Deadline:
    def record(lengths: Lengths) -> None:
        if setup.args.should_save:
            recipe, decay_begins, steps = run.recipe(), lengths[0][0], lengths[-1][1]
            schedule = recipe["lr_scheduler_kwargs"] | {"num_decay_steps": 1 - decay_begins / steps}
            chosen = {"max_steps": steps, "timed_lengths": [list(item) for item in lengths]}
            run.write_recipe(recipe | chosen | {"lr_scheduler_kwargs": schedule})

    return Deadline(setup.plan, clock, run.recipe().get("timed_lengths", []), record)


def fit(
    trainer: CheckpointingTrainer, setup: Setup, run: RunFolder, checkpointer: Checkpointer
) -> None:
    args, config, validates = trainer.args, setup.config, len(setup.inputs.data.validation) > 0
    logger.info(describe(setup.plan, setup.inputs))
    trainer.add_callback(checkpointer)
    results = run.record().get("results", {})
    llama = trainer.model.get_base_model() if config.lora_rank else trainer.model
    with shared_checkpoint(run.path) as checkpoint, packed_forward(llama, trainer):
        if checkpoint:
            logger.info(f"Resuming from step {step_of(checkpoint):,}.")
        elif config.model and validates:
            results = {"eval_loss_before": trainer.validate()["eval_loss"]}
            logger.info(f"Validation loss before training: {results['eval_loss_before']:.4f}")
            if args.should_save:
                run.update(results=results)
        began = time.monotonic()
        trainer.resume(checkpoint)
        if checkpointer.stop_with:
            logger.info(f"Saved step {trainer.state.global_step:,}. Run the same command to go on.")
            raise Interrupted(checkpointer.stop_with)
        if trainer.tokens_seen:
            results["tokens_per_second"] = round(trainer.tokens_seen / (time.monotonic() - began))
        if validates:
            results |= _validate_best(trainer, setup.inputs.start.tokenizer)
    trainer.save_model(str(run.staged_model))
    if args.should_save:
        plan, state = setup.plan, trainer.state
        decay_steps = args.lr_scheduler_kwargs.get("num_decay_steps", state.max_steps)
        tokens = round(plan.tokens * state.global_step / plan.expected_steps)
        run.update(
            steps=state.global_step, stable_steps=state.max_steps - decay_steps, tokens=tokens
        )
        run.commit_model(results)


def _validate_best(trainer: AtomTrainer, tokenizer: PreTrainedTokenizerFast) -> dict[str, float]:
    """Leaves the model with the weights that did best, if those were kept."""
    state = trainer.state
    results = trainer.validated if trainer.validated_at == state.global_step else trainer.evaluate()
    keeps_best = trainer.plan.config.load_best_model_at_end and state.best_model_checkpoint
    if keeps_best and state.best_metric < results["eval_loss"]:
        logger.info(f"Keeping the weights of step {state.best_global_step:,}, which did best.")
        if trainer.args.should_save:
            trainer._load_best_model()
        results |= {"eval_loss": state.best_metric, "best_step": state.best_global_step}
    text = tokenizer.backend_tokenizer.decode(trainer.validation_targets())
    bits = results["eval_loss"] * results["eval_tokens"] / math.log(2)
    return results | {"eval_bits_per_byte": bits / max(1, len(text.encode()))}
