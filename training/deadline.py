"""`--time`: fits the number of steps to the clock, in a way that a recipe can repeat.

Under a warmup-stable-decay schedule, the rate is constant until the decay (Hu et al. 2024, arXiv
2404.06395), so a run needs no length until then. If the machine's speed changes later, the rest of
the decay is stretched or squeezed to a new length.
"""

import logging
from collections.abc import Callable
from functools import partial

from accelerate.utils import broadcast_object_list
from torch.optim.lr_scheduler import LambdaLR
from transformers import (
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
    get_scheduler,
)

from atom_hf.training.plan import Plan
from atom_hf.training.progress import Clock

logger = logging.getLogger(__name__)

SLOW_STEPS = 2  # at the start of a process, which compile kernels and fill caches
TOLERANCE = 0.03  # of the length, which a smaller error leaves as it is
# (step, max_steps): each step at which the run was given a length. The decay begins at the first.
Lengths = list[tuple[int, int]]


class ElasticDecay(TrainerCallback):
    """Has the rate follow lengths that an earlier run, or an earlier command, chose."""

    def __init__(self, lengths: Lengths) -> None:
        self.lengths = lengths

    def on_train_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        lr_scheduler: LambdaLR,
        **unused: object,
    ) -> None:
        groups = lr_scheduler.optimizer.param_groups
        rates = [group["lr"] for group in groups]  # which making a scheduler resets
        # The same decay, one step long, maps a share of the way to a share of the rate.
        options = args.lr_scheduler_kwargs | {"num_decay_steps": 1}
        decay = get_scheduler(args.lr_scheduler_type, lr_scheduler.optimizer, 0, 1, options)
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
        factor = partial(_factor, self.lengths, lr_scheduler.lr_lambdas[0], decay.lr_lambdas[0])
        lr_scheduler.lr_lambdas = [factor] * len(groups)


def _factor(
    lengths: Lengths, stable: Callable[[int], float], decay: Callable[[float], float], step: int
) -> float:
    if not lengths or step <= lengths[0][0]:
        return stable(step)
    left = 1.0  # of the decay
    for begin, end in reversed(lengths):
        if step > begin:
            left, step = left * (end - step) / (end - begin), begin
    return decay(1 - left)


class Deadline(ElasticDecay):
    """Chooses the lengths by timing the steps."""

    def __init__(
        self, plan: Plan, clock: Clock, lengths: Lengths, record: Callable[[Lengths], None]
    ) -> None:
        """`lengths` are what an earlier command chose, and `record` keeps them for a later one."""
        super().__init__(lengths)
        self.plan, self.clock, self.record = plan, clock, record
        self.step_ends: list[float] = []

    def on_train_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        lr_scheduler: LambdaLR,
        **unused: object,
    ) -> None:
        super().on_train_begin(args, state, control, lr_scheduler)
        self.lengths[:] = [item for item in self.lengths if item[0] <= state.global_step]
        if self.lengths:
            self.record(self.lengths)
        assert self.plan.config.time
        if not state.global_step and (spent := self.clock.elapsed()) > self.plan.config.time / 2:
            logger.warning(
                f"Starting and reading the data took {spent:.0f} s, which is most of --time. The "
                "tokens are cached now: run it again with --overwrite, or with more time."
            )
        self._announce(args, state, self.plan.expected_steps)

    def on_step_end(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **unused: object,
    ) -> None:
        step, most, decay_steps = state.global_step, self.plan.steps, self.plan.decay_steps
        if step >= state.max_steps:
            return
        (steps,) = broadcast_object_list([min(most, step + self._steps_left(state))])
        if self.lengths:
            is_due = abs(steps - state.max_steps) > TOLERANCE * steps
        else:
            is_due = step > args.warmup_steps and step >= steps * (most - decay_steps) / most
            if is_due and steps == most:
                logger.info("More repeats of this data cannot help, so the run will end early.")
        if is_due:
            self.lengths.append((step, steps))
            self.record(self.lengths)
        self._announce(args, state, steps)

    def _announce(self, args: TrainingArguments, state: TrainerState, estimate: int) -> None:
        """Tells the Trainer and the other callbacks where the run will end."""
        if self.lengths:
            state.max_steps = self.lengths[-1][1]
            decay = {"num_decay_steps": state.max_steps - self.lengths[0][0]}
            args.lr_scheduler_kwargs = args.lr_scheduler_kwargs | decay
        else:  # never so few that the next step is taken for the last
            state.max_steps = min(self.plan.steps, max(estimate, state.global_step + 2))

    def _steps_left(self, state: TrainerState) -> int:
        assert self.plan.config.time
        self.step_ends.append(now := self.clock.elapsed())
        seconds_left = self.plan.config.time - now - self.plan.closing_seconds
        if len(self.step_ends) <= SLOW_STEPS:
            return state.max_steps - state.global_step if seconds_left > 0 else 1
        recent = max(1, (len(self.step_ends) - SLOW_STEPS) // 2)
        seconds_a_step = (now - self.step_ends[-1 - recent]) / recent
        return max(1, int(seconds_left / seconds_a_step))
