"""`generate_text` follows a checkpoint's generation config as `generate` does, or says why not."""

import copy
from contextlib import nullcontext
from itertools import pairwise

import pytest
import torch
from transformers import GenerationConfig, WatermarkingConfig

import atom_hf
from atom_hf import AtomError
from tests.support import through_torch

PROMPTS = ["The dog", "One day, Tom saw a"]
LENGTH = 30


def changing(written):
    """Values that change the text, given the tokens that are written without them."""
    return {
        "max_length": 15,
        "max_new_tokens": 7,
        "min_length": 25,
        "min_new_tokens": 20,
        "stop_strings": [" a"],
        "repetition_penalty": 1.5,
        "no_repeat_ngram_size": 1,
        "bad_words_ids": [written[2:4], written[6:7]],
        "forced_eos_token_id": 0,
        "suppress_tokens": written[1:4],
        "begin_suppress_tokens": written[:1],
        "sequence_bias": [[written[1:3], -50.0], [[100], 3.0]],
        "eos_token_id": [0, written[5]],
    }


REFUSED = {
    "max_time": 1e-9, "num_beams": 3, "use_mtp": True, "top_h": 0.5, "forced_bos_token_id": 0,
    "encoder_repetition_penalty": 2.0, "exponential_decay_length_penalty": (2, 2.0),
    "token_healing": True, "guidance_scale": 2.0, "watermarking_config": WatermarkingConfig(),
    "num_return_sequences": 2, "encoder_no_repeat_ngram_size": 1, "is_assistant": True,
    "speculation_type": "other", "continuous_batching_config": {"block_size": 8},
    "penalty_alpha": 0.6, "dola_layers": "high", "diversity_penalty": 1.0, "num_beam_groups": 2,
    "constraints": [1], "force_words_ids": [[5]],
}  # fmt: skip
SAME_GREEDY_TEXT = {
    "do_sample": True, "temperature": 0.5, "top_k": 3, "top_p": 0.5, "min_p": 0.5, "typical_p": 0.2,
    "epsilon_cutoff": 0.2, "eta_cutoff": 0.2, "early_stopping": True, "length_penalty": 2.0,
    "use_cache": False, "cache_implementation": "dynamic", "cache_config": {}, "max_cache_len": 64,
    "renormalize_logits": True, "remove_invalid_values": True, "output_attentions": True,
    "output_hidden_states": True, "output_scores": True, "output_logits": True,
    "return_dict_in_generate": True, "pad_token_id": 5, "bos_token_id": 5,
    "decoder_start_token_id": 5, "num_assistant_tokens": 3, "assistant_confidence_threshold": 0.9,
    "num_assistant_tokens_schedule": "heuristic", "prompt_lookup_num_tokens": 2,
    "max_matching_ngram_size": 3, "assistant_early_exit": 1, "assistant_lookbehind": 3,
    "target_lookbehind": 3, "assistant_ensemble_weight": 0.5, "compile_config": None,
    "disable_compile": True, "low_memory": True, "prefill_chunk_size": 2,
    "transformers_version": "4.0.0",
}  # fmt: skip
FIELDS = [name for name in vars(GenerationConfig()) if not name.startswith("_")]


@pytest.fixture(scope="module")
def plain_llama(tiny, as_stock):
    model = as_stock(tiny[0])
    model.generation_config = GenerationConfig(eos_token_id=0, max_new_tokens=LENGTH)
    return model


@pytest.fixture
def llama(plain_llama):
    return copy.deepcopy(plain_llama)


@pytest.fixture(scope="module")
def plain_output(plain_llama, tiny):
    """With no field set: the ids after the first prompt, and the text after each."""
    return stock_ids(plain_llama, tiny[1], PROMPTS[0]), stock_texts(plain_llama, tiny[1])


def stock_ids(model, tokenizer, prompt):
    inputs = tokenizer(prompt, return_tensors="pt")
    output = model.generate(**inputs, do_sample=False, tokenizer=tokenizer)
    return getattr(output, "sequences", output)[0, inputs["input_ids"].shape[1] :].tolist()


def stock_texts(model, tokenizer):
    """Less the end token, which `generate` includes."""
    config, texts = model.generation_config, []
    for prompt in PROMPTS:
        ids = stock_ids(model, tokenizer, prompt)
        ended = ids[-1] in torch.tensor(config.eos_token_id)
        texts.append(tokenizer.decode(ids[:-1] if ended else ids))
    return texts


