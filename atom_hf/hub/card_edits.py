"""Reads and amends a card that already exists, on its way to the hub."""

import logging
import re
from typing import Any

import yaml

from atom_hf.hub.card import CARD, PLACEHOLDER, stamped, unedited_text
from atom_hf.hub.licenses import check_license
from atom_hf.modeling.errors import AtomError

logger = logging.getLogger(__name__)

FRONT_MATTER = re.compile(r"\s*---\r?\n(.*?)^---[ \t]*(?:\r?\n|\Z)", re.DOTALL | re.MULTILINE)
LICENSE_KEYS = {"license", "license_name", "license_link"}
# The text that the model wrote for a card of format 1, with its heading.
SAMPLE = re.compile(
    r"(## Sample\s+)?Unedited, at temperature .{0,30} seed 0:\s+(```+)text\r?\n.*?\n\2\s*",
    re.DOTALL,
)


def for_repo(card: str, repo_id: str) -> str:
    """The card as it is sent: with the repo's name, a licence that the hub takes and no sample."""
    generated = unedited_text(card)
    text, samples = SAMPLE.subn("", generated or card)
    if samples:
        logger.info(f"Leaving the sample out of {CARD}, since it may recite the training text.")
    text = text.replace(PLACEHOLDER, repo_id)
    try:
        licenses = _split(text)[0].get("license") or []
        for name in licenses if isinstance(licenses, list) else [licenses]:
            check_license(name)
    except AtomError as error:
        raise AtomError(f"{error} Mend the metadata at the top of {CARD}.") from error
    return stamped(text) if generated else text


def with_defaults(card: str, defaults: dict[str, Any]) -> str:
    """Fills in metadata that a generated card lacks. An edited card is left as it is."""
    if not (generated := unedited_text(card)) or not defaults:
        return card
    metadata, body = _split(generated)
    if metadata.get("license") == "unknown":
        metadata["license"] = defaults.get("license", "unknown")
    elif metadata.get("license") != defaults.get("license"):  # nor another licence's name or link
        defaults = {key: value for key, value in defaults.items() if key not in LICENSE_KEYS}
    metadata |= {key: value for key, value in defaults.items() if key not in metadata}
    return stamped(f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---\n{body}")


def stub_metadata(card: str) -> dict[str, Any] | None:
    """The metadata of a README that holds at most a licence, as a new repo's does. Else None."""
    metadata, body = _split(card)
    return metadata if not body.strip() and metadata.keys() <= LICENSE_KEYS else None


def _split(card: str) -> tuple[dict[str, Any], str]:
    if not (match := FRONT_MATTER.match(card)):
        return {}, card
    try:
        return dict(yaml.safe_load(match[1]) or {}), card[match.end() :]
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise AtomError(f"The metadata of {CARD} is not a YAML mapping: {error}.") from error
