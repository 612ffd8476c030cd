"""The torch-free pair behaves as the one from `atom_hf.load`, or gives way to it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jinja2 import TemplateError
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, pre_tokenizers

import atom_hf
from atom_hf import AtomError
from atom_hf.inference.loading import EngineModel, load_for_inference
from atom_hf.prompt_formats import prompt_format
from tests.support import SMOLLM2

END = "<|endoftext|>"
TEXTS = st.lists(st.sampled_from([END, "  ", " 1", "23", "the"]) | st.text(max_size=4)).map("".join)
TEMPLATE = """
{%- set state = namespace(turns=0) %}
{% for message in messages %}
  {% if message.role == 'skip' %}{% continue %}{% endif %}
  {% set state.turns = state.turns + 1 %}
  {% generation %}{{ dict(said=message.content) | tojson(indent=1) }}{% endgeneration %}
  {{ message.name is defined }} {{ state.turns }}{{ eos_token }}{{ pad_token }}{{ bos_token }}
{% endfor %}
{% if add_generation_prompt and not tools %}{{ strftime_now('%Y') }}:{% endif %}
"""


def change(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def assert_alike(source):
    (model, ours), (reference, theirs) = load_for_inference(source), atom_hf.load(source)
    assert isinstance(model, EngineModel)
    assert (len(ours), ours.eos_token_id) == (len(theirs), theirs.eos_token_id)
    assert prompt_format(ours) == prompt_format(theirs)

    @given(TEXTS, st.booleans())
    def same_ids_and_prompts(text, flag):
        encoded = [one.encode(text, add_special_tokens=flag) for one in (ours, theirs)]
        assert encoded[0] == encoded[1]
        turns = [{"role": role, "content": text, "name": None} for role in ("user", "skip", "user")]
        settings = {"tokenize": False, "add_generation_prompt": flag}
        if theirs.chat_template:
            expected = theirs.apply_chat_template(turns, **settings)
            assert ours.apply_chat_template(turns, **settings) == expected

    same_ids_and_prompts()
    prompts, settings = ["", "In  1923 Tom "], {"seed": 0, "max_new_tokens": 20}
    expected = atom_hf.generate_text(reference, theirs, prompts, **settings)
    assert atom_hf.generate_text(model, ours, prompts, **settings) == expected


def test_the_bundled_model_is_alike():
    assert_alike("atom-mini")


def test_smollm2_is_alike(real_data):
    assert_alike(f"{SMOLLM2}-Instruct")


def test_a_gpt2_tokenizer_and_an_intricate_template_are_alike(standard):
    backend = Tokenizer.from_file(file := str(standard / "tokenizer.json"))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split("h", "isolated"), backend.pre_tokenizer]
    )
    backend.save(file)
    (standard / "chat_template.jinja").write_text(TEMPLATE)
    assert_alike(standard)
    roles = {"bos_token": END, "unk_token": END, "add_prefix_space": True}
    change(standard / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", **roles)
    assert_alike(standard)


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ messages.append(1) }}",
        "{{ dict.update(messages[0], role=1) }}",
        "{{ namespace(__html__=1) }}",
        "{{ raise_exception('No') }}",
    ],
)
def test_a_template_stays_in_its_sandbox(standard, template):
    (standard / "chat_template.jinja").write_text(template)
    tokenizer = load_for_inference(standard)[1]
    with pytest.raises(TemplateError):
        tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("generation_config.json", {"no_repeat_ngram_size": 1}),
        ("tokenizer_config.json", {"split_special_tokens": True}),
        (
            "tokenizer_config.json",
            {"tokenizer_class": "LlamaTokenizer", "bos_token": END, "unk_token": END},
        ),
        ("tokenizer_config.json", {"additional_special_tokens": ["he"]}),
        ("config.json", {"hidden_act": "gelu"}),
    ],
    ids=str,
)
def test_what_needs_transformers_is_loaded_with_it(standard, file, settings):
    change(standard / file, **settings)
    assert isinstance(load_for_inference(standard)[0], atom_hf.AtomForCausalLM)


@pytest.mark.parametrize(
    "fault", ["missing", "extra", "misshapen", "head", "truncated", "vocabulary"]
)
def test_a_damaged_checkpoint_is_refused_in_the_words_of_load(standard, fault):
    tensors = load_file(file := standard / "model.safetensors")
    norm, embedding = tensors.pop("model.norm.weight"), tensors["model.embed_tokens.weight"]
    if fault != "missing":
        tensors["model.norm.weight"] = norm[1:].clone() if fault == "misshapen" else norm
    tensors |= {"extra": {"spare": norm.clone()}, "head": {"lm_head.weight": embedding + 1}}.get(
        fault, {}
    )
    save_file(tensors, file)
    if fault == "truncated":
        file.write_bytes(file.read_bytes()[:-9])
    if fault == "vocabulary":
        tokenizer = atom_hf.load(standard)[1]
        tokenizer.add_tokens(["<new>"])
        tokenizer.save_pretrained(standard)
    with pytest.raises(AtomError) as expected:
        atom_hf.load(standard)
    with pytest.raises(AtomError) as refused:
        load_for_inference(standard)
    assert str(refused.value) == str(expected.value)