@pytest.mark.parametrize("name", FIELDS)
def test_each_field_gives_a_stock_llamas_greedy_text_or_is_refused_by_name(
    llama, plain_output, tiny, name
):
    tokenizer, config = tiny[1], llama.generation_config
    if name in REFUSED:
        setattr(config, name, REFUSED[name])
        with pytest.raises(AtomError, match=name):
            atom_hf.stream_text(llama, tokenizer, "The dog")
        return
    written, without = plain_output
    if name.startswith("min_"):
        config.eos_token_id = [0, written[5]]
        without = stock_texts(llama, tokenizer)
    if name == "max_length":
        config.max_new_tokens = None
    setattr(config, name, (changing(written) | SAME_GREEDY_TEXT)[name])  # a new field needs a value
    expected = stock_texts(llama, tokenizer)
    assert (expected == without) == (name in SAME_GREEDY_TEXT)
    greedy = {"temperature": 0, "return_full_text": False}
    assert atom_hf.generate_text(llama, tokenizer, PROMPTS, **greedy) == expected
    assert atom_hf.generate_text(llama, tokenizer, PROMPTS[0], **greedy) == expected[0]
    with through_torch(llama):
        assert atom_hf.generate_text(llama, tokenizer, PROMPTS, **greedy) == expected


def test_a_field_of_a_later_transformers_is_refused(llama, tiny):
    class LaterConfig(GenerationConfig):
        def __init__(self, top_z=None):
            super().__init__(eos_token_id=0)
            self.top_z = top_z

    llama.generation_config = LaterConfig(top_z=0.5)
    with pytest.raises(AtomError, match="top_z"):
        atom_hf.generate_text(llama, tiny[1])


@pytest.mark.parametrize(
    "field",
    [
        {"bad_words_ids": [[9999]]},
        {"forced_eos_token_id": 9999},
        {"min_p": 2},
        {"sequence_bias": 1},
    ],
    ids=str,
)
def test_a_faulty_value_is_named(llama, tiny, field):
    vars(llama.generation_config).update(field)
    with pytest.raises(AtomError, match=f"faulty {next(iter(field))}"):
        atom_hf.generate_text(llama, tiny[1], "The", temperature=1, max_new_tokens=1)


def test_the_defaults_that_old_checkpoints_spell_out_are_accepted(llama, tiny):
    expected = atom_hf.generate_text(llama, tiny[1], "The dog")
    vars(llama.generation_config).update(GenerationConfig._get_default_generation_params())
    assert atom_hf.generate_text(llama, tiny[1], "The dog") == expected


@pytest.mark.parametrize("on_engine", [True, False])
@pytest.mark.parametrize(
    "field", [{"min_p": 0.6}, {"typical_p": 0.5}, {"epsilon_cutoff": 0.08}, {"eta_cutoff": 0.5}]
)
def test_sampled_frequencies_are_those_of_a_stock_llamas_scores(llama, tiny, field, on_engine):
    tokenizer, inputs = tiny[1], tiny[1]("The", return_tensors="pt")
    usual = {"temperature": 1.5, "top_k": 12, "top_p": 0.9, "repetition_penalty": 1.3}
    usual |= {"do_sample": True, "max_new_tokens": 1, "eos_token_id": 0}

    def stock(**settings):
        llama.generation_config = GenerationConfig(**settings)
        output = llama.generate(**inputs, output_scores=True, return_dict_in_generate=True)
        return output.scores[0][0].softmax(0)

    without, expected = stock(**usual), stock(**usual, **field)
    kept = expected.nonzero().flatten()
    assert len(kept) < without.count_nonzero()
    with nullcontext() if on_engine else through_torch(llama):
        texts = atom_hf.generate_text(llama, tokenizer, ["The"] * 600, seed=0)
    shares = [texts.count("The" + tokenizer.decode([token])) / 600 for token in kept]
    assert shares == pytest.approx(expected[kept].tolist(), abs=0.06)
    assert sum(shares) == pytest.approx(1)


def test_processors_see_the_whole_text_when_the_window_slides(tiny):
    model, tokenizer = copy.deepcopy(tiny[0]), tiny[1]
    model.generation_config.no_repeat_ngram_size = 2
    ids = []
    length = {"min_new_tokens": 150, "max_new_tokens": 150, "temperature": 0}
    model.generate_text(tokenizer, "The", steer=lambda _, seen, __: ids.append(seen[-1]), **length)
    assert len(set(pairwise(ids))) == 149
