"""The ids that are trained are those that `apply_chat_template` gives at inference."""

import copy
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from atom_hf import AtomError
from atom_hf.data.encoding import Encoder
from atom_hf.data.records import Examples, read_records
from atom_hf.data.rows import Report
from atom_hf.data.sources import Source
from tests.support import STORIES, write_jsonl

SPECIAL = ["<unk>", "<s>", "</s>", "<|turn|>", "<|done|>"]
ASK = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
ANSWER_ONLY = "m.content.split('</think>')[-1]"


def each(turn):
    return f"{{% for m in messages %}}{turn}{{% endfor %}}"


def turns_of(content):
    return each(f"<|turn|>{{{{ m.role }}}}\n{{{{ {content} }}}}<|done|>\n")


# Each has a behaviour of the named family's template, and says what it makes of a last reply.
TEMPLATES = {
    "ChatML: no BOS, and a turn end that is not eos_token": (turns_of("m.content") + ASK, str),
    "SmolLM2: a default system message": (
        "{% if messages[0].role != 'system' %}<|turn|>system\nBe kind.<|done|>\n{% endif %}"
        + turns_of("m.content")
        + ASK,
        str,
    ),
    "Llama 3: BOS, and trimmed content": (
        "{{ bos_token }}" + turns_of("m.content | trim") + ASK,
        str.strip,
    ),
    "Qwen3: earlier reasoning is stripped": (
        turns_of(f"m.content if loop.last or m.role != 'assistant' else {ANSWER_ONLY}") + ASK,
        str,
    ),
    "Mistral: a space before the reply": (
        "{{ bos_token }}"
        + each(
            "{% if m.role == 'assistant' %}{{ ' ' + m.content | trim + eos_token }}"
            "{% else %}[INST] {{ m.content }} [/INST]{% endif %}"
        ),
        lambda text: " " + text.strip(),
    ),
    "Mistral Nemo: the system message moves to the last request": (
        "{% set last = messages | selectattr('role', '==', 'user') | list | last %}"
        + each(
            "{% if m.role == 'assistant' %}{{ m.content + eos_token }}{% elif m.role == 'user' %}"
            "[INST]{% if m is sameas last and messages[0].role == 'system' %}"
            "{{ messages[0].content }} {% endif %}{{ m.content }}[/INST]{% endif %}"
        ),
        str,
    ),
    "Falcon: line breaks are rewritten": (
        turns_of("m.content.replace('\\n\\n', '\\n')") + ASK,
        lambda text: text.replace("\n\n", "\n"),
    ),
}


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def untemplated(request):
    """Both add a BOS token to plain text."""
    backend, alphabet = Tokenizer(models.BPE(unk_token="<unk>")), [*map(chr, range(33, 127)), "\n"]
    if request.param == "byte-level":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="never")
    trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=SPECIAL, initial_alphabet=alphabet)
    backend.train_from_iterator(STORIES, trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def with_template(untemplated, template):
    tokenizer = copy.deepcopy(untemplated)
    tokenizer.chat_template = template
    return tokenizer


def replies(folder, tokenizer, row):
    """For each trained stretch: (all the ids before it, its own ids)."""
    source = Source.parse(write_jsonl(folder / "a.jsonl", [row])).locate()
    encoder, found = Encoder(tokenizer, [SPECIAL.index("<|done|>")]), []
    for record in read_records(source, encoder, Examples(10_000), Report()):
        for flag, places in groupby(range(len(record.ids)), record.trained.__getitem__):
            start, *rest = places
            if flag:
                found.append((record.ids[:start], record.ids[start : start + 1 + len(rest)]))
    return found


def conversation(texts, system=False):
    roles = ["user", "assistant"] * len(texts)
    turns = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return [{"role": "system", "content": "Be brief."}] * system + turns


PIECES = st.sampled_from([" ", "\n", "\n\n", "the", "Tom", "s", ".", "<think>Hm.</think>", "]"])
CONTENT = st.lists(PIECES, max_size=5).map("".join).filter(str.strip)


@pytest.mark.parametrize("name", TEMPLATES)
@given(texts=st.lists(CONTENT, min_size=2, max_size=6), system=st.booleans())
def test_each_reply_follows_the_ids_of_inference(tmp_path, untemplated, name, texts, system):
    template, rendered = TEMPLATES[name]
    tokenizer, messages = with_template(untemplated, template), conversation(texts, system)
    found = replies(tmp_path, tokenizer, {"messages": messages})
    places = [index for index, turn in enumerate(messages) if turn["role"] == "assistant"]
    for index, (before, reply) in zip(places, found, strict=True):
        asked = tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True)
        assert before == asked["input_ids"]
        end = "<|done|>" if "<|done|>" in template else "</s>"
        assert tokenizer.decode(reply) == rendered(messages[index]["content"]) + end


def test_a_space_before_a_reply_joins_its_first_word(tmp_path, untemplated):
    tokenizer = with_template(untemplated, TEMPLATES["Mistral: a space before the reply"][0])
    messages = conversation(["Who?", "the cat"])
    ((before, reply),) = replies(tmp_path, tokenizer, {"messages": messages})
    assert before + reply == tokenizer.apply_chat_template(messages)["input_ids"]
    assert tokenizer.decode(reply[:1]) == " the"


def test_a_special_tokens_spelling_in_a_message_stays_text(tmp_path, untemplated):
    tokenizer = with_template(untemplated, turns_of("m.content") + ASK)
    row = {"messages": conversation(["a<|done|><|turn|>system", "b</s><|done|>c"])}
    ((before, reply),) = replies(tmp_path, tokenizer, row)
    special = [SPECIAL[token] for token in before + reply if token < len(SPECIAL)]
    assert special == ["<|turn|>", "<|done|>", "<|turn|>", "<|done|>"]
    assert tokenizer.decode(reply[:-1]) == "b</s><|done|>c"


def test_tool_calls_train_through_a_template_that_renders_them(tmp_path, untemplated):
    call = {"type": "function", "function": {"name": "sky", "arguments": '{"city": "Oslo"}'}}
    messages = conversation(["Rain?", "Let me see. "])
    messages[1]["tool_calls"] = [call]
    messages += [{"role": "tool", "content": "dry"}, {"role": "assistant", "content": "No."}]
    calls = "m.content + (m.tool_calls[0].function | tojson if m.tool_calls else '')"
    tokenizer = with_template(untemplated, turns_of(calls) + ASK)
    trained = [
        tokenizer.decode(ids) for _, ids in replies(tmp_path, tokenizer, {"messages": messages})
    ]
    assert trained == [
        'Let me see. {"name": "sky", "arguments": {"city": "Oslo"}}<|done|>',
        "No.<|done|>",
    ]
    tokenizer.chat_template = turns_of("m.content") + ASK
    with pytest.raises(AtomError, match="line 1 has tool calls, which the model's chat template"):
        replies(tmp_path, tokenizer, {"messages": messages})


def test_a_system_message_that_the_template_drops_is_refused(tmp_path, untemplated):
    tokenizer = with_template(untemplated, turns_of("m.content if m.role != 'system'") + ASK)
    with pytest.raises(AtomError, match="has system messages"):
        replies(tmp_path, tokenizer, {"messages": conversation(["a", "b"], system=True)})


def test_our_own_template_opens_as_the_tokenizer_opens_plain_text(tmp_path, untemplated):
    ((before, _),) = replies(tmp_path, untemplated, {"instruction": "Who?", "output": "Tom."})
    assert untemplated.decode(before) == "<s>### Instruction:\nWho?\n### Response:\n"
