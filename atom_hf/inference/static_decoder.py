"""Decoding on a static KV cache, whose fixed shapes let a step run as one CUDA graph."""

import weakref
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import LlamaForCausalLM

from atom_hf.architecture import is_unmodified_llama
from atom_hf.inference.torch_decoder import BackgroundTorchDecoder
from atom_hf.modeling.decoding import Row
from atom_hf.packed.batch import power_of_two
from atom_hf.packed.forward import after_attention, before_attention, has_static_rope, rope_angles

SHORTEST_CACHE = 256  # tokens


@dataclass
class _State:
    """A cache and the graph that was captured on it. It holds no reference to the model."""

    key: tuple[object, ...]  # its sizes, and the addresses of the weights that the graph reads
    cache: Tensor  # [layers, 2, rows, length, num_kv_heads, head_dim]; the last position is spare
    inputs: Tensor  # [2, rows, 1]: a step's ids and positions
    graph: torch.cuda.CUDAGraph | None = None
    logits: Tensor = field(default_factory=lambda: torch.empty(0))


# Each model's last state, while no batch is using it. Capturing costs as much as fifty steps.
_IDLE: weakref.WeakKeyDictionary[LlamaForCausalLM, _State] = weakref.WeakKeyDictionary()


def can_decode_statically(model: LlamaForCausalLM) -> bool:
    """A graph would skip a hook, and cannot span devices."""
    devices = {weight.device for weight in model.parameters()}
    return len(devices) == 1 and is_unmodified_llama(model) and has_static_rope(model)


class StaticDecoder(BackgroundTorchDecoder):
    def open_forward(self, rows: list[Row]) -> StaticForward:
        longest = max(len(row.request.prompt) + row.request.sampling.max_new_tokens for row in rows)
        length = min(longest, self.model.config.max_position_embeddings + 1)
        return StaticForward(self.model, len(rows), length)


class StaticForward:
    """Does what `CachedForward` does. A row that has ended keeps its slot, and idles."""

    def __init__(self, model: LlamaForCausalLM, rows: int, length: int) -> None:
        self.model, config = model, model.config
        self.slots, self.lengths = list(range(rows)), [0] * rows
        # In powers of two, so that the next batch is likely to fit the same graph.
        rows, length = power_of_two(rows), power_of_two(max(SHORTEST_CACHE, length - 1)) + 8
        key = (rows, length, model.dtype, *(weight.data_ptr() for weight in model.parameters()))
        state = _IDLE.pop(model, None)
        if not state or state.key != key:
            shape = (config.num_hidden_layers, 2, rows, length, config.num_key_value_heads)
            cache = model.lm_head.weight.new_empty(*shape, config.head_dim)
            state = _State(key, cache, cache.new_zeros(2, rows, 1, dtype=torch.long))
        state.cache.zero_()  # a mask hides a stale value, but not one that is not finite
        self.state = state
        weakref.finalize(self, _IDLE.__setitem__, model, state).atexit = False

    def keep_rows(self, indices: list[int]) -> None:
        self.slots = [self.slots[index] for index in indices]

    def __call__(self, new: list[list[int]], keep: int = 1) -> Tensor:
        state, width = self.state, max(map(len, new))
        rows, spare = state.cache.shape[2], state.cache.shape[3] - 1
        ids, positions = [[0] * width] * rows, [[spare] * width] * rows
        for slot, tokens in zip(self.slots, new, strict=True):
            padding, start = width - len(tokens), self.lengths[slot]
            self.lengths[slot] += len(tokens)
            ids[slot] = [0] * padding + tokens
            positions[slot] = [spare] * padding + list(range(start, self.lengths[slot]))
        inputs = torch.tensor([ids, positions])
        if width > 1 or not state.cache.is_cuda:
            logits = _forward(self.model, state.cache, inputs.to(state.cache.device), keep)
        else:
            state.inputs.copy_(inputs)
            with torch.cuda.device(state.cache.device):
                logits = self._replay()
        return logits[: len(new)] if self.slots[-1] == len(new) - 1 else logits[self.slots]

    def _replay(self) -> Tensor:
        state = self.state
        if not state.graph:
            _forward(self.model, state.cache, state.inputs, 1)  # loads the libraries' kernels
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                state.logits = _forward(self.model, state.cache, state.inputs, 1)
            state.graph = graph
        state.graph.replay()
        return state.logits


def _forward(model: LlamaForCausalLM, cache: Tensor, inputs: Tensor, keep: int) -> Tensor:
    """[rows, keep, vocabulary] logits, for [2, rows, tokens] ids and positions."""
    (ids, positions), decoder = inputs, model.model
    (rows, width), (length, num_kv_heads, head_dim) = ids.shape, cache.shape[3:]
    groups = model.config.num_attention_heads // num_kv_heads
    hidden = decoder.embed_tokens(ids.flatten())
    cos, sin = rope_angles(model, hidden, positions.flatten())
    places = (positions + length * torch.arange(rows, device=ids.device)[:, None]).flatten()
    # The query heads of one KV head go as further queries, so the cache is read once, uncopied.
    is_later = (
        torch.arange(length, device=ids.device) > positions.repeat(1, groups)[:, None, :, None]
    )
    mask = hidden.new_zeros(is_later.shape).masked_fill_(is_later, -torch.inf)
    for layer, (keys, values) in zip(decoder.layers, cache, strict=False):
        query, key, value = before_attention(layer, hidden, cos, sin)
        keys.flatten(0, 1).index_copy_(0, places, key)
        values.flatten(0, 1).index_copy_(0, places, value)
        query = query.view(rows, width, -1, head_dim).transpose(1, 2)
        query = query.reshape(rows, num_kv_heads, groups * width, head_dim)
        attended = scaled_dot_product_attention(
            query, keys.transpose(1, 2), values.transpose(1, 2), mask
        )
        attended = attended.reshape(rows, -1, width, head_dim).transpose(1, 2)
        hidden = after_attention(layer, hidden, attended.reshape(rows * width, -1))
    return model.lm_head(decoder.norm(hidden.view(rows, width, -1)[:, -keep:])).float()
