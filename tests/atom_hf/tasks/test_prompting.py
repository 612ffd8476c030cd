"""Prompt ids, against transformers' own rendering and against the ids of training."""

import pytest

import atom_hf
from atom_hf import AtomError, prompt_formats
from atom_hf.data.encoding import Encoder
from atom_hf.data.records import Examples, read_records
from atom_hf.data.rows import Report
from atom_hf.data.sources import Source
from atom_hf.tasks.prompting import Prompter
from tests.atom_hf.tasks.support import said
from tests.support import PUBLISHED, write_jsonl


def prompter_for(trained, template, context=1000):
    tokenizer = atom_hf.load(PUBLISHED)[1]
    prompt_formats.record_prompt_format(tokenizer, trained, template(tokenizer))
    return Prompter(tokenizer, [tokenizer.eos_token_id], context)


def separated(tokenizer):
    return prompt_formats.bare_template(tokenizer, prompt_formats.SEPARATOR)


@pytest.fixture(scope="module")
def chatty():
    return prompter_for("chat", prompt_formats.instruction_template, context=150)


def test_the_oldest_turns_are_dropped_whole_and_the_system_prompt_stays(chatty):
    texts = ["One?", "A cat.", "Two?", "A dog.", "Three?"]
    whole, two, one = (
        chatty.tokenizer.apply_chat_template(said(*kept, system="Hi."), return_dict=False)
        for kept in (texts, texts[2:], texts[4:])
    )
    messages = said(*texts, system="Hi.")
    assert chatty.ids(messages) == chatty.ids(messages, room=150 - len(whole)) == whole
    assert chatty.ids(messages, room=151 - len(whole)) == two
    assert chatty.ids(messages, room=1000) == one


def test_a_special_tokens_spelling_stays_text(chatty):
    tokenizer = chatty.tokenizer
    ids = chatty.ids(said(f"a{tokenizer.eos_token}b"), trusted=True)
    assert tokenizer.eos_token_id not in ids
    assert f"a{tokenizer.eos_token}b" in tokenizer.decode(ids)


@pytest.mark.parametrize(
    ("template", "row", "columns"),
    [
        (separated, {"a": " Lost <|endoftext|> card\n", "b": "x"}, ("a", "b")),
        (prompt_formats.bare_template, {"prompt": "Hi<|endoftext|>: ", "completion": "x"}, ()),
    ],
)
def test_a_task_model_is_prompted_with_the_ids_that_it_was_trained_on(
    tmp_path, template, row, columns
):
    prompter = prompter_for("prompt", template)
    named = dict(zip(("prompt_column", "response_column"), columns, strict=False))
    source = Source.parse(write_jsonl(tmp_path / "rows.jsonl", [row]), **named).locate()
    record = next(read_records(source, Encoder(prompter.tokenizer), Examples(100), Report()))
    messages = said("An earlier request", "Its answer", next(iter(row.values())))
    assert prompter.ids(messages, trusted=True) == record.ids[: record.trained.index(1)]
    assert prompter.tokenizer.eos_token_id not in prompter.ids(messages)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "no message"),
        (["Hello"], "Message 1 has no text"),
        ([{"role": "human", "content": "Hello"}], "role 'human'"),
        (said("\ud83d"), "half a character"),
        (None, "not NoneType"),
    ],
)
def test_bad_messages_are_named(chatty, messages, cause):
    with pytest.raises(AtomError, match=cause):
        chatty.ids(messages)
