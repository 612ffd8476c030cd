"""Makes each repeat of a text differ from the last."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch.utils.data import Dataset

from atom_hf.training.data.corpus import Corpus
from atom_hf.training.repeats import noise_rate

UNIGRAM_TOKENS = 2**16  # that replacements are drawn from


@dataclass
class Epochs(Dataset[dict[str, np.ndarray]]):
    """A corpus, epoch after epoch. A sequence depends only on the seed and its index.

    After the first epoch, windows start at a new offset, and some input tokens give way to random
    ones while the targets stay (unigram noising: Xie et al. 2017, arXiv 1703.02573).
    """

    corpus: Corpus
    seed: int
    input_noise: float

    @cached_property
    def unigrams(self) -> np.ndarray:
        return self.corpus.sample(UNIGRAM_TOKENS)

    def __len__(self) -> int:
        return len(self.corpus)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        epoch, place = divmod(index, len(self))
        if not (epoch and self.input_noise and self.corpus.window):
            return self.corpus[place]
        offset = np.random.default_rng([self.seed, epoch, 0]).integers(self.corpus.total)
        targets = self.corpus.rotated(place, int(offset))
        rng = np.random.default_rng([self.seed, epoch, 1 + place])
        is_replaced = rng.random(len(targets)) < noise_rate(self.input_noise, epoch)
        inputs = np.where(is_replaced, rng.choice(self.unigrams, len(targets)), targets)
        return {"input_ids": inputs, "targets": targets}
