"""`model.generate` and `pipeline` on the engine, against transformers' own class."""

import copy
import json
import pickle

import peft
import pytest
import torch
import transformers as hf
from transformers.modeling_outputs import CausalLMOutputWithPast

import atom_hf
from atom_hf.inference import transformers_generate

PROMPTS = ["Once upon a time", "Tom", "One day, a little bird fell"]
CACHE = "cache" if "cache" in vars(CausalLMOutputWithPast()) else "past_key_values"
GREEDY = {"do_sample": False, "max_new_tokens": 20}


@pytest.fixture(scope="module")
def stock(tiny, as_stock):
    return as_stock(tiny[0])


@pytest.fixture(scope="module")
def batch(tiny):
    return dict(tiny[1](PROMPTS, return_tensors="pt", padding=True))


@pytest.fixture
def torch_passes(monkeypatch):
    """Counts forward passes of torch, without a hook that would keep a model off the engine."""
    passes, linear = [], torch.nn.functional.linear
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *x: passes.append(1) or linear(*x))
    return passes


class Recorder:
    def __init__(self):
        self.seen = []

    def put(self, ids):
        self.seen.append(ids.tolist())

    def end(self):
        self.seen.append("end")


def rows_stop_in_turn(ids, scores, **unused):
    return ids.shape[1] >= 22 + 3 * torch.arange(len(ids))


def favour_even_ids(ids, scores):
    return scores + 2 * (torch.arange(scores.shape[1]) % 2 == ids[:, -1:] % 2)


