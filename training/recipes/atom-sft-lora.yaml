# atom-sft as a LoRA adapter. These values are ours.
extends: atom-sft
lora_rank: 16
learning_rate: 1e-3
