"""The probabilities of labels, by branch and bound over a trie of their tokens.

A label's score is the probability of its tokens and an end token. The probability of a prefix
bounds that of every label under it, so most branches are never run. With the engine's prefix cache,
a prompt is computed once for all of its branches.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from atom_hf.engine.layout import PAGE
from atom_hf.inference.completer import Completer
from atom_hf.modeling.completion import Completion, in_order
from atom_hf.modeling.errors import AtomError

NEGLIGIBLE = 1e-4  # of the likeliest label's probability
# A model that has not learnt the labels finds them all unlikely, so no bound prunes. Where only the
# winner is wanted and none reaches that probability, so many branches are enough.
UNLIKELY, MOST_BRANCHES = 1e-3, 8
# Prompts go in chunks, which have to stay in the prefix cache from their first round to their last.
FIRST_CHUNK, LARGEST_CHUNK = 16, 256
CACHED_TOKENS = 8192  # as the engine has for atom-mini and for SmolLM2


@dataclass
class Node:
    children: dict[int, Node] = field(default_factory=dict)
    label: str | None = None  # that ends here


class Branch(NamedTuple):
    score: float  # the log-probability of its tokens
    tokens: list[int]
    node: Node


class LabelSearch:
    def __init__(
        self, completer: Completer, spellings: Mapping[str, list[list[int]]], only_winner: bool
    ) -> None:
        """With `only_winner`, the probabilities are good only for telling which is the largest."""
        self.completer, self.labels = completer, list(spellings)
        ways = max(map(len, spellings.values()))
        # A label with two spellings can win by their sum, though neither would alone.
        self.margin = 0 if only_winner and ways == 1 else math.log(NEGLIGIBLE)
        self.most_branches = ways * (MOST_BRANCHES if only_winner else len(spellings))
        self.root, self.depth = Node(), 0
        for label, variants in spellings.items():
            for tokens in variants:
                node, self.depth = self.root, max(self.depth, len(tokens) + 1)
                for token in tokens:
                    node = node.children.setdefault(token, Node())
                if node.label not in (None, label):
                    raise AtomError(f"The tokenizer cannot tell {node.label!r} from {label!r}.")
                node.label = label

    def run(self, prompts: Iterable[list[int] | None]) -> Iterator[dict[str, float]]:
        """Each prompt's probabilities, and none for None."""
        prompts, size = iter(prompts), FIRST_CHUNK
        while searches := [_Search(self, prompt) for prompt in islice(prompts, size)]:
            tokens = sum(len(search.prompt) for search in searches)
            while descents := [descent for search in searches for descent in search.descents()]:
                tokens += PAGE * len(descents)  # each leaves a page of its own behind
                for completion in in_order(descents):
                    completion.result()
            yield from (search.probabilities() for search in searches)
            size = max(1, min(LARGEST_CHUNK, size * CACHED_TOKENS // max(1, tokens)))


class _Search:
    """Of one prompt. In each round, every branch that may still matter is followed greedily."""

    def __init__(self, shared: LabelSearch, prompt: list[int] | None) -> None:
        self.shared, self.prompt = shared, prompt or []
        self.frontier = [Branch(0.0, [], shared.root)] if prompt else []
        self.scores: dict[str, float] = {}
        self.branches_left = shared.most_branches

    def descents(self) -> list[Completion]:
        # Pruning only between rounds keeps the result free of the order in which steps are run.
        best = max(self.scores.values(), default=-math.inf)
        floor = best + self.shared.margin
        ranked = sorted(
            (item for item in self.frontier if item.score > floor), key=lambda item: -item.score
        )
        most = max(0, self.branches_left) if best < math.log(UNLIKELY) else len(ranked)
        branches, self.frontier = ranked[:most], ranked[most:]
        self.branches_left -= len(branches)
        return [
            self.shared.completer.complete(
                self.prompt + branch.tokens,
                steer=self._follow(branch, floor),
                max_new_tokens=self.shared.depth - len(branch.tokens),
                min_new_tokens=0,
                temperature=0,
                repetition_penalty=1,
            )
            for branch in branches
        ]

    def probabilities(self) -> dict[str, float]:
        if not self.prompt:
            return {}
        scores = np.array([self.scores.get(label, -np.inf) for label in self.shared.labels])
        shares = np.exp(scores - _log_sum_exp(scores))
        return dict(zip(self.shared.labels, shares.tolist(), strict=True))

    def _follow(self, branch: Branch, floor: float) -> Callable[[list[int], np.ndarray], None]:
        ends: Sequence[int] = self.shared.completer.end_ids

        def steer(window: list[int], logits: np.ndarray) -> None:
            nonlocal branch
            if not math.isfinite(offset := branch.score - _log_sum_exp(logits)):
                return  # for the decoder to report
            usable = [token for token in ends if token < len(logits)]
            if (label := branch.node.label) is not None:
                score = offset + _log_sum_exp(logits[usable])
                self.scores[label] = np.logaddexp(self.scores.get(label, -np.inf), score)
            children = [
                Branch(score, [*branch.tokens, token], node)
                for token, node in branch.node.children.items()
                if (score := offset + float(logits[token])) > floor
            ]
            children.sort(key=lambda child: child.score)
            logits.fill(-np.inf)
            if children:
                branch = children.pop()
                self.frontier += children
                logits[branch.tokens[-1]] = 0
            else:
                logits[usable[0]] = 0

        return steer


def _log_sum_exp(values: np.ndarray) -> float:
    if not math.isfinite(largest := float(values.max())):
        return largest
    return largest + math.log(np.exp(values - largest).sum())
