"""What a command or a program imports before it does its job."""

import dataclasses
import json

import pytest
from transformers import HfArgumentParser, TrainingArguments

import atom_hf
from atom_hf.cli import COMMANDS, train
from tests.support import forked_python, python

COMMANDS_IN_ONE_PROCESS = """
import json, sys
from atom_hf.cli import main

def run(words):
    try:
        main(words)
    except SystemExit as stop:
        return stop.code

results = []
for words in json.loads(sys.argv[1]):
    results.append(run(words))
    assert not {"torch", "transformers"} & sys.modules.keys(), words
print(json.dumps(results))
"""


def without_torch(*commands):
    """(what they printed, each one's exit status), from a process that must not import torch."""
    words = json.dumps([command.split() for command in commands])
    printed, _, statuses = python("-c", COMMANDS_IN_ONE_PROCESS, words).stdout[:-1].rpartition("\n")
    return printed, json.loads(statuses)


def test_help_imports_no_torch():
    printed, statuses = without_torch("--help", *(f"{name} --help" for name in COMMANDS))
    assert not any(statuses)
    assert all(f"atom-hf {name}" in printed for name in COMMANDS)


def test_a_mistake_in_a_flag_imports_no_torch():
    mistakes = {
        "generat": 2,
        "generate --top_k many": 2,
        "generate --device gpu": 2,
        "export a b --format onnx": 2,
        "generate --max_new_token 5": "Did you mean --max_new_tokens?",
        "eval perplexity --data a.txt --windows 5": "Did you mean --window?",
        "pretrain --data a.txt --time 10": "should have a unit",
        "sft --data a.csv --max_grad_nrom 1": "Did you mean --max_grad_norm?",
    }
    for expected, status in zip(mistakes.values(), without_torch(*mistakes)[1], strict=True):
        assert status == expected or expected in status


def test_generate_and_story_need_no_torch_and_write_what_they_do_with_it():
    flags = "--seed 1 --max_new_tokens 60"
    printed, statuses = without_torch(f"generate Once --raw {flags}", f"story --words cat {flags}")
    bundled, settings = atom_hf.load(), {"seed": 1, "max_new_tokens": 60}
    text = atom_hf.generate_text(*bundled, "Once", **settings)
    assert not any(statuses)
    assert printed == f"{text}\n{atom_hf.write_story(*bundled, 'cat', **settings)}"


def test_every_flag_of_the_trainer_is_known_before_it_is_imported():
    flags = set(HfArgumentParser(TrainingArguments)._option_string_actions) - {"-h", "--help"}
    assert len(flags) > len(dataclasses.fields(TrainingArguments))
    assert flags <= set(train._declared_trainer_flags())


@pytest.mark.parametrize(
    "imports",
    [
        "import atom_hf; assert 'torch' not in sys.modules; from transformers import LlamaModel",
        "import transformers, atom_hf",
        "import atom_hf.modeling.modeling_atom",
    ],
)
def test_the_auto_classes_give_the_installed_atom_in_any_order_of_imports(imports, standard):
    check = (
        "from transformers import AutoModelForCausalLM as Auto; "
        "print(type(Auto.from_pretrained(sys.argv[1])).__module__)"
    )
    start = python if "torch" in imports else forked_python
    printed = start("-c", f"import sys; {imports}; {check}", standard).stdout
    assert printed.startswith("atom_hf.")
