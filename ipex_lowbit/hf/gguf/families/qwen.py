"""Qwen2 and Qwen3, their mixtures of experts, and the language models of Qwen-VL."""

from dataclasses import replace
from typing import Any

from ..keys import Keys, Settings, expert_counts
from ..metadata import ANY
from ..rope import check_sections
from .base import Family, Stored, Table
from .llama import TENSORS, attention, mixture, mlp

MIXTURE: dict[str, str | Stored] = {
    **mixture(),
    "mlp.shared_expert_gate": Stored(("ffn_gate_inp_shexp",), unit_axis=0),
    **{f"mlp.shared_expert.{each}_proj": f"ffn_{each}_shexp" for each in ("gate", "up", "down")},
}


def experts(keys: Keys, *, shared: bool) -> Settings:
    count, used = expert_counts(keys)
    settings = {
        "num_experts": count,
        "num_experts_per_tok": used,
        "moe_intermediate_size": keys.uniform("expert_feed_forward_length"),
    }
    if shared:
        settings["shared_expert_intermediate_size"] = keys.integer("expert_shared_feed_forward_length")
    return settings


def dense_layers(keys: Keys) -> Settings:
    """Describes the layers of a mixture that have a plain MLP. Only their tensors tell which they are."""
    return mlp(keys) | {"mlp_only_layers": [n for n in range(keys.layers) if keys.has_tensor(n, "ffn_down.weight")]}


def _tensors(config: Any) -> Table:
    return TENSORS | MIXTURE


def _dense(model_type: str) -> Family:
    return Family(lambda keys: attention(keys) | mlp(keys) | {"model_type": model_type}, _tensors)


def _mixture(model_type: str, *, shared: bool, renormalised: bool) -> Family:
    """No key says whether the chosen experts' weights are renormalised, so llama.cpp goes by the architecture."""

    def settings(keys: Keys) -> Settings:
        fixed = {"model_type": model_type, "norm_topk_prob": renormalised}
        return attention(keys) | dense_layers(keys) | experts(keys, shared=shared) | fixed

    return Family(settings, _tensors)


def _without_tower(family: Family) -> Family:
    """On text alone, a Qwen-VL model computes what the plain family does."""

    def settings(keys: Keys) -> Settings:
        check_sections(keys)
        return family.settings(keys)

    return replace(family, settings=settings, neutral={"n_deepstack_layers": ANY})


QWEN2, QWEN3 = _dense("qwen2"), _dense("qwen3")
QWEN2_MOE = _mixture("qwen2_moe", shared=True, renormalised=False)
QWEN3_MOE = _mixture("qwen3_moe", shared=False, renormalised=True)
QWEN2_VL, QWEN3_VL, QWEN3_VL_MOE = map(_without_tower, (QWEN2, QWEN3, QWEN3_MOE))
