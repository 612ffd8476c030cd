# The bundled model's last stage: a few gentle steps on whole examples, which also record the format.
task: sft
optimizer: muon
learning_rate: 2e-4
embedding_learning_rate: 5e-5
batch_size: 32
max_steps: 20
eval_tokens: 8k
load_best_model_at_end: false
