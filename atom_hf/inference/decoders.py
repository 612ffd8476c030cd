"""Chooses what runs a model's requests."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol, cast

from atom_hf.inference.loading import EngineModel
from atom_hf.modeling.interfaces import Decoder, LanguageModel

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class SharedDecoder(Decoder, Protocol):
    def in_background(self) -> AbstractContextManager[None]: ...


def choose_decoder(model: LanguageModel, quantize: str | None) -> SharedDecoder:
    """The CPU engine where it computes what the model's `forward` would, and otherwise torch."""
    if isinstance(model, EngineModel):
        return model.engine(quantize)
    from atom_hf.engine.torch_model import engine_for
    from atom_hf.inference.static_decoder import StaticDecoder, can_decode_statically
    from atom_hf.inference.torch_decoder import BackgroundTorchDecoder

    if cast("PreTrainedModel", model).device.type == "cuda" and can_decode_statically(model):
        return StaticDecoder(model)
    return engine_for(model, quantize) or BackgroundTorchDecoder(model)
