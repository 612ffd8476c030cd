# Horizon-10M-Base, by its card. "Ours" marks what the card does not give.
task: pretrain
shape: horizon
data:
  - {path: HuggingFaceFW/fineweb-edu, config: sample-10BT, tokens: 440M}
  - {path: HuggingFaceTB/smollm-corpus, config: cosmopedia-v2, tokens: 25M}
  - {path: HuggingFaceTB/finemath, config: finemath-4plus, tokens: 30M}
  - {path: epfml/FineWeb-HQ, tokens: 5M}
streaming: true
tokenizer_data:
  - {path: HuggingFaceFW/fineweb-edu, config: sample-10BT}
tokenizer_documents: 40_000  # ours: the first ones; the card sampled them
special_tokens: [<pad>, <bos>, <eos>, <unk>]
max_tokens: 500M
sequence_length: 128
batch_size: 512
optimizer: adamw
learning_rate: 6e-4
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.1}
warmup_steps: 200
adam_beta1: 0.9
adam_beta2: 0.95
adam_epsilon: 1e-8  # ours: torch's default
weight_decay: 0.1  # ours: on matrices only
max_grad_norm: 1.0
seed: 42  # ours
input_noise: 0
load_best_model_at_end: false
