# The first stage of the bundled model. Its README says which sample of this data set it saw.
extends: atom-pretrain
shape: mini
max_tokens: 20M
weight_decay: 0
input_noise: 0
exclude: "\u00e2\u20ac"  # how a curly quote begins after a wrong decoding
grow_layers: false
sampled_softmax: 0
tokenizer_documents: 100k
