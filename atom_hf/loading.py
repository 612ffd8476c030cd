"""`atom_hf.load`: a model and its tokenizer, from wherever and however they are stored."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub.utils import HFValidationError, validate_repo_id
from tokenizers import Tokenizer
from transformers import AutoTokenizer, LlamaForCausalLM, PreTrainedTokenizerFast

from atom_hf.formats import adapters
from atom_hf.formats.published import is_published, read_config
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.modeling_atom import AtomForCausalLM
from atom_hf.modeling.prompts import STORY, chat_template, check_vocabulary
from atom_hf.modeling.strict_loading import HUB_OPTIONS, find_file, load_strictly, read_json

BUNDLED = "atom-mini"
BUNDLED_FOLDER = Path(__file__).parent / BUNDLED

# How a bare tokenizer.json, which gives its special tokens no roles, usually spells each.
SPELLINGS = {
    "eos_token": ("<|endoftext|>", "<eos>", "</s>", "<|end_of_text|>", "[EOS]"),
    "bos_token": ("<bos>", "<s>", "<|begin_of_text|>", "[BOS]"),
    "pad_token": ("<pad>", "[PAD]"),
    "unk_token": ("<unk>", "[UNK]"),
}


def load(source: str | Path = BUNDLED, **options: Any) -> tuple[Any, Any]:
    """Returns (model, tokenizer) for an Atom, a Llama or a LoRA adapter, in a folder or on the hub.

    Options go to `from_pretrained`; `dtype` is float32 unless given. No code in the source is run.
    """
    source = locate(source)
    options.setdefault("dtype", torch.float32)
    if adapter_file := find_file(source, "adapter_config.json", **options):
        adapter = read_json(adapter_file)
        base = locate(adapters.find_base(source, adapter), role=f"The base model of {source}, ")
        base_options = options | {"revision": adapter.get("revision"), "subfolder": ""}
        adapters.check_base(source, base, base_options, **options)
        model, tokenizer = load(base, **base_options)
        model = adapters.attach_adapter(
            adapters.merge_adapter(model), source, adapter_file, **options
        )
        if find_file(source, "tokenizer.json", **options):
            tokenizer = load_tokenizer(source, **options)
    else:
        if read_config(source, **options).get("model_type") == "llama":
            model = load_strictly(LlamaForCausalLM.from_pretrained, source, **options)
        else:
            model = AtomForCausalLM.from_pretrained(source, **options)
        tokenizer = load_tokenizer(source, **options)
    check_vocabulary(model, tokenizer)
    return model, tokenizer


def locate(source: str | Path, role: str = "") -> str:
    """A local path or a well-formed repo id."""
    if (path := Path(source).expanduser()).exists():
        return str(path)
    if source == BUNDLED:
        return str(BUNDLED_FOLDER)
    try:
        validate_repo_id(str(source))
    except HFValidationError:
        raise AtomError(f"{role}{source} does not exist, and is not a hub repo id.") from None
    return str(source)


def load_tokenizer(source: str | Path, **options: Any) -> Any:
    """The tokenizer of a model folder or repo, or a `tokenizer.json` file on its own."""
    source = locate(source)
    if Path(source).is_file():
        return _bare_tokenizer(Path(source))
    if not (file := find_file(source, "tokenizer.json", **options)):
        raise AtomError(f"{source} has no tokenizer.json.")
    config_file = find_file(source, "config.json", **options)
    config = read_json(config_file) if config_file else {}
    if is_published(config) or not find_file(source, "tokenizer_config.json", **options):
        tokenizer = _bare_tokenizer(file, config.get("eos_token_id"))
        if is_published(config):
            tokenizer.chat_template = chat_template(STORY)
        return tokenizer
    hub = {key: options[key] for key in HUB_OPTIONS if key in options}
    try:
        return AutoTokenizer.from_pretrained(source, trust_remote_code=False, **hub)
    except ValueError as error:
        names = "tokenizer.json or tokenizer_config.json"
        raise AtomError(f"{source}: {names} cannot be read: {error}") from error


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
