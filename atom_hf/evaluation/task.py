"""How often a model gives the expected answer, as `generate --input` would write it."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from tqdm.auto import tqdm

from atom_hf.constraints.grammar import checked_choices
from atom_hf.data.answers import are_json, infer_labels, label_key
from atom_hf.data.columns import FLAGS
from atom_hf.data.examples import Example, read_examples
from atom_hf.data.in_memory import Data
from atom_hf.data.rows import Report, listing
from atom_hf.data.sources import Source
from atom_hf.evaluation import answers as scoring
from atom_hf.evaluation.inputs import evaluating, one_source
from atom_hf.evaluation.intervals import Interval, ratio_interval, share_interval, sign_test
from atom_hf.json_text import as_structure
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.interfaces import LanguageModel, TextTokenizer
from atom_hf.task_record import recorded_labels, recorded_schema
from atom_hf.tasks.prompting import as_messages
from atom_hf.tasks.responder import Responder

logger = logging.getLogger(__name__)

MISTAKES = 10


@dataclass(frozen=True)
class Mistake:
    where: str
    prompt: str
    expected: str
    answer: str | None
    error: str | None


@dataclass(frozen=True)
class Comparison:
    """A baseline on the same rows."""

    accuracy: float
    change: float  # the model's accuracy less the baseline's
    change_interval: Interval | None
    gained: int  # rows that only the model has right
    lost: int
    p_value: float  # McNemar's exact test


@dataclass(frozen=True)
class TaskResult:
    rows: int
    accuracy: float  # the share that is wholly right
    accuracy_interval: Interval
    unanswered: int  # such as for the token limit. They count as wrong.
    mistakes: list[Mistake]  # a few, from all over the data
    baseline: Comparison | None = None
    # For labels.
    macro_f1: float | None = None
    confusions: list[scoring.Confusion] | None = None
    coverage: list[scoring.Coverage] | None = None
    # For JSON.
    validity: float | None = None
    fields: dict[str, scoring.FieldScore] | None = None


@dataclass(frozen=True)
class _Answer:
    text: str | None
    error: str | None
    confidence: float


def evaluate_task(
    model: LanguageModel,
    tokenizer: TextTokenizer,
    data: Data,
    *,
    baseline: tuple[LanguageModel, TextTokenizer] | None = None,
    choices: Iterable[str] | None = None,
    json_schema: Mapping[str, object] | None = None,
    system: str | None = None,
    max_new_tokens: int | None = None,
    quantize: str | None = None,
    **reading: object,
) -> TaskResult:
    """Scores greedy answers to the data's prompts against its responses.

    Both models are held to `choices` or `json_schema`, which default to what `model` recorded.
    `reading` takes the flags that say how to read data, such as `prompt_column`.
    """
    examples = _read(one_source(data, reading))
    expected = [example.texts[-1].strip() for example in examples]
    if choices is None and json_schema is None:
        choices, json_schema = recorded_labels(tokenizer), recorded_schema(tokenizer)
    choices = None if choices is None else checked_choices(choices)
    if choices:
        spelt = {label_key(choice): choice.strip() for choice in choices}
        expected = [
            text if text in choices else spelt.get(label_key(text), text) for text in expected
        ]

    def answer(model: LanguageModel, tokenizer: TextTokenizer, scores: bool) -> list[_Answer]:
        with evaluating(model) as ready:
            responder = Responder(
                ready,
                tokenizer,
                choices=choices,
                json_schema=json_schema,
                threshold=0 if choices and scores else None,
                quantize=quantize,
                temperature=0,
                max_new_tokens=max_new_tokens,
            )
            return _answers(responder, examples, system)

    answers = answer(model, tokenizer, scores=True)
    texts, right = [item.text for item in answers], _right(answers, expected)
    result = TaskResult(
        rows=len(right),
        accuracy=float(right.mean()),
        accuracy_interval=share_interval(int(right.sum()), len(right)),
        unanswered=texts.count(None),
        mistakes=_mistakes(examples, answers, right),
    )
    if baseline:
        theirs = _right(answer(*baseline, scores=False), expected)
        result = replace(result, baseline=_compare(right, theirs))
    if not choices and are_json(expected):
        valid = sum(as_structure(text or "") is not None for text in texts) / len(texts)
        return replace(result, validity=valid, fields=scoring.field_scores(texts, expected))
    if choices:
        if unknown := sorted(set(expected) - {choice.strip() for choice in choices}):
            logger.warning(
                f"warning: the data expects answers that are no choice: {listing(unknown)}"
            )
        confidence = np.array([item.confidence for item in answers])
        result = replace(result, coverage=scoring.coverage(right, confidence))
    elif infer_labels(expected):
        logger.info(
            "The model records no labels, so it wrote freely. --choices would hold it to some."
        )
    else:
        return result
    f1, confusions = scoring.macro_f1(texts, expected), scoring.confusions(texts, expected)
    return replace(result, macro_f1=f1, confusions=confusions)


def _read(source: Source) -> list[Example]:
    examples = list(read_examples(source, report := Report()))
    if not examples:
        raise AtomError(f"{source.path} has no prompts with responses. Name them with {FLAGS}.")
    if any(example.kind == "story" for example in examples):
        raise AtomError(f"{source.path} holds stories, which `eval stories` measures.")
    if tools := next((example for example in examples if example.tools), None):
        raise AtomError(f"{tools.where} has tools, which `eval task` cannot put in a prompt.")
    left_out = "".join(f"; left out {n:,} {why}" for why, n in (+report.counts).items())
    logger.info(f"{source.path}: {report}{left_out}")
    return examples


def _answers(responder: Responder, examples: list[Example], system: str | None) -> list[_Answer]:
    conversations = (as_messages(example.messages[:-1], system) for example in examples)
    replies = responder.replies(responder.prompt(item, trusted=True) for item in conversations)
    return [
        _Answer(
            reply.text and reply.text.strip(),
            str(reply.error) if reply.error else None,
            max((reply.probabilities or {}).values(), default=np.nan),
        )
        for reply in tqdm(replies, total=len(examples), unit=" rows", leave=False, disable=None)
    ]


def _right(answers: list[_Answer], expected: list[str]) -> np.ndarray:
    return np.array(
        list(map(scoring.is_right, (item.text for item in answers), expected, strict=True))
    )


def _mistakes(examples: list[Example], answers: list[_Answer], right: np.ndarray) -> list[Mistake]:
    wrong = np.flatnonzero(~right)
    shown = min(MISTAKES, len(wrong))
    rows = (wrong[number * len(wrong) // shown] for number in range(shown))
    return [
        Mistake(
            examples[row].where,
            examples[row].texts[-2],
            examples[row].texts[-1],
            answers[row].text,
            answers[row].error,
        )
        for row in rows
    ]


def _compare(ours: np.ndarray, theirs: np.ndarray) -> Comparison:
    change = ours.astype(int) - theirs
    gained, lost = int((change > 0).sum()), int((change < 0).sum())
    interval = ratio_interval(change, np.ones_like(change))
    p_value = sign_test(gained, lost)
    return Comparison(float(theirs.mean()), float(change.mean()), interval, gained, lost, p_value)
