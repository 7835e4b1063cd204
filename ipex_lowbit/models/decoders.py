"""What surrounds the layers of a text decoder, for the models whose masks and decode loop are ours."""

from collections.abc import Callable
from dataclasses import dataclass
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


# For each decoder, the window of the mask that it gives its layer of that number.
_WINDOWS: dict[str, Callable[[Any, int], int | None]] = {
    **dict.fromkeys(("LlamaModel", "PhiModel", "MllamaTextModel"), _no_window),
    **dict.fromkeys(("MistralModel", "Phi3Model"), _one_window),
    **dict.fromkeys(("Qwen2Model", "Qwen3Model", "Gemma2Model", "Gemma3TextModel"), _window_by_layer_type),
}
_TEXT_MODELS = ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma2", "Gemma3", "Phi", "Phi3")
# For each language model, the name of its decoder. These vision models use images only in the prompt's forward.
_DECODER_NAMES = {
    **{f"{family}ForCausalLM": "model" for family in _TEXT_MODELS},
    **{f"{family}ForConditionalGeneration": "model.text_model" for family in ("Idefics3", "SmolVLM")},
    **{f"{family}ForConditionalGeneration": "model.language_model" for family in ("InternVL", "Gemma3")},
}


def _stock_name(module: nn.Module) -> str | None:
    """A class matches exactly, since a subclass may differ in arithmetic."""
    kind = stock_class(module)
    return kind.__name__ if kind.__module__.startswith("transformers.models.") else None


def is_decoder(module: nn.Module) -> bool:
    return _stock_name(module) in _WINDOWS


def layer_windows(decoder: Any) -> list[tuple[nn.Module, int | None]]:
    """The layers that a decoder runs, each with the window of its mask."""
    config, layers = decoder.config, list(decoder.layers)
    if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", False):
        raise Unsupported("its attention is bidirectional")
    if len(set(layers)) != len(layers):
        raise Unsupported("it runs a layer twice")
    count = len(layers) if _stock_name(decoder) == "MllamaTextModel" else config.num_hidden_layers
    try:
        return [
            (layer, _WINDOWS[type(decoder).__name__](config, number)) for number, layer in enumerate(layers[:count])
        ]
    except (AttributeError, IndexError, TypeError) as error:
        raise Unsupported(f"its config does not describe its layers: {error}") from error


@dataclass(frozen=True, eq=False)
class LanguageModel:
    """softcap(head(norm(layers(embedding(ids) * embedding_scale))))"""

    decoder_name: str
    decoder: Any
    embedding: Any
    embedding_scale: float
    rotary: nn.Module
    rotary_types: list[str] | None  # For each layer, the third argument of `rotary`, if it takes one.
    layers: list[tuple[nn.Module, int | None]]
    norm: nn.Module
    head: Any
    logit_softcap: float | None
    restart_after: int | None  # A text that grows past this length is run again from its start, with other angles.


def describe_language_model(model: Any) -> LanguageModel:
    name = _stock_name(model)
    if name not in _DECODER_NAMES:
        raise Unsupported(f"{type(model).__name__} has no description as a whole")
    try:
        decoder = model.get_submodule(_DECODER_NAMES[name])
        if not is_decoder(decoder):
            raise Unsupported(f"{type(decoder).__name__} has no description as a whole")
        embedding, layers = decoder.embed_tokens, layer_windows(decoder)
        is_scaled = _stock_name(embedding) in ("Gemma2TextScaledWordEmbedding", "Gemma3TextScaledWordEmbedding")
        if not is_scaled and stock_class(embedding) is not nn.Embedding:
            raise Unsupported(f"its embedding is a {type(embedding).__name__}")
        by_type = _stock_name(decoder) == "Gemma3TextModel"
        is_capped = name in ("Gemma2ForCausalLM", "Gemma3ForCausalLM")
        return LanguageModel(
            _DECODER_NAMES[name],
            decoder,
            embedding,
            float(embedding.embed_scale.to(embedding.weight.dtype)) if is_scaled else 1,
            decoder.rotary_emb,
            decoder.config.layer_types[: len(layers)] if by_type else None,
            layers,
            decoder.final_layernorm if _stock_name(decoder) == "PhiModel" else decoder.norm,
            model.lm_head,
            model.config.final_logit_softcapping if is_capped else None,
            getattr(model.config, "original_max_position_embeddings", None) if name == "Phi3ForCausalLM" else None,
        )
    except AttributeError as error:
        raise Unsupported(f"it differs from its description: {error}") from error
