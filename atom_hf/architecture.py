"""The allow-list that decides whether a model is a stock Llama.

The packed forward pass and the CPU engine each compute a Llama in their own way, so they would
silently get wrong a model that only looks like one: Qwen3 has Llama's module names and adds q/k
norms, Mistral a sliding window, Gemma another RMSNorm.
"""

from torch import nn
from torch.nn.modules import module as torch_module
from transformers import PreTrainedModel
from transformers.activations import ACT2CLS
from transformers.models.llama import modeling_llama as llama

from atom_hf.modeling.errors import AtomError

STOCK_CLASSES = (
    llama.LlamaForCausalLM,
    llama.LlamaModel,
    llama.LlamaDecoderLayer,
    llama.LlamaAttention,
    llama.LlamaMLP,
    llama.LlamaRMSNorm,
    llama.LlamaRotaryEmbedding,
    ACT2CLS["silu"],
    nn.SiLU,
    nn.Linear,
    nn.Embedding,
    nn.ModuleList,
)
# A subclass that inherits its `forward`, as Atom does, counts as stock. A patched class does not.
STOCK_FORWARDS = {
    stock.forward
    for stock in STOCK_CLASSES
    if stock.forward.__module__.startswith(("torch.", "transformers."))
}
# These hooks stay on a model once hidden states have been asked of it, and change nothing.
OUTPUT_RECORDERS = "transformers.utils.output_capturing"


def require_llama(model: PreTrainedModel) -> None:
    """Refuses a model that the packed forward pass would get wrong.

    That pass calls the embedding, norms, projections and MLPs, so those may have LoRA layers,
    biases and hooks. It stands in for the modules around them, which must be stock.
    """
    if cause := _why_not_llama(model):
        raise AtomError(
            f"atom-hf trains and evaluates only the stock Llama architecture, and {cause}. "
            "Use an unmodified Atom or Llama, such as HuggingFaceTB/SmolLM2-135M."
        )


def is_unmodified_llama(model: PreTrainedModel) -> bool:
    """Whether every module is stock, as the engine needs: it calls none of them."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return False
    return not _why_not_llama(model) and not any(map(_modification, model.modules()))


def _why_not_llama(model: PreTrainedModel) -> str | None:
    if not isinstance(model, llama.LlamaForCausalLM) or type(model).forward not in STOCK_FORWARDS:
        return f"this model is a {type(model).__name__}"
    if not getattr(model.config, "is_causal", True):
        return "this model's attention is not causal"
    for name, module in model.named_modules():
        is_layer = name.rpartition(".")[0] == "model.layers"
        is_bypassed = is_layer or name in ("model", "lm_head") or name.endswith(".self_attn")
        if is_bypassed and (modification := _modification(module)):
            return f"this model's {name} {modification}"
    return None


def _modification(module: nn.Module) -> str | None:
    if type(module).forward not in STOCK_FORWARDS:
        return f"is a {type(module).__module__}.{type(module).__name__}"
    if "forward" in vars(module):
        return "has its forward replaced"
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    if any(getattr(hook, "__module__", "") != OUTPUT_RECORDERS for hook in hooks):
        return "has a forward hook"
    if module._parameters.get("bias") is not None:
        return "has a bias"
    return "has a max_norm" if vars(module).get("max_norm") else None
