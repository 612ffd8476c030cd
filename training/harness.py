"""One run, from its settings to a finished model."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from transformers import PreTrainedModel, TrainerCallback

from atom_hf import hardware
from atom_hf.files import write_whole
from atom_hf.hub import card
from atom_hf.loading import load
from atom_hf.modeling.errors import AtomError
from atom_hf.task_record import is_task_model, recorded_labels
from atom_hf.training import agreement, hosts
from atom_hf.training.arguments import check_launch, on_device, training_arguments
from atom_hf.training.checkpoints import Checkpointer
from atom_hf.training.config import TrainingConfig
from atom_hf.training.fitting import Setup, fit, make_trainer
from atom_hf.training.inputs import TIDIED, load_inputs, preview_inputs, with_default_inputs
from atom_hf.training.manifest import matches
from atom_hf.training.output_folder import OutputFolder
from atom_hf.training.plan import make_plan
from atom_hf.training.process import restoring_process
from atom_hf.training.progress import Clock, draw_curve, read_history
from atom_hf.training.record import as_planned_before, new_record, resolved_recipe
from atom_hf.training.run_folder import RunFolder, shared_run
from atom_hf.training.samples import SHORT, sample
from atom_hf.training.summary import describe, describe_cost
from atom_hf.training.task import describe_accuracy, score_held_out, with_time_to_score

logger = logging.getLogger(__name__)

KEPT_CHECKPOINTS = 2


@dataclass(frozen=True)
class TrainingRun:
    """A finished run. Of several processes, only the one that saves has more than the folder."""

    output_dir: Path
    results: dict[str, float]
    history: list[dict[str, float]]  # the entries of log.jsonl
    sample: str | None  # or the preview or the plan. None if the run had finished before.


def train(
    config: TrainingConfig, callbacks: Sequence[TrainerCallback] = (), began: float | None = None
) -> TrainingRun:
    """Starts or resumes a run. On Ctrl-C or SIGTERM, saves it and raises `Interrupted`.

    `began` is the reading of the monotonic clock from which `config.time` counts.
    """
    clock = Clock(began or time.monotonic())
    config = with_default_inputs(config)
    with restoring_process(), hardware.cpu_threads(config.threads), hosts.naming_lost_contact():
        if config.preview:
            return TrainingRun(Path(str(config.output_dir)), {}, [], preview_inputs(config))
        return _train(config, callbacks, clock)


def _train(
    config: TrainingConfig, callbacks: Sequence[TrainerCallback], clock: Clock
) -> TrainingRun:
    output = OutputFolder(Path(str(config.output_dir)).expanduser())
    config = on_device(config)
    check_launch()
    hosts.join(config.use_cpu, config.ddp_backend, config.ddp_timeout)
    saves, model = hosts.is_first(), None  # no other process reads or writes `output`
    with hosts.sharing_errors():
        agreement.require_same_settings(config)
        if saves:
            output.check(config)
        earlier = shared_run(output.resumable(config.overwrite) if saves else None)
        setup = _set_up(config, output.path, earlier)
    if config.dry_run:
        text = f"{describe(setup.plan, setup.inputs)}\n{describe_cost(setup.plan, setup.inputs)}"
        return TrainingRun(output.path, {}, [], text)

    with ExitStack() as stack:
        stack.enter_context(_naming_write_faults(output.path))
        run = output.current
        with hosts.sharing_errors():
            if saves:
                stack.enter_context(output.locked())
                is_extension = not config.overwrite and output.is_extended_by(setup.record)
                run = output.claim(setup.record, setup.recipe, config.overwrite or is_extension)
                if is_extension:
                    output.continue_in(run, setup.plan.stable_steps)
            run = shared_run(run) or run
        if not run.record()["finished"]:
            trainer = make_trainer(setup, run, output.path, clock, callbacks)
            keep = KEPT_CHECKPOINTS if config.save_total_limit is None else config.save_total_limit
            checkpointer = Checkpointer(keep, timed=config.save_strategy != "no")
            # Held to the end, so that a signal after the last step waits for the model.
            stack.enter_context(checkpointer.catching_signals())
            fit(trainer, setup, run, checkpointer)
            model = trainer.model
        if not saves:
            return TrainingRun(output.path, {}, [], None)
        if (
            is_extension
            and setup.plan.config.load_best_model_at_end
            and output.discard_if_worse(run)
        ):
            logger.info("The longer run did no better on validation, so the earlier model stays.")
            return TrainingRun(
                output.path, output.current.record()["results"], read_history(output.path), None
            )
        output.finalize(run)
        return _report(output.current, setup, model, clock)


def _set_up(asked: TrainingConfig, output: Path, earlier: RunFolder | None) -> Setup:
    """Reads the inputs as the `earlier` run did, unless this turns out to be another run."""
    earlier_record = earlier.record() if earlier else None
    config = as_planned_before(asked, earlier) if earlier else asked
    inputs = load_inputs(config, earlier)
    agreement.require_same_inputs(inputs)
    start, data = inputs.start, inputs.data
    parameters = start.model.num_parameters()
    plan = make_plan(
        config,
        start.model.config,
        parameters,
        len(data.train),
        data.train.tokens,
        data.validation.tokens,
    )
    plan = agreement.common_plan(with_time_to_score(plan, start))
    args = training_arguments(plan, output, validates=len(data.validation) > 0)
    recipe = resolved_recipe(config, plan, inputs)
    facts = {
        "parameters": parameters,
        "steps": plan.expected_steps,
        "tokens": plan.tokens,
        "hardware": hardware.describe_hardware(args.device.type),
        "precision": plan.precision,
        "compiled": plan.compiled,
        "gradient_accumulation_steps": args.gradient_accumulation_steps,
        TIDIED: inputs.tidied,
    }
    record = new_record(asked, recipe, inputs, facts)
    is_another = earlier_record and earlier_record["identity"] != record["identity"]
    if config.overwrite and hosts.from_first(lambda: is_another):
        del inputs, start, data
        return _set_up(asked, output, None)
    return Setup(config, inputs, plan, args, recipe, record)


def _report(
    run: RunFolder, setup: Setup, trained: PreTrainedModel | None, clock: Clock
) -> TrainingRun:
    """Adds a task's score, the curve, the card and a sample to a model that is already in place."""
    record, history, text = run.record(), read_history(run.path), None
    results = record["results"]
    start, held_out = setup.inputs.start, setup.inputs.data.validation
    if record.get("pending"):
        if is_task_model(start.tokenizer) and len(held_out):
            with _optional("the held-out score"):
                logger.info("Answering held-out rows.")
                results |= score_held_out(run.path, start, held_out, setup.plan, clock)
                run.update(results=results)
        with _optional(card.CURVE):
            _add_curve(run, history)
        with _optional(card.CARD):
            _write_card(run, setup, trained)
        run.clear_staging()
        run.update(pending=False)
        if "eval_loss_before" in results:
            before, after = math.exp(results["eval_loss_before"]), math.exp(results["eval_loss"])
            change = f"{before:.3f} before, {after:.3f} after ({after / before - 1:+.1%})"
            logger.info(f"Validation perplexity: {change}")
            if after > before:
                logger.warning("The model got worse. Try a lower --learning_rate, or more data.")
        if "eval_bits_per_byte" in results:
            logger.info(f"Validation bits per byte: {results['eval_bits_per_byte']:.3f}")
        logger.info(f"Saved the model to {run.path}.")
    else:
        logger.info(f"{run.path} already holds this run, finished. --overwrite trains it again.")
        if setup.config.license:
            _write_card(run, setup, None)
    if "eval_accuracy" in results:
        logger.info(describe_accuracy(results))
    if trained is not None:
        with _optional("a sample"):
            tokens = 200 if setup.config.task == "sft" else 80
            text = sample(setup.inputs, SHORT if recorded_labels(start.tokenizer) else tokens)
    return TrainingRun(run.path, results, history, text)


