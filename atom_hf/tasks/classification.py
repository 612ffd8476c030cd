"""`atom_hf.classify`."""

from collections.abc import Iterable
from dataclasses import dataclass

from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.interfaces import LanguageModel, TextTokenizer
from atom_hf.tasks.prompting import as_messages
from atom_hf.tasks.responder import Responder


@dataclass(frozen=True)
class Classification:
    label: str | None  # None if its probability is under the threshold
    probabilities: dict[str, float]  # of each choice, in the order given. They sum to 1.


def classify(
    model: LanguageModel,
    tokenizer: TextTokenizer,
    texts: Iterable[str],
    choices: Iterable[str] | None = None,
    *,
    threshold: float = 0.0,
    system: str | None = None,
    quantize: str | None = None,
) -> list[Classification]:
    """The likeliest choice for each text, which is put through the model's prompt format.

    `choices` default to the labels that the model was tuned on. A choice that is 10,000 times less
    likely than the best may be given a probability of 0.
    """
    if isinstance(texts, str):
        raise AtomError("texts must be a list of strings. For one text, pass [text].")
    responder = Responder(
        model, tokenizer, choices=choices, threshold=threshold or 0, quantize=quantize
    )
    prompts = (responder.prompt(as_messages(text, system), trusted=True) for text in texts)
    results = []
    for index, reply in enumerate(responder.replies(prompts)):
        if reply.error:
            raise AtomError(f"texts[{index}]: {reply.error}") from reply.error
        results.append(Classification(reply.text, reply.probabilities or {}))
    return results
