"""Finds out whether a run teaches a task, has the checkpoint record its answers, and scores it."""

import logging
import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from atom_hf import prompt_formats
from atom_hf.data.answers import LONGEST_LABEL, are_json, infer_labels, infer_schema
from atom_hf.data.rows import listing
from atom_hf.evaluation.answers import is_right
from atom_hf.evaluation.intervals import share_interval
from atom_hf.inference.loading import load_for_inference
from atom_hf.modeling.sampling import Sampling
from atom_hf.task_record import is_task_model, record_answers, recorded_labels
from atom_hf.tasks.responder import Responder
from atom_hf.training.data.corpus import Corpus, Data
from atom_hf.training.models import Start
from atom_hf.training.plan import Plan
from atom_hf.training.progress import Clock

logger = logging.getLogger(__name__)

SAMPLE = 200  # rows, which are enough to rule out most data
FEWEST_SCORED, MOST_SCORED = 16, 1000  # held-out rows. The most give about three points either way.
SCORED_TOKENS = 0.1  # at most, as a share of those trained on
SCORING_TIME = 0.05  # as a share of --time


def record_task(start: Start, data: Data | None) -> None:
    """`data` is None where a run has no responses to judge by."""
    responses = _responses(start, data) if data else []
    schema = infer_schema(responses)
    labels = None if schema else infer_labels(responses)
    record_answers(start.tokenizer, labels, schema)
    if not (data and (labels or schema)):
        return
    kind = f"one of {len(labels):,} labels ({listing(labels)})" if labels else "JSON"
    logger.info(f"Each response is {kind}, so the model will answer only with that.")
    # A task has right answers: sampling would add errors, and a penalty would hinder copying.
    settings = start.model.generation_config
    settings.do_sample = False
    settings.temperature = settings.top_k = settings.top_p = settings.repetition_penalty = None
    longest = len(start.tokenizer.encode(max(responses, key=len), verbose=False))
    settings.max_new_tokens = max(Sampling.max_new_tokens, 2 * longest)


def with_time_to_score(plan: Plan, start: Start) -> Plan:
    seconds = SCORING_TIME * (plan.config.time or 0) * is_task_model(start.tokenizer)
    return replace(plan, closing_seconds=plan.closing_seconds + seconds)


def score_held_out(
    folder: Path, start: Start, held_out: Corpus, plan: Plan, clock: Clock
) -> dict[str, float]:
    """The saved model's accuracy on as many rows as the run's size, or its time, pays for."""
    affordable = len(held_out.spread(min(plan.eval_tokens, int(SCORED_TOKENS * plan.tokens))))
    rows = spread(held_out, min(max(FEWEST_SCORED, affordable), MOST_SCORED))
    random.Random(0).shuffle(rows)  # so that the first ones are a fair sample
    # A reply much longer than any response is wrong however it would end.
    longest = max(np.count_nonzero(held_out[row]["trained"]) for row in rows)
    reason = "where it was trained" if plan.config.use_cpu else None
    model, tokenizer = load_for_inference(folder, reason_for_cpu=reason)
    limit = None if recorded_labels(tokenizer) else 2 * int(longest)
    responder, right = Responder(model, tokenizer, max_new_tokens=limit), list[bool]()
    seconds = plan.config.time or math.inf
    step = FEWEST_SCORED if plan.config.time else len(rows)
    while len(right) < len(rows) and not (right and clock.elapsed() > seconds):
        block = rows[len(right) : len(right) + step]
        prompts, expected = zip(*exchanges(start, held_out, block), strict=True)
        right += map(
            is_right, (reply.text for reply in responder.replies(prompts)), expected, strict=True
        )
    return {"eval_accuracy": sum(right) / len(right), "eval_rows": len(right)}


def describe_accuracy(results: dict[str, float]) -> str:
    share, rows = results["eval_accuracy"], int(results["eval_rows"])
    low, high = share_interval(round(share * rows), rows)
    return f"Held-out accuracy: {share:.1%} [{low:.1%}, {high:.1%}] of {rows:,} rows"


def exchanges(start: Start, corpus: Corpus, rows: Iterable[int]) -> Iterator[tuple[list[int], str]]:
    """Each row's prompt ids, and the text of its last response."""
    tokenizer = start.tokenizer
    # There, a space before the response only parts it from the prompt.
    is_frameless = tokenizer.chat_template == prompt_formats.bare_template(tokenizer)
    for sequence in map(corpus.__getitem__, rows):
        ids = sequence["input_ids"].tolist()
        begin = np.flatnonzero(sequence["trained"] == 0).max(initial=-1) + 1
        text = tokenizer.backend_tokenizer.decode(ids[begin:-1], skip_special_tokens=False)
        yield ids[:begin], text.removeprefix(" ") if is_frameless else text


def spread(corpus: Corpus, most: int) -> list[int]:
    """Evenly spaced rows, since a file may be sorted by its labels."""
    wanted = min(most, len(corpus))
    return [number * len(corpus) // wanted for number in range(wanted)]


def _responses(start: Start, data: Data) -> list[str]:
    """One for each distinct row, so that copies of a row do not pass for uses of a label."""
    sample = spread(data.train, SAMPLE)
    for sequence in map(data.train.__getitem__, sample):
        if np.count_nonzero(np.diff(sequence["trained"] > 0)) > 1:  # a conversation
            return []
    texts = [text for _, text in exchanges(start, data.train, sample)]
    if max(map(len, texts)) > LONGEST_LABEL and not are_json(texts):
        return []
    rows = (exchanges(start, part, range(len(part))) for part in (data.train, data.validation))
    return [
        text for _, text in dict.fromkeys((hash(tuple(ids)), text) for ids, text in chain(*rows))
    ]
