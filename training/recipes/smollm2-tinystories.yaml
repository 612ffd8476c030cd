# SmolLM2-135M-tinystories, by its card. "Ours" marks what the card does not give.
task: pretrain
model: HuggingFaceTB/SmolLM2-135M
license: apache-2.0
data:
  - path: roneneldan/TinyStories
    revision: f54c09fd23315a6f9c86f9dc80f725de7d8f9c64
    tokens: 102M
eval_data:
  - path: roneneldan/TinyStories
    revision: f54c09fd23315a6f9c86f9dc80f725de7d8f9c64
    split: validation
    records: 1_040
streaming: true
eval_tokens: 1M  # ours: enough for all of them
max_tokens: 100M
sequence_length: 1024
batch_size: 4
learning_rate: 3e-4
lr_scheduler_type: warmup_stable_decay
lr_scheduler_kwargs: {decay_type: linear, num_decay_steps: 0.2}  # from step 19,532 of 24,414
warmup_steps: 200
# All ours: the card's author could not recover these.
optimizer: adamw
adam_beta1: 0.9
adam_beta2: 0.95
adam_epsilon: 1e-8
weight_decay: 0.01
max_grad_norm: 1.0
seed: 42
input_noise: 0
load_best_model_at_end: false
