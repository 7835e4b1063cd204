"""What surrounds the layers of a text decoder, for the models whose decode loop is ours."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import Unsupported
from ..introspection import stock_class
from .decoders import is_decoder, layer_windows, stock_name

_TEXT_MODELS = (
    *("Llama", "Mistral", "Mixtral", "Granite", "GraniteMoe", "GptOss", "Lfm2", "Phi", "Phi3"),
    *("Qwen2", "Qwen3", "Qwen3Moe", "Qwen3Next", "Qwen3_5", "Qwen3_5Moe", "Gemma2", "Gemma3", "Gemma4"),
)
_VISION_MODELS = ("InternVL", "Gemma3", "Gemma4", "Qwen2_5_VL", "Qwen3VL", "Qwen3VLMoe", "Qwen3_5", "Qwen3_5Moe")
# For each language model, the name of its decoder. These vision models use images only in the prompt's forward.
_DECODER_NAMES = {
    **{f"{family}ForCausalLM": "model" for family in _TEXT_MODELS},
    **{f"{family}ForConditionalGeneration": "model.text_model" for family in ("Idefics3", "SmolVLM")},
    **{f"{family}ForConditionalGeneration": "model.language_model" for family in _VISION_MODELS},
}
_NORM_NAMES = {"PhiModel": "final_layernorm", "Lfm2Model": "embedding_norm"}
_SCALED_EMBEDDINGS = [f"Gemma{number}TextScaledWordEmbedding" for number in (2, 3, 4)]
_CAPPED = ("Gemma2ForCausalLM", "Gemma3ForCausalLM", "Gemma4ForCausalLM", "Gemma4ForConditionalGeneration")

WHISPER = "WhisperForConditionalGeneration"


@dataclass(frozen=True, eq=False)
class LanguageModel:
    """softcap(head(norm(layers(embedding(ids) * embedding_scale + positions))) / logit_divisor)"""

    decoder_name: str
    decoder: Any
    embedding: Any
    layers: list[tuple[nn.Module, int | None]]
    norm: nn.Module
    head_name: str
    head: Any
    embedding_scale: float = 1
    rotary: nn.Module | None = None
    rotary_types: list[str] | None = None  # For each layer, the third argument of `rotary`, if it takes one.
    positions: Any = None  # An embedding of the positions, for a model without RoPE.
    logit_softcap: float | None = None
    logit_divisor: float = 1
    layer_inputs: Callable[[Sequence[int]], Tensor] | None = None  # For token ids, each layer's own input side by side.
    restart_after: int | None = None  # A text that grows past this length is run again, with other angles.
    read_as: dict[int, int] = field(default_factory=dict)  # The model reads some token ids as others.


def _per_layer_inputs(decoder: Any, ids: Sequence[int]) -> Tensor:
    given = torch.tensor([ids], device=decoder.embed_tokens.weight.device)
    inputs = decoder.project_per_layer_inputs(decoder.embed_tokens(given), decoder.get_per_layer_inputs(given))
    return inputs[0].flatten(1)


def _embedding_of(decoder: Any) -> tuple[Any, float]:
    embedding = decoder.embed_tokens
    if stock_name(embedding) in _SCALED_EMBEDDINGS:
        return embedding, float(embedding.embed_scale.to(embedding.weight.dtype))
    if stock_class(embedding) is not nn.Embedding:
        raise Unsupported(f"its embedding is a {type(embedding).__name__}")
    return embedding, decoder.embedding_multiplier if type(decoder).__name__.startswith("Granite") else 1


def _whisper(model: Any) -> LanguageModel:
    decoder = model.model.decoder
    if (stock_name(decoder), stock_name(decoder.embed_positions)) != ("WhisperDecoder", "WhisperPositionalEmbedding"):
        raise Unsupported(f"{type(decoder).__name__} has no description as a whole")
    layers: list[tuple[nn.Module, int | None]] = [(layer, None) for layer in decoder.layers]
    parts = (_embedding_of(decoder)[0], layers, decoder.layer_norm, "proj_out", model.proj_out)
    return LanguageModel("model.decoder", decoder, *parts, positions=decoder.embed_positions)


def _decoder_only(model: Any, name: str) -> LanguageModel:
    decoder, config = model.get_submodule(_DECODER_NAMES[name]), model.config
    if not is_decoder(decoder):
        raise Unsupported(f"{type(decoder).__name__} has no description as a whole")
    (embedding, scale), layers, kind = _embedding_of(decoder), layer_windows(decoder), type(decoder).__name__
    media = ("image", "video", "audio") if name == "Gemma4ForConditionalGeneration" else ()
    return LanguageModel(
        _DECODER_NAMES[name],
        decoder,
        embedding,
        layers,
        getattr(decoder, _NORM_NAMES.get(kind, "norm")),
        "lm_head",
        model.lm_head,
        embedding_scale=scale,
        rotary=decoder.rotary_emb,
        rotary_types=decoder.config.layer_types[: len(layers)]
        if kind in ("Gemma3TextModel", "Gemma4TextModel")
        else None,
        logit_softcap=config.get_text_config().final_logit_softcapping if name in _CAPPED else None,
        logit_divisor=config.logits_scaling if kind.startswith("Granite") else 1,
        layer_inputs=partial(_per_layer_inputs, decoder)
        if getattr(decoder, "hidden_size_per_layer_input", 0)
        else None,
        restart_after=getattr(config, "original_max_position_embeddings", None) if name == "Phi3ForCausalLM" else None,
        read_as={getattr(config, f"{each}_token_id"): config.text_config.pad_token_id for each in media},
    )


def describe_language_model(model: Any) -> LanguageModel:
    name = stock_name(model)
    if name is None or name not in (*_DECODER_NAMES, WHISPER):
        raise Unsupported(f"{type(model).__name__} has no description as a whole")
    try:
        return _whisper(model) if name == WHISPER else _decoder_only(model, name)
    except AttributeError as error:
        raise Unsupported(f"it differs from its description: {error}") from error
