"""What converting and exporting can be asked for. The commands read these before torch loads."""

CHOICES = {
    "rope": ("half", "interleaved"),  # which dimensions of a head RoPE turns together
    "gate": ("first", "second"),  # of the two numbered or stacked matrices, the one that SiLU takes
    "qkv": ("stacked", "by-head"),  # whether a fused matrix is all q, all k, all v, or head by head
}
ASSUMED = {"rms_norm_eps": 1e-6, "rope_theta": 10000.0}  # as in Atom
LAYOUT_OPTIONS = (*CHOICES, *ASSUMED)

FORMATS = ("llama", "gguf")
# How far the logits may move, as a share of their spread, when the weights are stored so.
TOLERANCES = {"f32": 1e-4, "f16": 0.01, "bf16": 0.05, "q8_0": 0.1, "q4_0": 0.7}
PRECISIONS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}  # by torch's name
