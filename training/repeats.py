"""How often to repeat a text, and how to regularise the repeats.

The rules are fitted to the runs in docs/benchmarks.md. None depends on the run's length, so a
run that is extended trains as one that was planned that long.
"""

import math

DEFAULT_TOKENS = 2_000_000  # a few minutes on a laptop
FINE_TUNING_EPOCHS = 5  # the most that --time gives a trained model
DECAY_EPOCHS = 1.5  # the timescale on which weight decay forgets
LARGEST_WEIGHT_DECAY = 1.75  # more would forget within a few dozen steps
LARGEST_INPUT_NOISE = 0.05
LARGEST_NOISE = 0.5


def useful_epochs(text_tokens: float) -> int:
    """The most that a model from scratch gets. Even the smallest soon memorises a few pages."""
    return 40 if text_tokens > 2**15 else 25


def default_tokens(text_tokens: float) -> float:
    """The default length of a run from scratch: one epoch, or more of a small text."""
    return max(text_tokens, min(DEFAULT_TOKENS, useful_epochs(text_tokens) * text_tokens))


def weight_decay(learning_rate: float, steps_per_epoch: int) -> float:
    """Decay sets the timescale of an average over the updates, which is best kept to a
    number of epochs (Wang and Aitchison 2024, arXiv 2405.13698)."""
    decay = 1 / (learning_rate * DECAY_EPOCHS * steps_per_epoch)
    return min(float(f"{decay:.2g}"), LARGEST_WEIGHT_DECAY)


def input_noise(parameters: int, text_tokens: int) -> float:
    """The more weights there are to each token, the sooner a text is memorised."""
    return round(min(LARGEST_INPUT_NOISE, 0.01 * math.log2(1 + parameters / text_tokens)), 3)


def noise_rate(per_doubling: float, epoch: int) -> float:
    """The share of input tokens to replace: none at first, and more as the repeats double."""
    return min(LARGEST_NOISE, per_doubling * math.log2(1 + epoch))
