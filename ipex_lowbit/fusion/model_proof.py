"""Proves what a description says of a language model outside its layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.torch.ops import normalize
from ..errors import Unsupported
from ..models.language_models import LanguageModel
from ..spec import Stack
from .stand_in import bare_copy

_POSITIONS = [2, 3]


class _Recorder(nn.Module):
    """Stands in for a layer or the head, and passes its input on."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.seen, self.own_input = (x, kwargs.get("position_embeddings")), args[0] if args else None
        return x


def _is_close(got: Any, expected: Tensor) -> bool:
    if not isinstance(got, Tensor) or got.shape != expected.shape:
        return False
    bound = max(1e-4, 4 * torch.finfo(expected.dtype).eps) * expected.float().abs().max()
    return bool((got.float() - expected.float()).abs().max() <= bound)


@torch.no_grad()
def prove_language_model(
    model: Any, description: LanguageModel, stack: Stack, angles: Callable[[list[int]], Any]
) -> tuple[Tensor, Any]:
    """Runs the stock forward with its layers and its head left out. Returns the probe's hidden states and angles."""
    twin = parent = bare_copy(model)
    for name in description.decoder_name.split("."):
        parent._modules[name] = bare_copy(parent._modules[name])
        parent = parent._modules[name]
    layers, device = [_Recorder() for _ in description.layers], stack.embedding.weight.device
    parent._modules["layers"], twin._modules[description.head_name] = nn.ModuleList(layers), _Recorder()
    ids = torch.tensor([[stack.embedding.num_embeddings // share for share in (2, 3)]], device=device)
    try:
        given: dict[str, Any] = {"input_ids": ids, "position_ids": torch.tensor([_POSITIONS], device=device)}
        if model.config.is_encoder_decoder:
            given = {f"decoder_{name}": value for name, value in given.items()} | {"encoder_outputs": (ids,)}
        logits = type(model).forward(twin, **given, use_cache=False, return_dict=True).logits
    except Exception as error:  # A model may ask anything of the modules that were left out.
        raise Unsupported(f"its stock forward fails on the probe of its description ({error!r:.200})") from error

    assert stack.final_norm is not None
    x, tables = nn.functional.embedding(ids, stack.embedding.weight) * stack.embedding_scale, angles(_POSITIONS)
    x = x + tables[0][0] if stack.adds_positions else x
    normed, cap = normalize(stack.final_norm, x) / stack.logit_divisor, stack.logit_softcap
    pairs = [(logits, (normed / cap).tanh() * cap if cap else normed)]
    for number, layer in enumerate(layers):
        seen, rotary = getattr(layer, "seen", (None, None))
        pairs.append((seen, x))
        if not stack.adds_positions:
            pairs += zip(
                rotary or (None, None), (each[None] for each in tables[stack.rotary_kind(number)]), strict=False
            )
    if stack.layer_inputs is not None:
        own_inputs = stack.layer_inputs(ids[0].tolist())[None].chunk(len(layers), -1)
        pairs += zip((getattr(layer, "own_input", None) for layer in layers), own_inputs, strict=True)
    if not all(_is_close(*pair) for pair in pairs):
        raise Unsupported("its description differs from its stock forward on a probe")
    return x, tables
