"""The pre-training peer: stock `LlamaForCausalLM` on the stock `Trainer`, with ready-made tokens.

Takes `--model` (a config file, or weights), `--tokens`, `--length` and `TrainingArguments` flags.
With `--muon_rate`, the layers' matrices are trained by `torch.optim.Muon`.
"""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers as hf


@dataclass
class Inputs:
    model: str
    tokens: str
    length: int
    muon_rate: float | None = None


class MuonAndAdamW(torch.optim.Optimizer):
    """The two as the one optimizer that `Trainer` takes. Output projections start at zero."""

    def __init__(self, model: torch.nn.Module, rate: float, args: hf.TrainingArguments) -> None:
        matrices, others = list[torch.Tensor](), list[torch.Tensor]()
        for name, weight in model.named_parameters():
            (matrices if name.endswith("proj.weight") else others).append(weight)
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                torch.nn.init.zeros_(weight)
        betas, decay = (args.adam_beta1, args.adam_beta2), args.weight_decay
        self.muon = torch.optim.Muon(matrices, rate, decay, momentum=args.adam_beta1)
        self.adamw = torch.optim.AdamW(others, args.learning_rate, betas, 1e-8, decay, fused=True)
        # Muon orthogonalises in bf16, which takes a CPU without it several times longer than fp32.
        self.narrow = torch.Tensor.bfloat16 if args.bf16 else torch.Tensor.clone
        super().__init__(self.muon.param_groups + self.adamw.param_groups, {})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        # accelerate swaps this optimizer's groups for copies, which are what the scheduler sets.
        inner = self.muon.param_groups + self.adamw.param_groups
        for group, scheduled in zip(inner, self.param_groups, strict=True):
            group["lr"] = scheduled["lr"]
        with patch.object(torch.Tensor, "bfloat16", self.narrow):
            self.muon.step()
        self.adamw.step()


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
    optimizer = MuonAndAdamW(model, inputs.muon_rate, args) if inputs.muon_rate else None
    trainer = hf.Trainer(
        model, args, train_dataset=dataset, callbacks=[Clock()], optimizers=(optimizer, None)
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
