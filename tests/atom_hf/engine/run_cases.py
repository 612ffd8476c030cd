"""Runs pickled cases in a process without torch, which an emulator need not have."""

import pickle
import sys
from pathlib import Path

from atom_hf.engine import weights
from atom_hf.engine.kernels.target import HOST
from atom_hf.engine.scheduler import Engine

file, results = Path(sys.argv[1]), []
for llama, quantised, compressed, requests in pickle.loads(file.read_bytes()):
    weights.COMPRESSED_FROM = 0 if compressed else sys.maxsize
    engine = Engine(weights.Weights(llama, quantised))
    ended = [each.result() for each in list(map(engine.submit, requests))]
    done = [(each.tokens, each.top_ids, each.top_logprobs) for each in ended]
    results.append((engine.weights.format, done))
file.write_bytes(pickle.dumps(results))
assert not sys.modules.keys() & {"torch", "transformers"}
print(HOST.lanes, HOST.has_vnni, HOST.has_sdot)
