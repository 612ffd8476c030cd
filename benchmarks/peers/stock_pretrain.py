"""The pre-training peer: stock `LlamaForCausalLM` on the stock `Trainer`, with ready-made tokens.

Takes `--model` (a config file, or weights), `--tokens`, `--length`, `--muon` and
`TrainingArguments` flags.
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
    muon: bool = False


class MuonAndAdamW(torch.optim.Optimizer):
    """`torch.optim.Muon` on the layers' matrices and AdamW on the rest, under one schedule."""

    def __init__(self, model: torch.nn.Module, args: hf.TrainingArguments) -> None:
        named, rate = dict(model.named_parameters()), args.learning_rate
        matrices = [named.pop(name) for name in list(named) if name.endswith("proj.weight")]
        betas = args.adam_beta1, args.adam_beta2
        self.parts = (
            torch.optim.Muon(matrices, lr=rate, weight_decay=args.weight_decay),
            torch.optim.AdamW(named.values(), 0.3 * rate, betas, weight_decay=0, fused=True),
        )
        super().__init__([group for part in self.parts for group in part.param_groups], {})

    def step(self, closure: Any = None) -> Any:
        for part in self.parts:
            part.step()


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
    if inputs.muon:
        for layer in model.model.layers:
            torch.nn.init.zeros_(layer.self_attn.o_proj.weight)
            torch.nn.init.zeros_(layer.mlp.down_proj.weight)
        trainer.optimizer = MuonAndAdamW(model, args)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
