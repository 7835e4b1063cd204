"""For an emulated CPU that traps AVX2: the portable kernels must be chosen, and run a whole model."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from ipex_lowbit import dequantize, explain, optimize_model

config = LlamaConfig(vocab_size=100, hidden_size=64, intermediate_size=96, num_hidden_layers=1, num_attention_heads=2)
model, ids = optimize_model(LlamaForCausalLM(config).eval(), kv_cache="sym_int8"), torch.arange(30)[None]
output, expected = model(ids[:, :-1]), dequantize(model)(ids).logits
logits, report = torch.cat([output.logits, model(ids[:, -1:], cache=output.cache).logits], 1), explain(model)
assert (report.backend, report.fused_blocks, report.fallback_calls) == ("cpu-portable", 1, 0), report
assert (logits - expected).norm() < 0.02 * expected.norm()
assert (logits - expected).abs().max() < 0.04 * expected.abs().max()
print(report.backend, "agrees with the dequantized model")
