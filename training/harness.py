"""One run, from its settings to a finished model."""

import dataclasses
import logging
import math
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from safetensors import SafetensorError
from transformers import PrinterCallback, ProgressCallback

from atom_hf import hardware
from atom_hf.files import new_folder
from atom_hf.formats import adapters
from atom_hf.formats.configs import BUNDLED_FOLDER
from atom_hf.loading import load
from atom_hf.modeling.errors import AtomError
from atom_hf.training import models
from atom_hf.training.arguments import check_launch, training_arguments
from atom_hf.training.checkpoints import Checkpointer, checkpoint_folders, is_complete, step_of
from atom_hf.training.data.corpus import Data
from atom_hf.training.initialisation import initialise
from atom_hf.training.inputs import (
    load_inputs,
    preview_inputs,
    sample,
    save_inputs,
    with_default_inputs,
)
from atom_hf.training.plan import Plan, make_plan
from atom_hf.training.progress import Progress, draw_curve
from atom_hf.training.record import new_record, resolved_recipe
from atom_hf.training.run_folder import STAGING, RunFolder
from atom_hf.training.settings import Settings, parse_settings
from atom_hf.training.trainer import AtomTrainer, packed_forward

logger = logging.getLogger(__name__)

KEPT_CHECKPOINTS = 2


def train(task: str, arguments: Sequence[str]) -> None:
    """Runs `pretrain` or `sft` with these command-line arguments."""
    settings = with_default_inputs(parse_settings(task, arguments))
    given = settings.trainer
    folder = RunFolder(Path(given.get("output_dir", f"runs/{task}")).expanduser())
    check_launch(given)
    if not settings.preview:
        _check_output(settings, folder)
        if not settings.overwrite:
            moments = settings.moments or folder.moments()
            settings = dataclasses.replace(settings, revisions=folder.revisions(), moments=moments)

    if settings.preview:
        print(preview_inputs(settings))
        return

    start, data, length = load_inputs(
        settings, None if settings.overwrite else folder.record(), folder.path
    )
    parameters = start.model.num_parameters()
    plan = make_plan(settings, start.model.config, parameters, len(data.train), data.train.tokens)
    args = training_arguments(plan, folder.path, validates=len(data.validation) > 0)
    if args.use_cpu:
        hardware.tune_cpu(settings.threads)
    machine = hardware.describe_hardware(args.device.type)
    recipe = resolved_recipe(settings, plan, data, length)
    facts = {"parameters": parameters, "tokens": plan.tokens, "hardware": machine}
    facts["precision"], facts["compiled"] = plan.precision, plan.compiled
    facts["gradient_accumulation_steps"] = args.gradient_accumulation_steps
    record = new_record(recipe, start.fingerprint, data, facts)

    with ExitStack() as stack:
        if args.should_save:
            stack.enter_context(folder.locked())
            folder.claim(record, recipe, settings.overwrite)
        PartialState().wait_for_everyone()
        if (folder.record() or {}).get("finished"):
            logger.info(
                f"{folder.path} already holds this run, finished. --overwrite trains it again."
            )
            return
        trainer = _make_trainer(settings, plan, args, start, data, folder)
        _announce(trainer, plan, record)
        with _naming_write_faults(folder.path):
            _fit(trainer, settings, folder, start.tokenizer)
        if args.should_save and not trainer.is_fsdp_enabled:
            print(sample(trainer.model, start.tokenizer, data))


def _check_output(settings: Settings, folder: RunFolder) -> None:
    for origin in filter(None, (settings.model, settings.tokenizer)):
        path, output = Path(origin).expanduser().resolve(), folder.path.resolve()
        if path.exists() and path.is_relative_to(output):
            raise AtomError(f"The run starts from {origin}. Choose an --output_dir outside it.")
    folder.refuse_strangers(settings.overwrite)


def _make_trainer(
    settings: Settings, plan: Plan, args: Any, start: models.Start, data: Data, folder: RunFolder
) -> AtomTrainer:
    model = start.model
    if settings.shape and plan.optimizer == "muon":
        initialise(model, data.train)
    if settings.model and settings.lora_rank and settings.lora_scale:
        base = Path(settings.model).expanduser()
        if start.bundled:  # which a later release may retrain
            base = folder.path / adapters.BASE_COPY
            if args.should_save and not base.exists():
                folder.update(keeps_base=True)
                with new_folder(base) as staging:
                    shutil.copytree(BUNDLED_FOLDER, staging, dirs_exist_ok=True)
        name = str(base.resolve()) if start.bundled or base.exists() else settings.model
        model = models.with_lora(model, settings.lora_rank, settings.lora_scale, name, args.seed)

    def save_extras(target: Path) -> None:
        save_inputs(start, data, target)
        if settings.lora_rank:
            adapters.record_base(target, start.fingerprint)
            (target / "README.md").unlink(missing_ok=True)  # peft's unfilled form

    trainer = AtomTrainer(
        plan,
        save_extras,
        model=model,
        args=args,
        train_dataset=data.train,
        eval_dataset=data.validation,
    )
    trainer.remove_callback(ProgressCallback)
    trainer.remove_callback(PrinterCallback)
    if args.should_save:
        trainer.add_callback(Progress(folder.path, lambda: trainer.tokens_seen))
    return trainer


