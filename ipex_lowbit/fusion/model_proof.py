"""Proves what a description says of a language model outside its layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.torch.ops import normalize
from ..errors import Unsupported
from ..models.decoders import LanguageModel
from ..spec import Stack
from .proof import bare_copy

_POSITIONS = [2, 3]


class _Recorder(nn.Module):
    """Stands in for a layer or the head, and passes its input on."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.seen = x, kwargs.get("position_embeddings")
        return x


def _is_close(got: Any, expected: Tensor) -> bool:
    if not isinstance(got, Tensor) or got.shape != expected.shape:
        return False
    bound = max(1e-4, 4 * torch.finfo(expected.dtype).eps) * expected.float().abs().max()
    return bool((got.float() - expected.float()).abs().max() <= bound)


@torch.no_grad()
def prove_language_model(
    model: nn.Module, description: LanguageModel, stack: Stack, angles: Callable[[list[int]], Any]
) -> tuple[Tensor, Any]:
    """Runs the stock forward with its layers and its head left out. Returns the probe's hidden states and angles."""
    twin = parent = bare_copy(model)
    for name in description.decoder_name.split("."):
        parent._modules[name] = bare_copy(parent._modules[name])
        parent = parent._modules[name]
    layers, device = [_Recorder() for _ in description.layers], stack.embedding.weight.device
    parent._modules["layers"], twin._modules["lm_head"] = nn.ModuleList(layers), _Recorder()
    ids = torch.tensor([[stack.embedding.num_embeddings // share for share in (2, 3)]], device=device)
    try:
        positions = torch.tensor([_POSITIONS], device=device)
        logits = (
            type(model).forward(twin, input_ids=ids, position_ids=positions, use_cache=False, return_dict=True).logits
        )
    except Exception as error:  # A model may ask anything of the modules that were left out.
        raise Unsupported(f"its stock forward fails on the probe of its description ({error!r:.200})") from error

    assert stack.final_norm is not None
    x, tables = nn.functional.embedding(ids, stack.embedding.weight) * stack.embedding_scale, angles(_POSITIONS)
    normed, cap = normalize(stack.final_norm, x), stack.logit_softcap
    pairs = [(logits, (normed / cap).tanh() * cap if cap else normed)]
    for number, layer in enumerate(layers):
        seen, rotary = getattr(layer, "seen", (None, None))
        pairs.append((seen, x))
        pairs += zip(rotary or (None, None), (each[None] for each in tables[stack.rotary_kind(number)]), strict=False)
    if not all(_is_close(*pair) for pair in pairs):
        raise Unsupported("its description differs from its stock forward on a probe")
    return x, tables
