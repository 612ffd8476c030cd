"""Recognises the tensors of a hand-written Llama-style checkpoint, by name and by shape."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from atom_hf.formats import aliases
from atom_hf.formats.aliases import ATTENTION, MLP, NORMS, OUTER, lookup
from atom_hf.modeling.configuration_atom import AtomConfig
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.strict_loading import refuse_mismatched_tensors

QKV, GATE_UP = "q_proj+k_proj+v_proj", "gate_proj+up_proj"
Place = tuple[int | None, str]  # the layer, and the role


@dataclass(frozen=True)
class WeightLayout:
    """How the weights are ordered, where their names and shapes cannot say."""

    rope: str = "half"
    gate: str = "first"
    qkv: str = "stacked"


class Checkpoint:
    def __init__(self, source: str, tensors: dict[str, Tensor]) -> None:
        self.source, self.tensors = source, tensors
        self.names: dict[Place, str] = {}
        self.buffers: dict[str, Tensor] = {}
        self.unexplained: list[str] = []
        self.gate_is_named = True
        numbered = defaultdict(list)
        for name in sorted(tensors):
            place = _place(name)
            if aliases.BUFFER.search(name) and (tensors[name].ndim > 1 or "bias" not in name):
                self.buffers[name] = tensors[name]
            elif place and place[1] == "numbered":
                numbered[place[0]].append(name)
            else:
                self._assign(place, name)
        if head := self.names.get((None, "lm_head")):  # a tied matrix may be stored as either
            self.names.setdefault((None, "embed_tokens"), head)
        for layer, names in numbered.items():
            self._assign_numbered(layer, names)
        self.layers = 1 + max((layer for layer, _ in self.names if layer is not None), default=0)

    def _assign(self, place: Place | None, name: str) -> None:
        if place is None or place in self.names:
            self.unexplained.append(name)
        else:
            self.names[place] = name

    def _assign_numbered(self, layer: int | None, names: list[str]) -> None:
        width = self.get(None, "embed_tokens").shape[-1]
        narrow = [name for name in names if self.tensors[name].shape[:1] == (width,)]
        if len(narrow) > 1:  # all square: go by the usual w2(silu(w1(x)) * w3(x))
            narrow = [name for name in narrow if ".w2" in name] or narrow[-1:]
        wide = [name for name in names if name not in narrow]
        roles = [GATE_UP] if len(wide) == 1 else ["gate_proj", "up_proj"]
        if (layer, "gate_proj") in self.names:
            roles = ["up_proj"]
        else:
            self.gate_is_named &= not wide
        places = dict(zip(wide, roles, strict=False)) | dict.fromkeys(narrow, "down_proj")
        for name in names:
            self._assign((layer, places[name]) if name in places else None, name)

    def get(self, layer: int | None, role: str) -> Tensor:
        if (layer, role) not in self.names:
            refuse_mismatched_tensors(
                self.source, [self._expected_name(layer, role)], self.unexplained, []
            )
        return self.tensors[self.names[layer, role]]

    def _expected_name(self, layer: int | None, role: str) -> str:
        for (other, found), name in self.names.items():
            if role in (found, *found.split("+")) and layer is not None:
                return name.replace(f".{other}.", f".{layer}.", 1)
        return role if layer is None else f"{role} of layer {layer}"

    def rope_base(self, head_dim: int) -> float | None:
        """From the slowest frequency of a stored RoPE table, if there is one."""
        for name, table in self.buffers.items():
            kind = name.rpartition(".")[2]
            if table.ndim == 1 and "freq" in kind:
                turns = table.double()
            elif table.ndim > 1 and ("sin" in kind or table.is_complex()):
                first = table.reshape(-1, table.shape[-1])[1]  # the row of position 1
                turns = first.angle().double() if table.is_complex() else first.double().asin()
            else:
                continue
            if (slowest := float(turns.abs().min())) > 0 and head_dim > 2:
                digits = 3 if table.itemsize > 2 else 2
                return float(f"{math.pow(slowest, -head_dim / (head_dim - 2)):.{digits}g}")
        return None

    def ambiguities(self, config: AtomConfig) -> list[str]:
        fused = (0, QKV) in self.names and config.num_key_value_heads == config.num_attention_heads
        asked = {"rope": True, "gate": not self.gate_is_named}
        asked["qkv"] = fused and config.num_attention_heads > 1
        return [name for name, is_open in asked.items() if is_open]

    def check(self, config: AtomConfig) -> None:
        """Refuses, by its own name, any tensor that the config has no exact place for."""
        missing, misshapen, used = [], [], set()
        for (layer, role), shape in self._shapes(config).items():
            if (name := self.names.get((layer, role))) is None:
                missing.append(self._expected_name(layer, role))
            elif self.tensors[name].shape != shape:
                misshapen.append((name, self.tensors[name].shape, shape))
            used.add(name)
        extra = [*self.unexplained, *set(self.names.values()) - used]
        try:
            refuse_mismatched_tensors(self.source, set(missing), extra, misshapen)
        except AtomError as error:
            if not extra:
                raise
            limits = "Biases, LayerNorm and learned positions are no part of a Llama."
            raise AtomError(f"{error} {limits}") from None

    def _shapes(self, config: AtomConfig) -> dict[Place, tuple[int, ...]]:
        width, mlp, rows = config.hidden_size, config.intermediate_size, _rows(config)
        table = (config.vocab_size, width)
        outer: dict[Place, tuple[int, ...]] = {
            (None, "embed_tokens"): table,
            (None, "norm"): (width,),
        }
        if (None, "lm_head") in self.names or not config.tie_word_embeddings:
            outer[None, "lm_head"] = table
        stored = {role for _, role in self.names}
        block: dict[str, tuple[int, ...]] = dict.fromkeys(NORMS, (width,))
        block |= {"o_proj": (width, rows["q_proj"]), "down_proj": (width, mlp)}
        for fused in (QKV, GATE_UP):
            for role in [fused] if fused in stored else fused.split("+"):
                block[role] = (sum(rows[part] for part in role.split("+")), width)
        layers = range(config.num_hidden_layers)
        return outer | {(layer, role): shape for layer in layers for role, shape in block.items()}

    def as_llama(self, config: AtomConfig, layout: WeightLayout) -> dict[str, Tensor]:
        weights, rows = {}, _rows(config)
        for layer, stacked in self._shapes(config):
            tensor, roles = self.get(layer, stacked), stacked.split("+")
            if stacked == QKV and layout.qkv == "by-head":
                tensor = tensor.unflatten(0, (-1, 3, config.head_dim)).transpose(0, 1).flatten(0, 2)
            parts = tensor.split([rows[role] for role in roles]) if len(roles) > 1 else [tensor]
            for role, part in zip(roles, parts, strict=True):
                if role in ("q_proj", "k_proj") and layout.rope == "interleaved":
                    pairs = part.unflatten(0, (-1, config.head_dim // 2, 2))
                    part = pairs.transpose(1, 2).flatten(0, 2)
                if layout.gate == "second":
                    role = {"gate_proj": "up_proj", "up_proj": "gate_proj"}.get(role, role)
                weights[_llama_name(layer, role)] = part.clone(
                    memory_format=torch.contiguous_format
                )
        if config.tie_word_embeddings:
            weights.pop("lm_head.weight", None)
        return weights


def _place(name: str) -> Place | None:
    if not aliases.WEIGHT.search(name):
        return None
    module = aliases.WEIGHT.sub("", aliases.PREFIXES.sub("", name, count=1))
    if not (inside := aliases.LAYER.fullmatch(module)):
        role = lookup(OUTER, module.rpartition(".")[2])
        return (None, role) if role else None
    *parents, last = inside[2].split(".")
    in_mlp = set(parents) & set(aliases.MLP_MODULES.split())
    tables = [MLP] if in_mlp else [ATTENTION] if parents else [NORMS, ATTENTION, MLP]
    role = next(filter(None, (lookup(table, last) for table in tables)), None)
    return (int(inside[1]), role) if role else None


def _rows(config: AtomConfig) -> dict[str, int]:
    keys, mlp = config.num_key_value_heads * config.head_dim, config.intermediate_size
    queries = config.num_attention_heads * config.head_dim
    return {"q_proj": queries, "k_proj": keys, "v_proj": keys, "gate_proj": mlp, "up_proj": mlp}


def _llama_name(layer: int | None, role: str) -> str:
    if layer is None:
        return "lm_head.weight" if role == "lm_head" else f"model.{role}.weight"
    parent = "self_attn." if role in ATTENTION else "mlp." if role in MLP else ""
    return f"model.layers.{layer}.{parent}{role}.weight"
