"""Keeps the weights that do best on validation, and stops a run that only gets worse."""

import logging
from pathlib import Path

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

logger = logging.getLogger(__name__)

PATIENCE = 2  # validations in a row
MARGIN = 0.03  # above the best loss. Less than that, the rate's decay may still win back.


class EarlyStopping(TrainerCallback):
    """Unlike the stock one, it goes with any way of saving, and all its state is in the log."""

    def __init__(self, may_stop: bool) -> None:
        self.may_stop = may_stop

    def on_evaluate(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **unused: object,
    ) -> None:
        if state.global_step >= state.max_steps or control.should_training_stop:
            return
        losses = [entry["eval_loss"] for entry in state.log_history if "eval_loss" in entry]
        if not state.best_model_checkpoint or losses[-1] < state.best_metric:
            state.best_metric, state.best_global_step = losses[-1], state.global_step
            folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
            state.best_model_checkpoint, control.should_save = str(folder), True
        elif self.may_stop and min(losses[-PATIENCE:]) > (1 + MARGIN) * state.best_metric:
            logger.info("The validation loss only rises, so more training cannot help.")
            control.should_training_stop = True
