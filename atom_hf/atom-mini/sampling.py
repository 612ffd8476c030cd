"""Generation settings: their defaults and their limits."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import TYPE_CHECKING, TypedDict, TypeVar

from .errors import AtomError

if TYPE_CHECKING:
    from transformers import GenerationConfig

T = TypeVar("T")


class SamplingOptions(TypedDict, total=False):
    """The fields of `Sampling` as keywords. None leaves one to the checkpoint."""

    max_new_tokens: int | None
    min_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 256
    min_new_tokens: int = 0
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        for name in ("max_new_tokens", "min_new_tokens", "top_k"):
            value = getattr(self, name)
            holds = isinstance(value, Integral) and int(value) >= 0
            self._require(name, "a whole number from 0", holds)
        for name in ("temperature", "top_p", "repetition_penalty"):
            value = getattr(self, name)
            self._require(name, "a finite number", isinstance(value, Real) and math.isfinite(value))
        self._require("temperature", "0 (greedy) or more", self.temperature >= 0)
        self._require("top_p", "above 0 and at most 1", 0 < self.top_p <= 1)
        self._require("repetition_penalty", "above 0", self.repetition_penalty > 0)
        limit = self.max_new_tokens
        fits = self.min_new_tokens <= limit
        self._require("min_new_tokens", f"at most max_new_tokens ({limit})", fits)

    def _require(self, name: str, rule: str, holds: bool) -> None:
        if not holds:
            raise AtomError(f"{name} must be {rule}, not {getattr(self, name)!r}.")

    @classmethod
    def resolve(cls, generation_config: GenerationConfig, given: Mapping[str, object]) -> Sampling:
        """The caller's settings, then the checkpoint's, then the defaults above."""
        names = [field.name for field in fields(cls)]
        if unknown := sorted(given.keys() - names):
            raise AtomError(
                f"Unknown setting {unknown[0]}. The sampling settings are {', '.join(names)}; "
                "temperature=0 is greedy."
            )
        given = {name: value for name, value in given.items() if value is not None}
        stored = {name: getattr(generation_config, name, None) for name in names}
        if not generation_config.do_sample and not given.keys() & {"top_k", "top_p"}:
            stored["temperature"] = 0
        settings = {name: value for name, value in stored.items() if value is not None}
        if isinstance(least := given.get("min_new_tokens"), int):
            usual = settings.get("max_new_tokens", cls.max_new_tokens)
            settings["max_new_tokens"] = max(least, usual)
        settings.update(given)
        return cls(**settings)


def listed(value: T | list[T] | tuple[T, ...] | None) -> list[T]:
    """For a setting that is None, one value or several."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
