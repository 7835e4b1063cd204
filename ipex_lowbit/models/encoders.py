"""The text encoders that skip the padding at the end of each row."""

from typing import Any

import torch
from torch import Tensor, nn

from ..errors import Unsupported
from .decoders import stock_name

_LAYER_NAMES = {
    **dict.fromkeys(("BertModel", "RobertaModel", "XLMRobertaModel", "CamembertModel", "MPNetModel"), "encoder.layer"),
    "DistilBertModel": "transformer.layer",
    "ModernBertModel": "layers",
    "CLIPTextModel": "encoder.layers",
}


def is_encoder(module: nn.Module) -> bool:
    return stock_name(module) in _LAYER_NAMES


def reads_padding(model: nn.Module) -> bool:
    """A softmax over the positions of an answer includes those of the padding."""
    return type(model).__name__.endswith("ForQuestionAnswering")


def is_causal(encoder: nn.Module) -> bool:
    return stock_name(encoder) == "CLIPTextModel"


def encoder_windows(encoder: Any) -> list[tuple[nn.Module, int | None]]:
    """The layers that an encoder runs, each with the window of its mask."""
    config, layers = encoder.config, encoder.get_submodule(_LAYER_NAMES[type(encoder).__name__])
    if getattr(config, "is_decoder", False):
        raise Unsupported("it is a decoder")
    slides = (getattr(layer, "attention_type", None) == "sliding_attention" for layer in layers)
    return [(layer, config.sliding_window + 1 if each else None) for layer, each in zip(layers, slides, strict=True)]


def columns_read(encoder: Any, ids: Tensor) -> Tensor:
    """Marks the tokens whose outputs matter even if no other token attends to them.

    CLIP pools at its end token. ColBERT hides the mask tokens with which it fills a query, and reads their outputs.
    """
    if not is_causal(encoder):
        # Tokenizers pad with 0 or 1 unless the config names another id, and some configs name the wrong one of the two.
        return (ids > 1) & (ids != (encoder.config.pad_token_id or 0))
    pooled = ids.argmax(1) if encoder.eos_token_id == 2 else (ids == encoder.eos_token_id).int().argmax(1)
    return torch.arange(ids.shape[1], device=ids.device) <= pooled[:, None]