def _announce(trainer: AtomTrainer, plan: Plan, record: dict[str, Any]) -> None:
    trained, machine = trainer.get_num_trainable_parameters(), record["hardware"]
    size = f"{record['parameters']:,} parameters"
    threads = f", {machine['threads']} threads" if machine["device"] == "cpu" else ""
    logger.info(
        f"Model     {size}{f', adapter of {trained:,}' * (trained != record['parameters'])}\n"
        f"Training  {plan.tokens:,} tokens in {plan.steps:,} steps of {plan.batch_size} sequences "
        f"({plan.steps / plan.steps_per_epoch:.2f} epochs), {plan.optimizer}, "
        f"rate {trainer.args.learning_rate:.2g}\n"
        f"Device    {machine['device']} ({machine['name']}{threads}), {plan.precision}"
        f"{', compiled' * plan.compiled}, {machine['processes']} process(es)"
    )


def _fit(trainer: AtomTrainer, settings: Settings, folder: RunFolder, tokenizer: Any) -> None:
    args, validates = trainer.args, len(trainer.eval_dataset) > 0
    checkpointer = Checkpointer(
        keep=settings.trainer.get("save_total_limit", KEPT_CHECKPOINTS),
        timed=settings.trainer.get("save_strategy") != "no",
    )
    trainer.add_callback(checkpointer)
    complete = [path for path in checkpoint_folders(folder.path) if is_complete(path)]
    results = (folder.record() or {}).get("results", {})
    with ExitStack() as signals, ExitStack() as stack:
        # FSDP and these options hook into the stock forward pass, which takes the same batches.
        if not (trainer.is_fsdp_enabled or args.label_smoothing_factor or args.use_liger_kernel):
            llama = trainer.model.get_base_model() if settings.lora_rank else trainer.model
            stack.enter_context(packed_forward(llama, trainer.plan))
        elif settings.word_weight:
            raise AtomError("--word_weight does not combine with FSDP, Liger or label smoothing.")
        if complete:
            logger.info(f"Resuming from step {step_of(complete[-1]):,}.")
        elif settings.model and validates and not trainer.is_fsdp_enabled:
            results = {"eval_loss_before": trainer.validate()["eval_loss"]}
            logger.info(f"Validation loss before training: {results['eval_loss_before']:.4f}")
            if args.should_save:
                folder.update(results=results)
        began = time.monotonic()
        # Until the model has landed: a signal after the last step waits for that.
        signals.enter_context(checkpointer.catching_signals())
        trainer.train(resume_from_checkpoint=str(complete[-1]) if complete else None)
        if checkpointer.stop_with:
            logger.info(f"Saved step {trainer.state.global_step:,}. Run the same command to go on.")
            sys.exit(128 + checkpointer.stop_with)
        if trainer.tokens_seen:
            results["tokens_per_second"] = round(trainer.tokens_seen / (time.monotonic() - began))
        results |= trainer.evaluate() if validates else {}
        stack.close()
        if args.should_save:
            shutil.rmtree(folder.path / STAGING, ignore_errors=True)
        trainer.save_model(str(folder.path / STAGING))
        trainer.optimizer.state.clear()  # room for the decoder's copy of the weights
        hardware.release_memory()
        if args.should_save:
            draw_curve(folder.path)
            saved = load(folder.path / STAGING)[0] if trainer.is_fsdp_enabled else trainer.model
            folder.describe(saved.eval(), tokenizer, results)
            folder.land(results)
            if "eval_loss_before" in results:
                before, after = (math.exp(results[f"eval_loss{end}"]) for end in ("_before", ""))
                change = f"{before:.3f} before, {after:.3f} after ({after / before - 1:+.1%})"
                logger.info(f"Validation perplexity: {change}")
            logger.info(f"Saved the model to {folder.path}. A sample:")


@contextmanager
def _naming_write_faults(folder: Path) -> Iterator[None]:
    """Each library reports a failed write in a way of its own."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise AtomError(
            "The device ran out of memory. Run again with a lower --per_device_train_batch_size; "
            "a batch size from --batch_size or a recipe stays as it is."
        ) from error
    except Exception as error:
        from_torch_save = "enforce fail at inline_container" in str(error)
        if not (
            isinstance(error, OSError | SafetensorError)
            or from_torch_save
            or "os error" in str(error)
        ):
            raise
        raise AtomError(
            f"Could not write to {folder} ({error}). If the disk is full, free some space and run "
            "the same command: it goes on from the last complete checkpoint."
        ) from error
