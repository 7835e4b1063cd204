"""Tiny mixtures of experts, one for each variant of transformers' experts interface."""

import torch
import transformers as tf

from ipex_lowbit import optimize_model

# Neither 40 nor 2 * 20 outputs fill whole panels, and neither 40 nor 20 inputs fill whole blocks.
SIZES = {"vocab_size": 50, "hidden_size": 40, "intermediate_size": 20, "num_hidden_layers": 2, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "bos_token_id": 1, "eos_token_id": 2}
ROUTING = {"num_local_experts": 5, "num_experts_per_tok": 2}
QWEN = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 24}
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16, "linear_key_head_dim": 8}
DELTA_NET |= {"linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
GEMMA = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 20, "head_dim": 16}
GEMMA |= {"vocab_size_per_layer_input": 50, "hidden_size_per_layer_input": 16, "global_head_dim": 16}
FAMILIES = {
    "mixtral": ROUTING,
    "granitemoe": ROUTING,
    "gpt_oss": ROUTING | {"head_dim": 16},
    "qwen2_moe": QWEN,
    "qwen3_next": QWEN | DELTA_NET,
    "gemma4_text": GEMMA,
    "hunyuan_v1_moe": {"num_experts": 5, "moe_topk": 2, "head_dim": 16},
    "jamba": {"num_experts": 5, "attn_layer_period": 1, "attn_layer_offset": 0, "use_mamba_kernels": False},
}
IDS = torch.arange(3, 21).view(2, 9)


def stir(model):
    """Draws every parameter so that it matters."""
    for name, parameter in model.named_parameters():
        if "bias" in name:
            parameter.data.normal_(0, 0.2)
        elif parameter.ndim == 1:
            parameter.data.uniform_(0.5, 1.5)
        else:
            parameter.data.normal_(0, 0.16)
    return model.eval().requires_grad_(False)


def build(family, **changes):
    torch.manual_seed(1)
    return stir(
        tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | changes))
    )


def packed(family, low_bit="sym_int4", **options):
    return optimize_model(build(family), low_bit, optimize_llm=False, **options)


def logits(model):
    with torch.no_grad():
        return model(IDS).logits


def worst(actual, expected):
    """Returns the largest error of an element, relative to the largest expected one."""
    return float((actual.float() - expected.float()).abs().max() / expected.abs().max())
