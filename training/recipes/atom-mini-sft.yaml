# Teaches a base model the story template, as the bundled model's second stage does. Give it --model,
# and as --data the output of `atom-hf annotate`.
task: sft
optimizer: muon  # as in the first stage
learning_rate: 6e-3
embedding_learning_rate: 1.5e-3
batch_size: 20
max_tokens: 8M
eval_tokens: 60k
