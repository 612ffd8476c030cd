"""The SFT peer: TRL's `SFTTrainer` on prompts and completions.

Takes `--model`, `--data` and `SFTConfig` flags.
"""

from dataclasses import dataclass
from typing import Any

import transformers as hf
import trl
from datasets import load_dataset

from benchmarks.peers.stock_pretrain import Clock


@dataclass
class Inputs:
    model: str
    data: str


def main() -> None:
    parser: Any = hf.HfArgumentParser
    inputs, args = parser([Inputs, trl.SFTConfig]).parse_args_into_dataclasses()
    trainer = trl.SFTTrainer(
        hf.LlamaForCausalLM.from_pretrained(inputs.model),
        args,
        train_dataset=load_dataset("json", data_files=inputs.data, split="train"),
        processing_class=hf.AutoTokenizer.from_pretrained(inputs.model),
        callbacks=[Clock()],
    )
    trainer.train()


if __name__ == "__main__":
    main()
