"""The masks of the text decoders whose layers can apply the rules themselves."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ..errors import Unsupported
from ..introspection import stock_class


def _no_window(config: Any, number: int) -> int | None:
    return None


def _one_window(config: Any, number: int) -> int | None:
    return config.sliding_window


def _window_by_layer_type(config: Any, number: int) -> int | None:
    return config.sliding_window if config.layer_types[number] == "sliding_attention" else None


_HYBRIDS = ("Qwen3_5TextModel", "Qwen3_5MoeTextModel", "Qwen3NextModel", "Lfm2Model")
# For each decoder, the window of the mask that it gives its layer of that number.
_WINDOWS: dict[str, Callable[[Any, int], int | None]] = {
    **dict.fromkeys(("LlamaModel", "PhiModel", "MllamaTextModel", "GraniteModel", "GraniteMoeModel"), _no_window),
    **dict.fromkeys(("Qwen3VLTextModel", "Qwen3VLMoeTextModel", *_HYBRIDS), _no_window),
    **dict.fromkeys(("MistralModel", "Phi3Model", "MixtralModel", "Qwen3MoeModel"), _one_window),
    **dict.fromkeys(("Qwen2Model", "Qwen3Model", "Qwen2_5_VLTextModel", "GptOssModel"), _window_by_layer_type),
    **dict.fromkeys(("Gemma2Model", "Gemma3TextModel", "Gemma4TextModel"), _window_by_layer_type),
}


def stock_name(module: nn.Module) -> str | None:
    """A class matches exactly, since a subclass may differ in arithmetic."""
    kind = stock_class(module)
    return kind.__name__ if kind.__module__.startswith("transformers.models.") else None


def is_decoder(module: nn.Module) -> bool:
    return stock_name(module) in _WINDOWS


def passes_masks_on(decoder: nn.Module) -> bool:
    """Gemma 4 cuts its masks down to the tokens whose logits are wanted."""
    return stock_name(decoder) != "Gemma4TextModel"


def recurrent_layer_types(decoder: Any) -> set[str]:
    """The entries of `layer_types` whose layers take the padding mask as it is."""
    return set(decoder.config.layer_types) - {"full_attention"} if stock_name(decoder) in _HYBRIDS else set()


def layer_windows(decoder: Any) -> list[tuple[nn.Module, int | None]]:
    """The layers that a decoder runs, each with the window of its mask."""
    config, layers = decoder.config, list(decoder.layers)
    if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        raise Unsupported("its attention is bidirectional")
    if len(set(layers)) != len(layers):
        raise Unsupported("it runs a layer twice")
    count = len(layers) if stock_name(decoder) == "MllamaTextModel" else config.num_hidden_layers
    try:
        return [
            (layer, _WINDOWS[type(decoder).__name__](config, number)) for number, layer in enumerate(layers[:count])
        ]
    except (AttributeError, IndexError, TypeError) as error:
        raise Unsupported(f"its config does not describe its layers: {error}") from error
