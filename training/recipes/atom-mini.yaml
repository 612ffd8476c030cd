# The bundled model. It was trained on a 34,048-story sample of this data set: see its README.
extends: atom-pretrain
shape: mini
max_tokens: 5M
