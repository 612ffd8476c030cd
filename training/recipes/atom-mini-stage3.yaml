# More pre-training for the bundled model, on stories with prompts and without. Its README has the
# commands.
task: pretrain
optimizer: muon
learning_rate: 6e-3
embedding_learning_rate: 2e-3
weight_decay: 0.1
warmup_steps: 10
batch_size: 16
max_steps: 814
eval_tokens: 16k
load_best_model_at_end: false
