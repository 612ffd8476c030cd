"""`classify`, against scoring each label in full with a stock Llama."""

from contextlib import nullcontext

import pytest
import torch

import atom_hf
from atom_hf import AtomError
from tests.atom_hf.tasks.support import LABELS, tickets
from tests.support import through_torch

CHOICES = ["the", "the cat", "then", "a dog", "Zoë", "<|endoftext|>"]


@torch.inference_mode()
def exhaustive(model, tokenizer, text):
    turn = [{"role": "user", "content": text}]
    prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)
    scores = []
    for choice in CHOICES:
        label = tokenizer.encode(choice, add_special_tokens=False, split_special_tokens=True)
        ids = torch.tensor([*prompt, *label, tokenizer.eos_token_id])
        logprobs = model(ids[None]).logits[0].log_softmax(-1)[len(prompt) - 1 : -1]
        scores.append(logprobs.gather(1, ids[len(prompt) :, None]).sum())
    return dict(zip(CHOICES, torch.stack(scores).softmax(0).tolist(), strict=True))


@pytest.mark.parametrize("on_torch", [False, True])
def test_probabilities_are_those_of_whole_labels(tiny, stock, on_torch):
    texts = ["Tom saw", "One day", "x"]
    with through_torch(tiny[0]) if on_torch else nullcontext():
        results = atom_hf.classify(*tiny, texts, CHOICES)
        winners = [atom_hf.chat(*tiny, text, choices=CHOICES) for text in texts]
    for text, result, winner in zip(texts, results, winners, strict=True):
        expected = exhaustive(stock, tiny[1], text)
        assert result.probabilities == pytest.approx(expected, abs=3e-4)
        assert result.label == winner == max(expected, key=expected.get)


def test_a_model_that_never_learnt_the_labels_is_not_run_on_them_all(tiny, made):
    choices = [f"{letter}_{number}" for letter in "abc" for number in range(30)]
    assert atom_hf.chat(*tiny, "Tom saw", choices=choices) in choices
    assert len(made) <= 16


def test_a_prompt_is_computed_once_and_hopeless_labels_not_at_all(router, made):
    choices = [*LABELS, *(f"{letter}{number}" for letter in "QXZ" for number in range(30))]
    atom_hf.classify(*atom_hf.load(router.output_dir), ["1 my"], choices)
    assert 1 < len(made) < 10
    assert all(later.cached_tokens >= len(made[0].prompt_ids) for later in made[1:])


def test_a_threshold_leaves_doubtful_texts_unlabelled(router):
    pair, texts = atom_hf.load(router.output_dir), [*(text for text, _ in tickets(5)), "?", "Tom"]
    results = atom_hf.classify(*pair, texts)
    best = [max(result.probabilities.values()) for result in results]
    threshold = sorted(best)[2]
    expected = [
        item.label if share >= threshold else None
        for item, share in zip(results, best, strict=True)
    ]
    assert expected.count(None) == 2
    assert [item.label for item in atom_hf.classify(*pair, texts, threshold=threshold)] == expected


@pytest.mark.parametrize(
    ("texts", "options", "cause"),
    [
        (["a"], {}, "need choices"),
        ("a", {"choices": CHOICES}, "list of strings"),
        (["a", None], {"choices": CHOICES}, r"texts\[1\]"),
        (["a", "a b " * 99], {"choices": CHOICES}, r"texts\[1\].*context"),
        (["a"], {"choices": CHOICES, "threshold": 80}, "from 0 to 1"),
    ],
)
def test_bad_input_is_named(tiny, texts, options, cause):
    with pytest.raises(AtomError, match=cause):
        atom_hf.classify(*tiny, texts, **options)
