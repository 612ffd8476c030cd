import copy
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import LlamaConfig, LlamaForCausalLM

import atom_hf
from atom_hf import AtomError
from atom_hf.formats.tokenizer_files import wrap_tokenizer
from atom_hf.modeling.completion import READ_AHEAD

PROMPTS = ["Once upon a time", "Tom", "One day, a little bird fell out of her nest and"]
GREEDY = {"temperature": 0, "return_full_text": False}


@torch.no_grad()
def uncached(model, tokenizer, ids, count):
    """Greedy text from whole forward passes, with the window that the docs describe."""
    context, window, new = model.config.max_position_embeddings, list(ids), []
    for _ in range(count):
        if len(window) > context:
            window = window[-context // 2 :]
        token = int(model(torch.tensor([window]), use_cache=False).logits[0, -1].argmax())
        if token == tokenizer.eos_token_id:
            break
        window.append(token)
        new.append(token)
    return tokenizer.decode(new)


def scripted(model, ids):
    """A copy of the model that writes exactly these tokens, and then its end token."""
    model, script = copy.deepcopy(model), iter(ids)

    def force(module, inputs, logits):
        logits[..., next(script, model.config.eos_token_id)] += 1e4

    model.lm_head.register_forward_hook(force)
    return model


@pytest.mark.parametrize("name", ["mini", "tiny"])
def test_cached_uncached_batched_and_streamed_agree(name, request):
    model, tokenizer = request.getfixturevalue(name)
    count = 110 if name == "tiny" else 30  # the tiny model slides its window
    expected = [uncached(model, tokenizer, tokenizer.encode(text), count) for text in PROMPTS]
    assert all(expected)
    settings = {"temperature": 0, "max_new_tokens": count}
    whole = [prompt + text for prompt, text in zip(PROMPTS, expected, strict=True)]
    assert [model.generate_text(tokenizer, text, **settings) for text in PROMPTS] == whole
    assert model.generate_text(tokenizer, PROMPTS, **settings) == whole
    assert ["".join(model.stream_text(tokenizer, text, **settings)) for text in PROMPTS] == expected


def test_repetition_penalty_matches_transformers_also_in_a_batch(mini, as_stock):
    model, tokenizer = mini
    stock = as_stock(model)
    settings = {"repetition_penalty": 1.5, "max_new_tokens": 25}
    expected = []
    for prompt in PROMPTS:
        ids = stock.generate(**tokenizer(prompt, return_tensors="pt"), do_sample=False, **settings)
        expected.append(tokenizer.decode(ids[0], skip_special_tokens=True))
    assert model.generate_text(tokenizer, PROMPTS, temperature=0, **settings) == expected


def test_the_horizon_cards_call(mini):
    model, tokenizer = mini
    output = model.generate_text(
        tokenizer,
        prompt="The history of artificial intelligence",
        max_new_tokens=60,
        temperature=0.75,
        top_k=40,
        top_p=0.9,
        repetition_penalty=1.18,
    )
    assert output.startswith("The history of artificial intelligence")
    assert len(output) > len("The history of artificial intelligence")


def test_sampled_frequencies_follow_the_truncated_distribution(tiny):
    model, tokenizer = tiny
    with torch.no_grad():
        top = model(**tokenizer("The", return_tensors="pt")).logits[0, -1].topk(4)
    settings = {"temperature": 1.5, "top_k": 4, "max_new_tokens": 1, "return_full_text": False}
    texts = model.generate_text(tokenizer, ["The"] * 2000, seed=0, **settings)
    shares = [texts.count(tokenizer.decode([token])) / 2000 for token in top.indices]
    assert shares == pytest.approx((top.values / 1.5).softmax(0).tolist(), abs=0.035)
    assert sum(shares) == pytest.approx(1)


def test_a_seed_repeats_and_leaves_global_state_alone(tiny):
    model, tokenizer = tiny
    before = torch.get_rng_state(), random.getstate()
    first, again, other = (
        model.generate_text(tokenizer, "The", seed=seed, max_new_tokens=20) for seed in (1, 1, 2)
    )
    assert first == again != other
    assert model.generate_text(tokenizer, ["The", "A"], seed=1, max_new_tokens=20)[0] == first
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()


def test_an_empty_prompt_starts_a_document(mini):
    model, tokenizer = mini
    expected = uncached(model, tokenizer, [tokenizer.eos_token_id], 12)
    assert model.generate_text(tokenizer, "", max_new_tokens=12, **GREEDY) == expected != ""
    assert model.generate_text(tokenizer, []) == []
    assert model.generate_text(tokenizer, "Hi", max_new_tokens=0) == "Hi"


def test_an_iterator_of_prompts_is_read_only_so_far_ahead(tiny):
    model, tokenizer = tiny
    numbers, settings = itertools.count(), {"seed": 0, "max_new_tokens": 3}
    texts = model.generate_text(tokenizer, (f"Day {n}" for n in numbers), **settings)
    first = list(itertools.islice(texts, 300))
    assert first == model.generate_text(tokenizer, [f"Day {n}" for n in range(300)], **settings)
    assert next(numbers) <= 300 + READ_AHEAD


def test_threads_get_the_texts_that_they_would_alone(tiny):
    model, tokenizer = tiny

    def write(seed):
        settings = {"seed": seed, "max_new_tokens": 90, "min_new_tokens": 80, "stop": " and the"}
        if seed % 2:
            return "".join(model.stream_text(tokenizer, "The", **settings))
        return model.generate_text(tokenizer, "The", **settings)

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(write, range(24))) == list(map(write, range(24)))


