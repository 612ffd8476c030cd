"""The request-level call, on the engine and on torch alike."""

import copy
import gc
import json
import random
import threading
import weakref

import pytest
import torch

import atom_hf
from atom_hf import AtomError
from atom_hf.constraints.grammar import Unfinished
from atom_hf.engine.scheduler import Engine
from atom_hf.inference.completer import Completer
from atom_hf.modeling.completion import in_order
from tests.support import through_torch

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 4}, "happy": {"type": "boolean"}},
    "required": ["name", "happy"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def torch_pair(tiny):
    through_torch(model := copy.deepcopy(tiny[0]))
    return model, tiny[1]


@pytest.fixture(params=["engine", "torch"])
def pair(request, tiny, torch_pair):
    return tiny if request.param == "engine" else torch_pair


@pytest.fixture
def completer(request, pair):
    completer = Completer(*pair)
    assert isinstance(completer.decoder, Engine) == (
        request.node.callspec.params["pair"] == "engine"
    )
    return completer


@torch.no_grad()
def scores_after(model, ids):
    """[len(ids), vocabulary] log-probabilities, from one whole forward pass."""
    return model(torch.tensor([ids])).logits[0].log_softmax(-1)


def mixed_requests(completer):
    rng = random.Random(0)
    for seed in range(24):
        prompt = [rng.randrange(1, 384) for _ in range(rng.randint(1, 70))]
        extra = [rng.randrange(1, 384) for _ in range(3)]
        yield completer.complete(
            prompt,
            seed=seed,
            temperature=rng.choice([0, 0.8]),
            top_k=rng.choice([0, 5]),
            repetition_penalty=rng.choice([1, 1.3]),
            max_new_tokens=rng.randint(0, 40),
            stop=rng.choice([None, " the"]),
            logprobs=rng.choice([None, 0, 2]),
            force=rng.choice([None, lambda ids, extra=extra: extra[: len(ids) % 4]]),
        )


def test_mixed_requests_get_the_same_results_together_alone_and_on_either_decoder(tiny, torch_pair):
    expected = [completion.result() for completion in mixed_requests(Completer(*tiny))]
    assert {one.finish_reason for one in expected} >= {"stop", "length"}
    for pair in (tiny, torch_pair):
        for one, alone in zip(in_order(mixed_requests(Completer(*pair))), expected, strict=True):
            assert (one.tokens, one.text) == (alone.tokens, alone.text)
            assert one.finish_reason == alone.finish_reason
            if one.finish_reason != "stop":  # which may come before forced tokens are scored
                ours, theirs = ([item.logprob for item in x.logprobs] for x in (one, alone))
                assert ours == pytest.approx(theirs, abs=1e-3)


@pytest.mark.parametrize("new_tokens", [0, 9])
def test_log_probabilities_are_the_models_own_for_prompt_forced_and_chosen_tokens(
    completer, tiny, new_tokens
):
    completion = completer.complete(
        "Once upon a time",
        max_new_tokens=new_tokens,
        temperature=1.5,
        seed=0,
        logprobs=3,
        logprobs_from=1,
        force=lambda window: [50, 60],
    ).result()
    ids = completion.prompt_ids + completion.tokens
    assert [token for token, _, _ in completion.logprobs] == ids[1:]
    assert completion.tokens[:2] == completion.tokens[3:5] == [50, 60][:new_tokens]
    for (token, logprob, top), row in zip(
        completion.logprobs, scores_after(tiny[0], ids[:-1]), strict=True
    ):
        assert logprob == pytest.approx(row[token].item(), abs=1e-3)
        assert [token for token, _ in top] == row.topk(3).indices.tolist()


def test_log_probabilities_go_on_after_the_window_slides(completer, tiny):
    length = {"min_new_tokens": 30, "max_new_tokens": 30}
    completion = completer.complete([40] * 50, logprobs_from=45, seed=0, **length).result()
    ids = completion.prompt_ids + completion.tokens
    assert [item.token for item in completion.logprobs] == ids[45:]
    expected = scores_after(tiny[0], ids[33:-1])[-1, ids[-1]].item()  # from the newer half of 65
    assert completion.logprobs[-1].logprob == pytest.approx(expected, abs=1e-3)


def test_forced_tokens_are_fed_in_one_pass(torch_pair):
    model, widths = torch_pair[0], []
    script = iter([[], [50, 60, 70]])
    completion = Completer(*torch_pair).complete(
        [40], max_new_tokens=5, temperature=0, force=lambda window: next(script)
    )
    with model.model.embed_tokens.register_forward_hook(
        lambda _, ids, __: widths.append(ids[0].numel())
    ):
        assert completion.result().tokens[1:4] == [50, 60, 70]
    assert widths == [1, 4]


def test_a_fault_or_a_cancellation_ends_only_its_own_request(completer):
    settings = {"seed": 0, "min_new_tokens": 20, "max_new_tokens": 20}
    expected = completer.complete("The", **settings).result().text
    broken = completer.complete("The", steer=lambda window, logits: 1 / 0, **settings).start()
    left = completer.complete("The", steer=lambda window, logits: None, **settings).start()
    whole = completer.complete("The", **settings).start()
    pieces = iter(left)
    next(pieces)
    pieces.close()
    assert whole.result().text == expected
    assert [one.finish_reason for one in (broken, left, whole)] == ["error", "cancelled", "length"]
    assert expected.startswith(left.text) and len(left.tokens) < 20
    with pytest.raises(ZeroDivisionError):
        broken.result()


def test_in_the_background_nobody_has_to_wait(completer):
    done, settings = threading.Event(), {"seed": 0, "min_new_tokens": 70, "max_new_tokens": 70}
    with completer.in_background():
        completion = completer.complete(
            "The", notify=lambda one: one.finish_reason and done.set(), **settings
        ).start()
        assert done.wait(60)
    assert completion.text == completer.complete("The", **settings).result().text


def test_finished_requests_are_not_kept(completer):
    many = (completer.complete("The", max_new_tokens=2) for _ in range(200))
    references = [weakref.ref(completion) for completion in in_order(many)]
    gc.collect()
    assert sum(reference() is not None for reference in references) <= 64


@pytest.mark.parametrize(
    "wrong",
    [
        {"prompt": []},
        {"prompt": [384]},
        {"prompt": [-1]},
        {"prompt": [1.5]},
        {"prompt": [[1], [2, 3]]},
        {"logprobs": -1},
        {"logprobs_from": 0},
        {"logprobs_from": 1, "prompt": [1] * 100},
        {"stop": "a", "choices": ["a"]},
    ],
    ids=lambda wrong: str(wrong)[:30],
)
def test_a_bad_request_is_refused_by_name_before_it_is_queued(tiny, wrong):
    with pytest.raises(AtomError, match=next(iter(wrong))):
        Completer(*tiny).complete(**{"prompt": "The"} | wrong)


def test_generate_text_keeps_to_its_choices_and_its_schema(pair):
    settings = {"temperature": 2, "seed": 0, "return_full_text": False}
    choices = ["cat", "cats", "a \u00e9\U0001f98a"]
    assert set(atom_hf.generate_text(*pair, ["A"] * 20, choices=choices, **settings)) <= {*choices}
    for text in atom_hf.generate_text(*pair, ["A", "A ", ""], json_schema=SCHEMA, **settings):
        assert list(json.loads(text)) == ["name", "happy"]
    for prompt in ("She was very", "She was very "):
        assert atom_hf.generate_text(*pair, prompt, choices=["happy"]) == "She was very happy"


def test_an_answer_that_the_token_limit_cuts_is_never_returned(completer):
    settings = {"json_schema": SCHEMA, "temperature": 0}
    whole = completer.complete("A", **settings).result()
    for limit in range(len(whole.tokens) - 1):
        cut = completer.complete("A", max_new_tokens=limit, **settings).wait()
        assert (cut.finish_reason, type(cut.error), cut.answer) == ("length", Unfinished, None)
    just = completer.complete("A", max_new_tokens=len(whole.tokens) - 1, **settings).result()
    assert (just.answer, just.finish_reason) == (whole.answer, "end")
