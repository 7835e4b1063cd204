"""Finds the small linears whose rounding would cost much accuracy and save next to no memory."""

from torch import nn

from ..transformers_internals import is_experts

_GATE_NAMES = ("gate", "shared_expert_gate")
_DELTA_NET_NAMES = ("in_proj_a", "in_proj_b", "in_proj_ba")


def _is_mixture(module: nn.Module) -> bool:
    has_experts = any(name == "experts" or is_experts(child) for name, child in module.named_children())
    return has_experts or type(module).__name__.lower().endswith(("moe", "moa"))


def sensitive_modules(model: nn.Module) -> dict[nn.Module, str]:
    """Maps each such module to the reason for keeping it float."""
    found: dict[nn.Module, str] = {}
    for parent in model.modules():
        for name, child in parent.named_children():
            if name in _DELTA_NET_NAMES:
                found[child] = "it sets a gated delta net's decay or step"
            elif (name in _GATE_NAMES or "router" in name.split("_")) and _is_mixture(parent):
                found.update(dict.fromkeys(child.modules(), "it scores the experts"))
    return found
