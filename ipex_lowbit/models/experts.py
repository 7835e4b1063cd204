"""What the mixtures of experts have in common."""

from typing import Any

from ..errors import Unsupported
from ..spec import ClampedSwiGLU, Dense, Experts, Norm, Router, Sublayer
from .llama import gated_mlp


def router_of(module: Any, **differences: Any) -> Router:
    """A module that holds the scoring matrix itself."""
    return Router(Dense(module.weight, getattr(module, "bias", None)), module.top_k, **differences)


def experts_of(module: Any, router: Router, clamp: ClampedSwiGLU | None = None) -> Experts:
    """A module of transformers' experts interface."""
    if module._is_expert_parallel:
        raise Unsupported("its experts are spread over several processes")
    up = "gate_up_proj" if module.has_gate else "up_proj"
    biases = (getattr(module, f"{name}_bias") if module.has_bias else None for name in (up, "down_proj"))
    gate: Any = None if not module.has_gate else "packed" if module.is_concatenated else "interleaved"
    return Experts(
        router, getattr(module, up), module.down_proj, clamp or module.act_fn, gate, module.is_transposed, *biases
    )


def qwen_feed_forward(layer: Any) -> list[Sublayer[Any]]:
    """An MLP; or experts, and perhaps beside them a shared one with a gate of its own."""
    norm, block = Norm.of(layer.post_attention_layernorm), layer.mlp
    if not hasattr(block, "experts"):
        return [Sublayer(norm, gated_mlp(block))]
    router = router_of(block.gate, renormalizes=getattr(block.gate, "norm_topk_prob", True))
    sublayers: list[Sublayer[Any]] = [Sublayer(norm, experts_of(block.experts, router))]
    if hasattr(block, "shared_expert"):
        shared = gated_mlp(block.shared_expert, output_gate=block.shared_expert_gate)
        sublayers.append(Sublayer(norm, shared, shares_input=True))
    return sublayers