def _add_curve(run: RunFolder, history: list[dict[str, float]]) -> None:
    curve = run.path / card.CURVE
    if not curve.exists() or matches(curve, run.manifest().get(card.CURVE)):
        (staged := run.staging_path("curve")).mkdir()
        draw_curve(history, staged / card.CURVE)
        run.add(staged)


def _write_card(run: RunFolder, setup: Setup, trained: PreTrainedModel | None) -> None:
    if not card.is_replaceable(run.path / card.CARD):
        logger.info(f"Keeping your {card.CARD}, without this run's results or --license.")
        return
    model, tokenizer = (
        load(run.path) if trained is None else (trained, setup.inputs.start.tokenizer)
    )
    text = card.write_card(model.eval(), tokenizer, card.Run(run.record(), run.recipe()))
    write_whole(run.path / card.CARD, text)


@contextmanager
def _optional(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning(f"The model is saved, but making {what} failed: {error!r}")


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
        if not _is_write_fault(error, folder):
            raise
        raise AtomError(
            f"Could not write to {folder} ({error}). If the disk is full, free some space and run "
            "the same command: it goes on from the last complete checkpoint."
        ) from error


def _is_write_fault(error: Exception, folder: Path) -> bool:
    if isinstance(error, OSError):  # which may also be a callback's, about a file of its own
        file = error.filename
        return not isinstance(file, str) or Path(file).absolute().is_relative_to(folder.absolute())
    # torch.save's two, and tokenizers'.
    marks = ("enforce fail at inline_container", "iostream error", "os error")
    return isinstance(error, SafetensorError) or any(mark in str(error) for mark in marks)