def cases(tokenizer):
    ends = tokenizer.encode(".") + tokenizer.encode(",")
    return {
        "plain": {},
        "end tokens": {"eos_token_id": ends, "pad_token_id": 5},
        "no end token": {"eos_token_id": None, "stopping_criteria": [rows_stop_in_turn]},
        "min_new_tokens": {"eos_token_id": ends, "min_new_tokens": 15},
        "lengths": {
            "max_new_tokens": None,
            "max_length": 40,
            "min_length": 30,
            "eos_token_id": ends,
        },
        "penalty": {"repetition_penalty": 1.5},
        "n-grams": {"no_repeat_ngram_size": 2, "eos_token_id": ends},
        "criteria": {"stopping_criteria": [rows_stop_in_turn]},
        "processor": {"logits_processor": [favour_even_ids]},
        "own length": {"stopping_criteria": [hf.MaxLengthCriteria(50)]},
        "prefix": {"prefix_allowed_tokens_fn": lambda row, ids: list(range(100 + row, 200))},
        "stop strings": {"stop_strings": [" the", "."], "tokenizer": tokenizer},
        "top-k of one": {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
        "top-p of none": {"do_sample": True, "top_p": 0.0},
    }


@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_engine_gives_a_stock_llamas_ids(tiny, stock, batch, torch_passes, is_streamed):
    for name, case in cases(tiny[1]).items():
        streamers = [Recorder() if is_streamed else None for _ in range(2)]
        torch_passes.clear()
        ours = tiny[0].generate(**batch, **GREEDY | case, streamer=streamers[0])
        assert not torch_passes, name
        expected = stock.generate(**batch, **GREEDY | case, streamer=streamers[1])
        assert torch_passes and ours.tolist() == expected.tolist(), name
        assert not is_streamed or streamers[0].seen == streamers[1].seen, name


@pytest.mark.parametrize("case", [{}, {"no_repeat_ngram_size": 3}])
def test_it_runs_on_past_the_context_as_a_stock_llama_does(tiny, stock, batch, case):
    settings = GREEDY | case | {"max_new_tokens": 70, "min_new_tokens": 70}
    assert torch.equal(tiny[0].generate(**batch, **settings), stock.generate(**batch, **settings))


def test_a_repetition_penalty_ignores_the_padding_as_a_stock_llama_does(tiny, stock):
    ids = tiny[1]("Tom", return_tensors="pt").input_ids
    likeliest = stock.generate(ids, **GREEDY)[:, ids.shape[1], None]
    padded = torch.cat([likeliest, ids], dim=1)
    settings = GREEDY | {"repetition_penalty": 9.0}
    for is_seen in (0, 1):
        mask = torch.tensor([[is_seen] + [1] * ids.shape[1]])
        ours = tiny[0].generate(padded, attention_mask=mask, **settings)
        assert torch.equal(ours, stock.generate(padded, attention_mask=mask, **settings))


def test_positional_arguments_and_missing_inputs_work(tiny, stock, batch, torch_passes):
    config = hf.GenerationConfig(**GREEDY, bos_token_id=0, pad_token_id=5)
    calls = [
        (batch["input_ids"].masked_fill(batch["attention_mask"] == 0, 5), config),
        (None, config),
    ]
    ours = [tiny[0].generate(*arguments).tolist() for arguments in calls]
    assert not torch_passes
    assert ours == [stock.generate(*arguments).tolist() for arguments in calls]


def test_what_the_engine_cannot_do_goes_the_stock_way(tiny, stock, batch, monkeypatch):
    monkeypatch.setattr(transformers_generate, "engine_for", lambda model: pytest.fail("engine"))
    right = tiny[1](PROMPTS, return_tensors="pt", padding=True, padding_side="right")
    one = {"input_ids": batch["input_ids"][-1:]}
    for case in (
        batch | {"num_beams": 2},
        batch | {"generation_config": hf.GenerationConfig(num_beams=2)},
        batch | {"return_dict_in_generate": True, "output_scores": True},
        one | {"prompt_lookup_num_tokens": 2},
        one | {"cache_implementation": "static"},
        {"inputs_embeds": stock.model.embed_tokens(one["input_ids"])},
        {"input_ids": torch.full((1, 70), 40)},
        dict(right),
    ):  # fmt: skip
        ours, expected = (model.generate(**GREEDY | case) for model in (tiny[0], stock))
        assert type(ours) is type(expected)
        assert torch.equal(*(getattr(output, "sequences", output) for output in (ours, expected)))
    cache = hf.DynamicCache()
    ids = tiny[0].generate(**one, **GREEDY, **{CACHE: cache})
    assert cache.get_seq_length() == ids.shape[1] - 1
    with pytest.raises(ValueError, match="max_new_token"):
        tiny[0].generate(**one, max_new_token=3)


def test_prompt_tuning_keeps_its_virtual_tokens(tiny, stock, batch):
    outputs = []
    for model in (tiny[0], stock):
        torch.manual_seed(0)
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
        outputs.append(
            peft.get_peft_model(copy.deepcopy(model), config).generate(**batch, **GREEDY)
        )
    assert torch.equal(*outputs)
    assert not torch.equal(outputs[0], stock.generate(**batch, **GREEDY))


def test_samples_follow_a_stock_llamas_scores_and_torchs_seed(tiny, stock):
    inputs = tiny[1]("The", return_tensors="pt")
    settings = {
        "do_sample": True,
        "temperature": 1.5,
        "top_k": 8,
        "top_p": 0.8,
        "max_new_tokens": 1,
    }
    scores = stock.generate(**inputs, **settings, output_scores=True, return_dict_in_generate=True)
    drawn = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        drawn.append(tiny[0].generate(**inputs, **settings, num_return_sequences=1000)[:, -1])
    assert torch.equal(drawn[0], drawn[1]) and not torch.equal(drawn[0], drawn[2])
    shares, expected = drawn[0].bincount(minlength=384) / 1000, scores.scores[0][0].softmax(0)
    assert torch.equal(shares > 0, expected > 0)
    assert shares.tolist() == pytest.approx(expected.tolist(), abs=0.05)


def test_a_loaded_llama_uses_the_engine_and_stays_a_plain_llama(
    tiny, stock, tmp_path, torch_passes
):
    for part in (stock, tiny[1]):
        part.save_pretrained(tmp_path / "llama")
    model, tokenizer = atom_hf.load(tmp_path / "llama")
    texts = []
    for one in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), stock):
        assert not torch_passes
        writer = hf.pipeline("text-generation", one, tokenizer=tokenizer)
        texts.append(writer(PROMPTS, batch_size=2, **GREEDY))
    assert torch_passes and texts == [texts[-1]] * 4
    model.save_pretrained(tmp_path / "again")
    before, after = (
        json.loads((tmp_path / n / "config.json").read_text()) for n in ("llama", "again")
    )
    assert after == before and after["architectures"] == ["LlamaForCausalLM"]
    assert not list((tmp_path / "again").glob("*.py"))
