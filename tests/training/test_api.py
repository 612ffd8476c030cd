"""Training as a library call."""

import copy
import os
import random
import signal
import threading

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from transformers import Qwen3Config, Qwen3ForCausalLM, TrainerCallback

import atom_hf
from atom_hf import AtomError
from tests.support import PUBLISHED, STORIES, forked_python, pairs, record_of, weights, write_jsonl

SHORT = {"model": PUBLISHED, "max_steps": 2, "batch_size": 4}


def test_keywords_flags_and_a_recipe_train_the_same_model(cli, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", pairs())
    settings = SHORT | {"model": str(PUBLISHED), "learning_rate": "2e-3", "adam_beta1": 0.8}
    run = atom_hf.sft(data, **settings, output_dir=tmp_path / "keywords")
    flags = [word for name, value in settings.items() for word in (f"--{name}", value)]
    cli("sft", "--data", data, *flags, "--output_dir", tmp_path / "flags")
    (tmp_path / "a.yaml").write_text("".join(f"{k}: {v}\n" for k, v in settings.items()))
    atom_hf.sft(data, recipe=tmp_path / "a.yaml", output_dir=tmp_path / "recipe")
    assert record_of(run.output_dir)["identity"]["adam_beta1"] == 0.8
    for name in ("flags", "recipe"):
        torch.testing.assert_close(
            weights(tmp_path / name), weights(run.output_dir), atol=0, rtol=0
        )
    assert run.results["eval_loss"] == run.history[-1]["eval_loss"]


@pytest.mark.parametrize("hold", [list, iter, pd.DataFrame, datasets.Dataset.from_list])
def test_rows_in_memory_are_the_rows_of_a_file(tmp_path, hold):
    data = write_jsonl(tmp_path / "a.jsonl", pairs())
    expected = atom_hf.sft(data, model=PUBLISHED, preview=True).sample
    assert atom_hf.sft(hold(pairs()), model=PUBLISHED, preview=True).sample == expected
    assert "[[Once upon <|endoftext|>]]" in expected


def test_a_list_holds_texts_or_paths_but_one_string_is_a_path(tmp_path):
    (tmp_path / "a.txt").write_text("From a file.")
    for data, shown in ((["Up.", "Down."], "[[Down."), ([str(tmp_path / "a.txt")], "[[From a")):
        assert shown in atom_hf.pretrain(data, model=PUBLISHED, preview=True).sample
    with pytest.raises(AtomError, match="does not exist"):
        atom_hf.pretrain("stories", model=PUBLISHED, preview=True)


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_a_loaded_model_is_trained_as_a_copy(tmp_path, tiny, lora_rank):
    pair = copy.deepcopy(tiny)
    runs = [
        atom_hf.sft(
            pairs(), **SHORT | {"model": start}, lora_rank=lora_rank, output_dir=tmp_path / name
        )
        for name, start in (("stored", PUBLISHED), ("loaded", pair))
    ]
    torch.testing.assert_close(pair[0].state_dict(), tiny[0].state_dict(), atol=0, rtol=0)
    assert pair[1].chat_template == tiny[1].chat_template
    stored, loaded = (
        atom_hf.load(run.output_dir)[0](torch.tensor([[1, 2]])).logits for run in runs
    )
    assert torch.equal(stored, loaded)


def test_a_model_that_only_looks_like_a_llama_is_refused(tmp_path, tiny):
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    pair = Qwen3ForCausalLM(Qwen3Config(vocab_size=384, **shape, **heads)), tiny[1]
    with pytest.raises(AtomError, match="Qwen3"):
        atom_hf.pretrain(STORIES, model=pair, output_dir=tmp_path / "run")
    with pytest.raises(AtomError, match="Qwen3"):
        atom_hf.evaluate_perplexity(*pair, STORIES)


def test_callbacks_follow_the_run_and_nothing_is_printed(tmp_path, capsys):
    class Steps(TrainerCallback):
        def on_step_end(self, args, state, control, **unused):
            seen.append(state.global_step)

    seen = []
    atom_hf.sft(pairs(), **SHORT, callbacks=[Steps()], output_dir=tmp_path / "run")
    assert (seen, capsys.readouterr().out) == ([1, 2], "")


def test_a_mistyped_keyword_is_named():
    with pytest.raises(AtomError, match="Did you mean --max_steps"):
        atom_hf.sft(max_step=2)
    with pytest.raises(AtomError, match="--max_steps cannot be 'two'"):
        atom_hf.sft(max_steps="two")


def state_of_process():
    return {
        "environment": dict(os.environ),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "torch threads": torch.get_num_threads(),
        "threads that keep it alive": [item for item in threading.enumerate() if not item.daemon],
        "bars": (
            transformers.logging.is_progress_bar_enabled(),
            datasets.is_progress_bar_enabled(),
        ),
        "verbosity": transformers.logging.get_verbosity(),
        "random": (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        ),
        "modes": (torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()),
    }


def train_twice(folder):
    import ctypes

    def large_block_is_mapped():
        """As glibc does by default, and stops doing once it has been tuned."""
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_size_t
        return bool(ctypes.c_size_t.from_address(libc.malloc(2**28) - 8).value & 2)

    before = state_of_process(), large_block_is_mapped()
    settings = SHORT | {"threads": 2, "bf16": True, "use_cpu": True}
    first = atom_hf.sft(pairs(), **settings, output_dir=f"{folder}/first")
    with pytest.raises(AtomError, match="is nan"):
        atom_hf.sft(pairs(), **SHORT, bf16=False, learning_rate=1e30, output_dir=f"{folder}/failed")
    second = atom_hf.sft(pairs(), **settings, output_dir=f"{folder}/second")
    model, tokenizer = atom_hf.load(second.output_dir)
    atom_hf.evaluate_perplexity(model, tokenizer, STORIES[:2])
    atom_hf.export(second.output_dir, f"{folder}/llama", format="llama")
    after = state_of_process(), large_block_is_mapped()
    changed = [name for name in after[0] if after[0][name] != before[0][name]]
    assert not changed, changed
    assert after[1] == before[1]
    torch.testing.assert_close(
        weights(first.output_dir), weights(second.output_dir), atol=0, rtol=0
    )


def test_training_twice_with_a_failure_between_leaves_the_process_unchanged(tmp_path):
    """In a new process, which no command has tuned."""
    call = f"from tests.training.test_api import train_twice; train_twice({str(tmp_path)!r})"
    assert forked_python("-c", call).stdout == ""
