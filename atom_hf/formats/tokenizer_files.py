"""Reads a tokenizer, giving roles to special tokens whose files name none."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from atom_hf.formats.configs import is_published, is_standard, locate
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.prompts import STORY, chat_template
from atom_hf.modeling.strict_loading import HUB_OPTIONS, find_file, read_json

# How a bare tokenizer.json, which gives its special tokens no roles, usually spells each.
SPELLINGS = {
    "eos_token": ("<|endoftext|>", "<eos>", "</s>", "<|end_of_text|>", "[EOS]"),
    "bos_token": ("<bos>", "<s>", "<|begin_of_text|>", "[BOS]"),
    "pad_token": ("<pad>", "[PAD]"),
    "unk_token": ("<unk>", "[UNK]"),
}


def load_tokenizer(source: str | Path, **options: Any) -> Any:
    """The tokenizer of a model folder or repo, or a `tokenizer.json` file on its own."""
    source = locate(source, **options)
    if Path(source).is_file():
        return _bare_tokenizer(Path(source))
    if not (file := find_file(source, "tokenizer.json", **options)):
        raise AtomError(f"{source} has no tokenizer.json.")
    config_file = find_file(source, "config.json", **options)
    config = read_json(config_file) if config_file else {}
    if is_published(config):
        tokenizer = _bare_tokenizer(file, config.get("eos_token_id"))
        tokenizer.chat_template = chat_template(STORY)
        return tokenizer
    if not find_file(source, "tokenizer_config.json", **options):
        return _bare_tokenizer(file, config.get("eos_token_id"))
    hub = {key: options[key] for key in HUB_OPTIONS if key in options}
    # The Auto class would stumble on a config that names someone's own code.
    kind = PreTrainedTokenizerFast if config and not is_standard(config) else AutoTokenizer
    try:
        tokenizer = kind.from_pretrained(source, trust_remote_code=False, **hub)
    except ValueError as error:
        names = "tokenizer.json or tokenizer_config.json"
        raise AtomError(f"{source}: {names} cannot be read: {error}") from error
    tokenizer.init_kwargs.pop("auto_map", None)
    return tokenizer if tokenizer.eos_token else _bare_tokenizer(file, config.get("eos_token_id"))


def wrap_tokenizer(backend: Tokenizer, end_id: object = None) -> Any:
    """A transformers tokenizer, with each special token in the role that its spelling suggests."""
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    roles = {
        role: name for role, names in SPELLINGS.items() for name in names[::-1] if name in added
    }
    if isinstance(end_id, int):
        roles["eos_token"] = backend.id_to_token(end_id) or ""
    if not roles.get("eos_token"):
        known = ", ".join(SPELLINGS["eos_token"])
        raise AtomError(f"The tokenizer has no end token. It needs one of {known}.")
    backend.no_padding()
    backend.no_truncation()
    return PreTrainedTokenizerFast(tokenizer_object=backend, **roles)


def _bare_tokenizer(file: Path, end_id: object = None) -> Any:
    try:
        backend = Tokenizer.from_file(str(file))
    except Exception as error:  # the library raises no narrower type
        raise AtomError(f"{file} is not a tokenizer.json file, or is damaged: {error}.") from error
    return wrap_tokenizer(backend, end_id)
