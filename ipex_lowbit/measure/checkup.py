"""Models with random weights, which put a device's fast paths through their self-tests and time it with no download."""

import statistics
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from ..backends.xpu.linear import layout_for
from ..formats import FORMATS
from ..optimize import optimize_model
from ..quantize.small_models import no_accuracy_warning
from ..report import explain
from ..state.codecs import CODECS
from .speed import decode_rate, prefill_rate

_SMALL = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 64}
_SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}
_HYBRID = {
    **{"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1},
    **{"linear_num_value_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32, "num_experts": 4},
    **{"num_experts_per_tok": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
}
_TIMED = {"vocab_size": 8192, "hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 8}
_TIMED |= {"num_attention_heads": 16, "num_key_value_heads": 4}
_PROMPT_TOKENS, _NEW_TOKENS, _ROUNDS = 256, 32, 3


def _model(kind: str, sizes: dict[str, Any], device: torch.device, dtype: torch.dtype, **options: Any) -> Any:
    config = transformers.AutoConfig.for_model(kind, **sizes, pad_token_id=0)
    with no_accuracy_warning():
        return optimize_model(transformers.AutoModelForCausalLM.from_config(config).eval(), **options).to(device, dtype)


def run_gpu_paths(device: torch.device) -> None:
    """Leaves a verdict on each weight format, each cache format, each kind of op, and the graph."""
    for format in FORMATS.values():
        layout_for(format, torch.float16, device)
    for name in CODECS:
        prefill_rate(_model("llama", _SMALL, device, torch.float16, kv_cache=name), 1)
    for kind, sizes, dtype in (("llama", _SMALL, torch.float16), ("qwen3_next", _SMALL | _HYBRID, torch.bfloat16)):
        model = _model(kind, sizes, device, dtype)
        prefill_rate(model, 9)
        decode_rate(model, 3)


def benchmark(device: torch.device) -> Iterator[tuple[str, str]]:
    dtype = torch.float32 if device.type == "cpu" else torch.float16
    model = _model("llama", _TIMED, device, dtype)
    yield "model", f"a llama of {model.num_parameters() / 1e6:.0f}M random weights in sym_int4, {dtype}"
    for name, rate, tokens in (("prefill", prefill_rate, _PROMPT_TOKENS), ("decode", decode_rate, _NEW_TOKENS)):
        _, *rates = (rate(model, tokens) for _ in range(1 + _ROUNDS))
        yield name, f"{statistics.median(rates):.1f} tokens/s, the median of {_ROUNDS} runs of {tokens} tokens"
    for line in str(explain(model)).splitlines():
        yield "explain", " ".join(line.split())
