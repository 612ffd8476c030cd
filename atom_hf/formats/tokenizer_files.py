"""Reads a tokenizer, and completes it so that the stock tools can use what it saves."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from atom_hf.files import write_text
from atom_hf.formats.configs import is_standard, read_config
from atom_hf.formats.sources import TOKENIZER_FILES, locate
from atom_hf.modeling.configuration_atom import is_published
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.prompts import STORY, chat_template
from atom_hf.modeling.strict_loading import read_json
from atom_hf.prompt_formats import with_reply_marks

# How a bare tokenizer.json, which gives its special tokens no roles, usually spells each.
SPELLINGS = {
    "eos_token": ("<|endoftext|>", "<eos>", "</s>", "<|end_of_text|>", "[EOS]"),
    "bos_token": ("<bos>", "<s>", "<|begin_of_text|>", "[BOS]"),
    "pad_token": ("<pad>", "[PAD]"),
    "unk_token": ("<unk>", "[UNK]"),
}


class PortableTokenizer(PreTrainedTokenizerFast):
    """Saves files that versions 4 and 5 of transformers read alike."""

    def save_pretrained(
        self, save_directory: str | Path, *rest: object, **options: object
    ) -> tuple[str, ...]:
        files = super().save_pretrained(save_directory, *rest, **options)
        settings = read_json(file := Path(files[0]))
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"  # both take tokenizer.json as it is
        # Version 4 would add token_type_ids, reset the prefix space, and fail on this list's name.
        settings["model_input_names"] = ["input_ids", "attention_mask"]
        pre_tokenizer = self.backend_tokenizer.pre_tokenizer
        settings["add_prefix_space"] = getattr(pre_tokenizer, "add_prefix_space", False)
        if isinstance(settings.get("extra_special_tokens"), list):
            settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
        write_text(file, json.dumps(settings, indent=2, sort_keys=True) + "\n")
        for template in (Path(name) for name in files if str(name).endswith(".jinja")):
            write_text(template, template.read_text("utf-8"))  # a CR there would reach the prompt
        return files


def load_tokenizer(source: str | Path, **options: Any) -> PreTrainedTokenizerFast:
    """The tokenizer of a model folder or repo, or a `tokenizer.json` file on its own."""
    path = Path(locate(source, files=TOKENIZER_FILES, **options))
    if path.is_file():
        return _bare_tokenizer(path)
    return read_tokenizer(path, read_config(path) if (path / "config.json").exists() else {})


def read_tokenizer(folder: Path, config: dict[str, Any]) -> PreTrainedTokenizerFast:
    if not (file := folder / "tokenizer.json").exists():
        raise AtomError(f"{folder} has no tokenizer.json.")
    if is_published(config):
        tokenizer = _bare_tokenizer(file, config.get("eos_token_id"))
        tokenizer.chat_template = chat_template(STORY)
        return tokenizer
    if not (folder / "tokenizer_config.json").exists():
        return _bare_tokenizer(file, config.get("eos_token_id"))
    # The Auto class would stumble on a config that names someone's own code.
    kind = PreTrainedTokenizerFast if config and not is_standard(config) else AutoTokenizer
    try:
        tokenizer = kind.from_pretrained(str(folder), trust_remote_code=False)
    except ValueError as error:
        names = "tokenizer.json or tokenizer_config.json"
        raise AtomError(f"{folder}: {names} cannot be read: {error}") from error
    if not tokenizer.eos_token:
        return _bare_tokenizer(file, config.get("eos_token_id"))
    return make_portable(tokenizer)


def wrap_tokenizer(backend: Tokenizer, end_id: object = None) -> PreTrainedTokenizerFast:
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
    return make_portable(PreTrainedTokenizerFast(tokenizer_object=backend, **roles))


def make_portable(tokenizer: PreTrainedTokenizerFast) -> PreTrainedTokenizerFast:
    """Changes it in place, but none of its ids: it can pad a batch, and saves for any version."""
    for name in ("auto_map", *tokenizer.vocab_files_names):
        tokenizer.init_kwargs.pop(name, None)
    # A model's own tokenizer class only builds the backend, which tokenizer.json then holds whole.
    tokenizer.__class__ = PortableTokenizer
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    # Batched generation needs this, and older pipelines do not see to it.
    tokenizer.padding_side = tokenizer.init_kwargs.setdefault("padding_side", "left")
    if isinstance(tokenizer.chat_template, str):
        tokenizer.chat_template = with_reply_marks(tokenizer.chat_template)
    return tokenizer


def _bare_tokenizer(file: Path, end_id: object = None) -> PreTrainedTokenizerFast:
    try:
        backend = Tokenizer.from_file(str(file))
    except Exception as error:  # the library raises no narrower type
        raise AtomError(f"{file} is not a tokenizer.json file, or is damaged: {error}.") from error
    return wrap_tokenizer(backend, end_id)
