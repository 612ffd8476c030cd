"""`chat`, and `generate` prompting a model as it was trained."""

import io
import json

import pytest
import torch
from transformers import AutoTokenizer, LlamaForCausalLM

import atom_hf
from atom_hf import AtomError, prompt_formats
from atom_hf.inference.loading import load_for_inference
from tests.atom_hf.tasks.support import said
from tests.support import PUBLISHED, SMOLLM2, python

GREEDY = ("--temperature", 0, "--max_new_tokens", 6)
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] + ':' + m.content + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def stock_reply(model, tokenizer, messages, tokens=6):
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    ids = model.generate(
        **inputs, do_sample=False, max_new_tokens=tokens, eos_token_id=tokenizer.eos_token_id
    )
    return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """A folder with someone else's chat template, its model and its tokenizer."""
    folder, (model, tokenizer) = tmp_path_factory.mktemp("talker"), atom_hf.load(PUBLISHED)
    tokenizer.chat_template = TEMPLATE
    tokenizer.init_kwargs.pop(prompt_formats.KEY, None)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder, model, tokenizer


def test_greedy_chat_equals_transformers_on_smollm2_instruct(real_data):
    name = f"{SMOLLM2}-Instruct"
    reference = LlamaForCausalLM.from_pretrained(name, dtype=torch.float32)
    theirs, ours, messages = AutoTokenizer.from_pretrained(name), load_for_inference(name), []
    for question in ("What is the capital of France?", "And of Japan? 🗼", "Which one is larger?"):
        messages.append({"role": "user", "content": question})
        reply = atom_hf.chat(*ours, messages, temperature=0, max_new_tokens=24)
        assert reply == stock_reply(reference, theirs, messages, 24)
        messages.append({"role": "assistant", "content": reply})
    assert "Paris" in messages[1]["content"]


def test_the_command_keeps_the_conversation_until_it_is_cleared(talker, stock, cli, monkeypatch):
    folder, _, tokenizer = talker
    monkeypatch.setattr(
        "sys.stdin", io.StringIO("Tom\n\nThe cat\n/clear\nThe cat\n/exit\nUnread\n")
    )
    first = stock_reply(stock, tokenizer, said("Tom", system="Hi"))
    second = stock_reply(stock, tokenizer, said("Tom", first, "The cat", system="Hi"))
    third = stock_reply(stock, tokenizer, said("The cat", system="Hi"))
    printed = cli("chat", "--model", folder, "--system", "Hi", *GREEDY).out
    assert printed == f"{first}\n{second}\n{third}\n"


def test_earlier_turns_are_not_computed_again(talker, made):
    _, model, tokenizer = talker
    reply = atom_hf.chat(model, tokenizer, "Lily had a hat.", max_new_tokens=4, temperature=0)
    atom_hf.chat(model, tokenizer, said("Lily had a hat.", reply, "Why?"), max_new_tokens=4)
    assert made[1].cached_tokens >= len(made[0].prompt_ids)


def test_a_full_context_loses_its_oldest_turns_but_never_part_of_the_last(talker, stock):
    _, model, tokenizer = talker
    messages = said("Once upon a time " * 12, "The end.", "Tom", "Yes.", "And?")
    reply = atom_hf.chat(model, tokenizer, messages, temperature=0, max_new_tokens=6)
    assert reply == stock_reply(stock, tokenizer, messages[2:])
    with pytest.raises(AtomError, match="context of 64"):
        atom_hf.chat(model, tokenizer, "Once upon a time " * 30)


def test_generate_prints_the_reply_or_with_raw_the_continued_text(talker, stock, cli, monkeypatch):
    folder, model, tokenizer = talker
    reply = stock_reply(stock, tokenizer, said("Tom"))
    assert cli("generate", "Tom", "--model", folder, *GREEDY).out == f"{reply}\n"
    continued = atom_hf.generate_text(model, tokenizer, "Tom", temperature=0, max_new_tokens=6)
    assert cli("generate", "Tom", "--raw", "--model", folder, *GREEDY).out == f"{continued}\n"
    monkeypatch.setattr("sys.stdin", io.StringIO("Tom\n"))
    assert cli("generate", "--model", folder, *GREEDY).out == f"{reply}\n"


@pytest.mark.usefixtures("mini_by_default")
def test_a_story_model_begins_its_story_with_the_prompt(mini, cli):
    lead = atom_hf.story_prompt()
    story = atom_hf.generate_text(*mini, f"{lead}Once upon a time", temperature=0, max_new_tokens=6)
    assert cli("generate", "Once upon a time", *GREEDY).out == f"{story.removeprefix(lead)}\n"
    assert cli("generate", f"{lead}Once upon a time", *GREEDY).out == f"{story}\n"


def test_an_unfinished_answer_is_not_printed(talker, refusal, capsys, tmp_path):
    (schema := tmp_path / "schema.json").write_text(json.dumps({"type": "string", "minLength": 50}))
    assert "token limit" in refusal(
        "generate", "Tom", "--model", talker[0], "--json_schema", schema, *GREEDY
    )
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "a prompt to answer"),
        (["Tom", "--output", "a.csv"], "--input"),
        (["Tom", "--json_schema", "absent.json"], "must name a JSON file"),
        (["--input", "a.csv"], "needs --output"),
    ],
)
def test_mistakes_in_flags_are_named(talker, refusal, words, cause):
    assert cause in refusal("generate", "--model", talker[0], *words)


def test_a_task_model_answers_from_the_shell_without_torch(router, sheet, tmp_path):
    script = f"""
import sys
from atom_hf.cli import main
model = ["--model", {str(router.output_dir)!r}]
main(["generate", "7 my tea", *model])
main(["generate", "7 my tea", "--json_schema", {str(tmp_path / "schema.json")!r}, *model])
main(["generate", "--input", {str(sheet)!r}, "--prompt_column", "Ticket Text", *model,
      "--output", {str(tmp_path / "out.csv")!r}])
assert not {{"torch", "transformers"}} & sys.modules.keys()
"""
    (tmp_path / "schema.json").write_text('{"const": [1]}')
    assert python("-c", script).stdout == "café\n[1]\n"
