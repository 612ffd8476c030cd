"""A checkpoint's tokenizer without transformers, where that gives the same ids and chat prompts."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from tokenizers import Tokenizer, decoders, pre_tokenizers

from atom_hf.modeling.strict_loading import read_json
from atom_hf.prompt_formats import with_reply_marks

# Other classes build a backend of their own from parts of tokenizer.json.
GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
GPT2_CLASSES = ("GPT2Tokenizer", "GPT2TokenizerFast")  # SmolLM2's
ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
ALTERING_SETTINGS = ("split_special_tokens", "fix_mistral_regex", "fast_tokenizer_files")
# transformers reads these unless tokenizer_config.json lists the added tokens.
LEGACY_FILES = ("special_tokens_map.json", "added_tokens.json")
FLAGS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


class PlainTokenizer:
    """A `TextTokenizer`."""

    def __init__(self, backend: Tokenizer, settings: dict[str, Any], template: str | None) -> None:
        self.backend_tokenizer, self.init_kwargs = backend, settings
        self.chat_template = template and with_reply_marks(template)
        roles = {role: _content(settings[role]) for role in ROLES if settings.get(role)}
        self.eos_token: str = roles["eos_token"]
        self.eos_token_id = cast(int, backend.token_to_id(self.eos_token))  # checked on reading
        self.special_tokens_map = {"pad_token": self.eos_token} | roles
        self._size = backend.get_vocab_size()

    def __len__(self) -> int:
        return self._size

    def get_vocab(self) -> dict[str, int]:
        return self.backend_tokenizer.get_vocab()

    def convert_ids_to_tokens(self, ids: list[int]) -> list[str]:
        return [self.backend_tokenizer.id_to_token(token) or "" for token in ids]

    def encode(
        self, text: str, *, add_special_tokens: bool = True, verbose: bool = True
    ) -> list[int]:
        return self.backend_tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def get_chat_template(self) -> str:
        if self.chat_template is None:
            raise ValueError("The tokenizer has no chat template.")
        return self.chat_template

    def apply_chat_template(
        self,
        conversation: Sequence[Mapping[str, object]],
        *,
        tokenize: bool,
        add_generation_prompt: bool = False,
        chat_template: str | None = None,
    ) -> str:
        from atom_hf.formats.chat_templates import render  # a raw prompt needs no jinja2

        assert not tokenize
        template, tokens = chat_template or self.get_chat_template(), self.special_tokens_map
        return render(template, conversation, add_generation_prompt, tokens)


def read_plain_tokenizer(folder: Path) -> PlainTokenizer | None:
    """None if transformers would change or add to what tokenizer.json holds, or refuse it."""
    file = folder / "tokenizer_config.json"
    if not (file.exists() and isinstance(settings := read_json(file), dict)):
        return None
    kind, template = settings.pop("tokenizer_class", None), settings.get("chat_template")
    if (file := folder / "chat_template.jinja").exists():
        template = file.read_text(encoding="utf-8")
    has_legacy_files = any((folder / name).exists() for name in LEGACY_FILES)
    if (
        kind not in GENERIC_CLASSES + GPT2_CLASSES
        or any(map(settings.get, ALTERING_SETTINGS))
        or (has_legacy_files and "added_tokens_decoder" not in settings)
        or (folder / "additional_chat_templates").exists()
        or not (settings.get("eos_token") and isinstance(template, str | None))
    ):
        return None
    try:
        backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception:  # the library raises no narrower type
        return None
    if backend.padding or backend.truncation or not _has_added_tokens(backend, settings):
        return None
    if kind in GPT2_CLASSES and not _rebuild_as_gpt2(backend, settings):
        return None
    return PlainTokenizer(backend, settings, template)


def _has_added_tokens(backend: Tokenizer, settings: dict[str, Any]) -> bool:
    """Whether it already has each token that the settings name, just as they describe it."""
    added = {
        str(index): {flag: getattr(token, flag) for flag in FLAGS}
        for index, token in backend.get_added_tokens_decoder().items()
    }
    named = [value for name, value in settings.items() if name.endswith("_token")]
    for name in ("additional_special_tokens", "extra_special_tokens"):
        more = settings.get(name) or []
        named += more.values() if isinstance(more, dict) else more
    contents = {_content(token) for token in named if isinstance(token, str | dict)}
    has_named = contents <= {token["content"] for token in added.values()}
    return has_named and settings.get("added_tokens_decoder", added) == added


def _rebuild_as_gpt2(backend: Tokenizer, settings: dict[str, Any]) -> bool:
    """That class keeps only the vocabulary, the merges and the post-processor."""
    options = ("dropout", "unk_token", "byte_fallback", "ignore_merges", "end_of_word_suffix")
    if any(getattr(backend.model, name, True) for name in (*options, "continuing_subword_prefix")):
        return False
    prefix_space = bool(settings.get("add_prefix_space"))
    backend.normalizer, backend.decoder = None, decoders.ByteLevel()
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    return settings.keys() >= {"bos_token", "unk_token"}  # or it would add its own


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token.get("content", "")
