"""The pre-training peer: stock `LlamaForCausalLM` on the stock `Trainer`, with ready-made tokens.

Takes `--model` (a config file, or weights), `--tokens`, `--length` and `TrainingArguments` flags.
"""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf


@dataclass
class Inputs:
    model: str
    tokens: str
    length: int


class Clock(hf.TrainerCallback):
    """Writes the time and loss of each logged step to `log.jsonl`."""

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "loss" in kwargs["logs"]:
            line = {"step": state.global_step, "time": time.time(), "loss": kwargs["logs"]["loss"]}
            with Path(args.output_dir, "log.jsonl").open("a") as log:
                print(json.dumps(line), file=log)


def main() -> None:
    parser: Any = hf.HfArgumentParser
    inputs, args = parser([Inputs, hf.TrainingArguments]).parse_args_into_dataclasses()
    hf.set_seed(args.seed)
    model: Any
    if inputs.model.endswith(".json"):
        model = hf.LlamaForCausalLM(hf.LlamaConfig.from_json_file(inputs.model))
    else:
        model = hf.LlamaForCausalLM.from_pretrained(inputs.model, dtype=torch.float32)
    model.config.use_cache = False
    tokens = torch.from_numpy(np.load(inputs.tokens)).long()
    windows = tokens[: len(tokens) // inputs.length * inputs.length].view(-1, inputs.length)
    dataset: Any = [{"input_ids": window, "labels": window} for window in windows]
    trainer = hf.Trainer(model, args, train_dataset=dataset, callbacks=[Clock()])
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
