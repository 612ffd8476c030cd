# A base model for atom-sft. The card gives only its shape and end token: the rest is ours, and
# the optimizer, rates and batch size are the defaults for this shape and budget.
task: pretrain
shape: atom
data: roneneldan/TinyStories
eval_data:
  - {path: roneneldan/TinyStories, split: validation, records: 2_000}
max_tokens: 400M
