"""A step's threads meet seldom, and any number of them get even shares and the same result."""

import pytest
import tiny
import torch
import transformers

from ipex_lowbit import optimize_model
from ipex_lowbit.measure.stages import Stage, busy_share, stages_of

ONE_LAYER = {"num_hidden_layers": 1, "vocab_size": 3072, "bos_token_id": 1, "eos_token_id": 2}


def at_real_widths(config):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for each in (*model.to_empty(device="cpu").parameters(), *model.buffers()):
        each.data.fill_(0.01)
    return optimize_model(model, "sym_int8")


@pytest.mark.parametrize(("family", "each_layer"), [("llama-biased", 5), ("gemma2", 5), ("granite-moe", 6)])
@pytest.mark.parametrize("depth", [0, 600])
def test_the_stages_of_a_token(family, each_layer, depth):
    model = optimize_model(tiny.build(family, num_hidden_layers=2))
    assert len(stages_of(model, 64, depth=depth)) == 1 + 2 * each_layer + 1


def test_a_small_batch_has_the_stages_of_one_token():
    assert len(stages_of(optimize_model(tiny.build("llama-biased", num_hidden_layers=2)), 64, batch=4)) == 12


@pytest.mark.parametrize(("width", "inner", "kv_heads"), [(2048, 8192, 16), (3072, 8192, 8), (896, 4864, 1)])
def test_matmuls_go_round_64_threads(width, inner, kv_heads):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": width // 128}
    model = at_real_widths(transformers.LlamaConfig(num_key_value_heads=kv_heads, **sizes, **ONE_LAYER))
    _, _, _, _, _, _, head = stages = stages_of(model, 64)
    # A thread's least share is one panel of sixteen rows, or in an MLP two of each matrix.
    panels = [(width + 256 * kv_heads) // 16, width // 16, inner // 32, width // 16]
    assert [stages[at].tasks for at in (1, 3, 4, 5)] == panels and head.tasks == 3072 // 16
    prompt = stages_of(model, 64, tokens=192)
    assert len(prompt) == 11 and min(prompt[at].busy_share(64) for at in (2, 6, 8, 9)) >= 0.84


def test_experts_go_round_64_threads():
    model = at_real_widths(transformers.Qwen3MoeConfig(head_dim=128, num_experts=16, **ONE_LAYER))
    router, up, down = stages_of(model, 64)[4:7]
    assert router.tasks == 16 // 4 and min(up.busy_share(64), down.busy_share(64)) == 1


@pytest.mark.parametrize("family", ["llama-biased", "phi3", "gpt-oss", "qwen3.5", "gemma4"])
@pytest.mark.parametrize("low_bit", ["sym_int4", None])
def test_the_logits_do_not_depend_on_the_threads(family, low_bit):
    """The text is long enough for two splits of keys, which whichever thread is last joins."""
    model, ids, usual = (
        optimize_model(tiny.build(family), low_bit),
        tiny.text(2, 270, padded=False),
        torch.get_num_threads(),
    )

    def logits(threads, rows):
        torch.set_num_threads(threads)
        options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(ids["input_ids"][:rows], **options).logits)

    try:
        for rows in (1, 2):
            assert torch.equal(logits(1, rows), logits(64, rows))
    finally:
        torch.set_num_threads(usual)


def test_the_busy_share():
    assert busy_share([Stage(tasks=3, seconds=3, serial_seconds=1)], threads=2) == 4 / (2 * 3)