def test_a_prompt_past_the_context_keeps_its_end(tiny):
    model, tokenizer = tiny
    prompt = " Tom had a big red ball." * 30
    expected = uncached(model, tokenizer, tokenizer.encode(prompt)[-64:], 10)
    assert model.generate_text(tokenizer, prompt, max_new_tokens=10, **GREEDY) == expected


@given(text=st.text("ab é🦊\n", max_size=24), stop=st.text("ab🦊", min_size=1, max_size=3))
def test_streams_hold_whole_characters_and_end_before_a_stop_string(tiny, text, stop):
    model, tokenizer = tiny
    model = scripted(model, tokenizer.encode(text))
    pieces = list(model.stream_text(tokenizer, "x", stop=stop, temperature=0))
    assert "".join(pieces) == text.partition(stop)[0]
    assert all(pieces)


def test_min_new_tokens_holds_off_the_end_token(tiny):
    model, tokenizer = tiny
    assert scripted(model, []).generate_text(tokenizer, "The", **GREEDY) == ""
    held = scripted(model, []).generate_text(tokenizer, "The", min_new_tokens=5, **GREEDY)
    assert held == uncached(model, tokenizer, tokenizer.encode("The"), 5)


def test_an_appended_end_token_is_left_off_the_prompt_and_a_start_token_kept(tiny):
    model, tokenizer = tiny
    for template, start in (("$A <|endoftext|>", []), ("<|endoftext|> $A <|endoftext|>", [0])):
        wrapping = copy.deepcopy(tokenizer)
        wrapping.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single=template, special_tokens=[("<|endoftext|>", 0)]
        )
        assert wrapping.encode("The dog")[-1] == 0
        expected = uncached(model, tokenizer, start + tokenizer.encode("The dog"), 15)
        assert model.generate_text(wrapping, "The dog", max_new_tokens=15, **GREEDY) == expected


def test_a_sentencepiece_style_tokenizer_keeps_the_first_space(tiny):
    backend = Tokenizer(models.WordLevel({"</s>": 0, "▁a": 1, "▁cat": 2, "▁sat": 3}, "</s>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.add_special_tokens(["</s>"])
    model = scripted(tiny[0], [2, 3])
    assert model.generate_text(wrap_tokenizer(backend), "a", temperature=0) == "a cat sat"


def test_any_llama_generates_with_its_own_stored_settings(tiny):
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 384}
    config = LlamaConfig(**shape, num_attention_heads=4, num_key_value_heads=2, eos_token_id=0)
    model, tokenizer = LlamaForCausalLM(config), tiny[1]
    model.generation_config.max_new_tokens = 6
    expected = uncached(model, tokenizer, tokenizer.encode("Hi"), 6).rstrip("\ufffd")
    assert atom_hf.generate_text(model, tokenizer, "Hi") == "Hi" + expected


@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_p": 1.5},
        {"top_k": -1},
        {"top_k": 2.5},
        {"repetition_penalty": 0},
        {"max_new_tokens": -1},
        {"min_new_tokens": 9, "max_new_tokens": 3},
        {"stop": ""},
        {"seed": "one"},
        {"prompt": 3},
        {"prompt": "\udc80"},
        {"num_beams": 2},
    ],
    ids=ascii,
)
def test_impossible_settings_are_refused_by_name_before_any_piece(tiny, setting):
    model, tokenizer = tiny
    for call in (model.generate_text, model.stream_text):
        with pytest.raises(AtomError, match=next(iter(setting))):
            call(tokenizer, **setting)


def test_a_trailing_space_continues_as_the_likeliest_word_after_it(mini):
    model, tokenizer = mini
    prompts, expected = ["Once upon a time", "Tom saw a", "She said,"], []
    for prompt in prompts:
        ids = tokenizer.encode(prompt)
        ranked = model(torch.tensor([ids])).logits[0, -1].argsort(descending=True).tolist()
        first = next(token for token in ranked if tokenizer.decode([token]).startswith(" "))
        rest = uncached(model, tokenizer, [*ids, first], 11)
        expected.append(prompt + tokenizer.decode([first]) + rest)
    spaced, settings = [f"{text} " for text in prompts], {"temperature": 0, "max_new_tokens": 12}
    assert model.generate_text(tokenizer, spaced, **settings) == expected
    word = "".join(model.stream_text(tokenizer, spaced[0], stop=" ", **settings))
    assert word == expected[0].split()[4]


@pytest.mark.parametrize(
    ("recorded", "template", "prompt", "is_healed"),
    [
        ("raw", None, "The dog ", True),
        ("prompt", None, "The dog ", False),
        ("chat", "Q: {{ messages[0].content }} A: ", "Q: The dog A: ", False),
        ("chat", "Q: {{ messages[0].content }} A: ", "The dog ", True),
        (None, "{{ messages[0].content }} ", "The dog ", False),
        (None, "{{ raise_exception('It needs a system turn') }}", "The dog ", True),
    ],
)
def test_a_space_that_was_trained_is_kept(tiny, recorded, template, prompt, is_healed):
    model, tokenizer, windows = tiny[0], copy.deepcopy(tiny[1]), []
    tokenizer.init_kwargs["prompt_format"], tokenizer.chat_template = recorded, template
    watch = {"steer": lambda index, window, logits: windows.append(list(window))}
    model.generate_text(tokenizer, prompt, max_new_tokens=1, **watch)
    assert windows == [tokenizer.encode(prompt[:-1] if is_healed else prompt)]
