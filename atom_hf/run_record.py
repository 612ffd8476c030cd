"""Reads what a training run recorded in its folder."""

from pathlib import Path
from typing import Any

import yaml

from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.strict_loading import read_json

FORMAT = 2  # the newest that can be read
RECORD = "run.json"
RECIPE = "recipe.yaml"


def read_record(folder: Path) -> dict[str, Any] | None:
    """The run's facts and results, or None if the folder is not a run's."""
    record = read_json(folder / RECORD) if (folder / RECORD).is_file() else None
    if not isinstance(record, dict) or not record.keys() >= {"identity", "format"}:
        return None
    if record["format"] > FORMAT:
        raise AtomError(f"{folder} was written by a newer atom-hf. Upgrade to open it.")
    return record


def read_recipe(folder: Path) -> dict[str, Any]:
    """The run's settings, which are empty if the folder is not a run's."""
    if not (read_record(folder) and (folder / RECIPE).is_file()):
        return {}
    try:
        return dict(yaml.safe_load((folder / RECIPE).read_bytes()) or {})
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise AtomError(f"{folder / RECIPE} is damaged: {error}") from error
