"""The prompt format of a checkpoint whose tokenizer does not record one."""

from pathlib import Path

from atom_hf import prompt_formats
from atom_hf.formats.sources import run_folder_of
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.interfaces import TextTokenizer
from atom_hf.run_record import read_record


def infer_prompt_format(tokenizer: TextTokenizer, folder: Path) -> None:
    """A run of format 1 recorded no prompt format, but it counted the kinds of its examples."""
    try:
        run = read_record(run_folder_of(folder))
    except AtomError:  # the model is whole without it
        return
    if not run or run["format"] != 1:
        return
    kinds = {kind for item in run["data"] if item["role"] == "train" for kind in item["counts"]}
    template = tokenizer.get_chat_template() if tokenizer.chat_template else None
    if "chat" in kinds:
        prompt_formats.record_prompt_format(tokenizer, "chat", template)
    elif "story" in kinds:
        prompt_formats.record_prompt_format(tokenizer, "story", template)
    elif "completion" in kinds:
        bare = prompt_formats.bare_template(tokenizer)
        prompt_formats.record_prompt_format(tokenizer, "prompt", bare)
    else:  # that format gave the story template to every Atom that had no other
        unseen = template and prompt_formats.is_story_template(template)
        prompt_formats.record_prompt_format(tokenizer, "raw", None if unseen else template)
