"""The pre-tokenizers that llama.cpp and Ollama reproduce. GGUF holds only the name of one."""

import json

from tokenizers import Regex
from tokenizers.pre_tokenizers import ByteLevel, Digits, PreTokenizer, Sequence, Split

# DeepSeek-V3's rule (arXiv:2412.19437) as llama.cpp applies it, where "~" is not a symbol.
# Ollama 0.24 does not know the simpler "qwen35", and "gpt-4o" is only approximated.
SYMBOL = r"(?:(?!~)[\p{P}\p{S}])"
MARKS_PATTERNS = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",  # Chinese characters and kana
    r"[!-/:-@\[-`{-~][A-Za-z]+"  # ASCII punctuation and the word after it
    rf"|(?:(?!{SYMBOL})[^\r\n\p{{L}}])?[\p{{L}}\p{{M}}]+"
    rf"| ?{SYMBOL}+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+",
)


def marks_pre_tokenizer() -> PreTokenizer:
    """Keeps combining marks with their letters. GPT-2's rule cuts a Hindi word at each vowel."""
    splits = [Split(Regex(pattern), "isolated") for pattern in MARKS_PATTERNS]
    return Sequence([*splits, ByteLevel(add_prefix_space=False, use_regex=False)])


def llama_cpp_name(pre_tokenizer: PreTokenizer | None) -> str | None:
    """The name under which llama.cpp splits text exactly so, if there is one."""
    gpt2 = ByteLevel(add_prefix_space=False)
    known = {
        "gpt-2": gpt2,
        "smollm": Sequence([Digits(individual_digits=True), gpt2]),
        "deepseek-v3": marks_pre_tokenizer(),
    }
    stages = _stages(pre_tokenizer) if pre_tokenizer is not None else None
    return next((name for name, rule in known.items() if _stages(rule) == stages), None)


def _stages(pre_tokenizer: PreTokenizer) -> list[dict[str, object]]:
    description = json.loads(pre_tokenizer.__getstate__())
    stages = description.get("pretokenizers", [description])
    return [stage | {"trim_offsets": None} for stage in stages]  # offsets do not change the ids
