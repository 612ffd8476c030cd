# Atom-1.0-Instruct, by its card. "Ours" marks what the card does not give.
task: sft
model: viknesh100/Atom-1.0
data:
  - path: roneneldan/TinyStoriesInstruct
    records: 200_000
    streaming: true
eval_data:
  - path: roneneldan/TinyStoriesInstruct
    split: validation
    records: 2_000  # ours: the first 2,000; the card does not say which
    streaming: true
eval_tokens: 2M  # ours: enough for all of them
sequence_length: 512
batch_size: 64
num_train_epochs: 2
dataloader_drop_last: true  # which the card's 2,984 steps an epoch imply
optimizer: adamw
learning_rate: 1e-4
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.1}
warmup_steps: 50
adam_beta1: 0.9
adam_beta2: 0.95
adam_epsilon: 1e-8  # ours: torch's default
weight_decay: 0.01
max_grad_norm: 1.0
seed: 42  # ours
load_best_model_at_end: false
