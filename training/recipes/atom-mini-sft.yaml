# The second stage of the bundled model. Give it --model, the first stage, and --data, the output
# of `atom-hf annotate --words 3 6`.
task: sft
optimizer: muon  # as in the first stage
learning_rate: 6e-3
embedding_learning_rate: 1.5e-3
word_weight: 16
batch_size: 20
max_tokens: 8M
eval_tokens: 60k
