"""What a step costs the host: launches, syncs and replays, as the simulated device counts them."""

import peft
import pytest
import tiny
import torch
import transformers
from tiny import assert_fused, greedy, on
from torch import nn

from ipex_lowbit import optimize_model
from ipex_lowbit.formats import FORMATS
from ipex_lowbit.state.codecs import CODECS

ONEDNN, SDPA = "_weight_int4pack_mm_with_scales_and_zeros", "scaled_dot_product_attention"
SIZES = {"hidden_size": 192, "intermediate_size": 128, "head_dim": 32}  # Whole blocks, as in real models.


def build(family, low_bit="sym_int4", layers=None, **options):
    changes = SIZES | ({} if layers is None else {"num_hidden_layers": layers})
    if layers and "layer_types" in tiny.FAMILIES[family].keywords:
        changes["layer_types"] = ["sliding_attention", "full_attention"] * (layers // 2)
    if str(low_bit).startswith("rot"):
        options["calibration"] = [tiny.text(1, 8)]
    return optimize_model(tiny.build(family, **changes), low_bit, **options)


def per_token(model, counts, batch=1, prompt=9):
    """What one more token of generate() costs, once a graph has had its trial."""
    given, totals = on("xpu", tiny.text(batch, prompt)), []
    for tokens in (5, 2, 3):
        counts.clear()
        greedy(model, given, tokens, min_new_tokens=0, eos_token_id=None)
        totals.append(counts.copy())
    return totals[2] - totals[1]


def per_layer(counts, family, low_bit, dtype, batch=1, prompt=9, **options):
    models = [build(family, low_bit, layers, **options) for layers in (2, 4)]
    few, more = (per_token(each.to("xpu", dtype), counts, batch, prompt) for each in models)
    assert_fused(models[1], "xpu")
    assert more["syncs"] == 1
    return {name: count / 2 for name, count in (more - few).items()}


@pytest.fixture
def no_graphs(monkeypatch):
    monkeypatch.setenv("IPEX_LOWBIT_GRAPH", "0")


@pytest.mark.parametrize("name", FORMATS)
def test_a_dense_layer_is_nine_launches_in_every_format(name, counter, no_graphs):
    counts = per_layer(counter, "llama", name, torch.bfloat16)
    matmul = {"sym_int4": ONEDNN, "asym_int4": "_int4_gemv", "w8a8": "_int8_gemv"}.get(name, "_gemv")
    assert counts["launches"] == 9 and counts[matmul] == 4


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("family", ["llama-biased", "qwen2", "qwen3", "gemma3", "phi-qk-norm", "granite"])
def test_biases_and_norms_cost_no_launch(family, dtype, counter, no_graphs):
    assert per_layer(counter, family, "sym_int4", dtype)["launches"] == 9


def test_a_plain_forward_adds_its_table_and_its_last_residual(counter):
    layer, cache = build("llama").half().to("xpu").model.layers[0], transformers.DynamicCache()
    x, rotary = tiny.pixels(1, 1, 192).half().to("xpu"), tuple(tiny.pixels(2, 1, 1, 32).half().to("xpu"))
    for _ in range(2):
        counter.clear()
        layer(x, position_embeddings=rotary, cache=cache)
    assert (counter["launches"], counter["syncs"]) == (11, 0)


@pytest.mark.parametrize("kv_cache", CODECS)
def test_nor_does_the_cache_or_a_ragged_batch(kv_cache, counter, no_graphs):
    assert per_layer(counter, "llama", "sym_int8", torch.float16, 12, 9, kv_cache=kv_cache)["launches"] == 9


@pytest.mark.parametrize("name", ["sym_int4", "asym_int4", "w8a8", "rot4"])
def test_nor_do_eight_sequences(name, counter, no_graphs):
    assert per_layer(counter, "llama", name, torch.float16, 8)["launches"] == 9


def test_nor_does_a_long_text(counter, no_graphs):
    assert per_layer(counter, "llama", "sym_int4", torch.float16, prompt=400)["launches"] == 9


@pytest.mark.parametrize("triton", ["with_triton", "without_triton"])
@pytest.mark.parametrize("name", ["sym_int4", "asym_int4", "sym_int8"])
def test_bfloat16_costs_what_float16_does(name, triton, counter, no_graphs, request):
    request.getfixturevalue(triton)
    half, brain = (per_token(build("llama", name).to("xpu", each), counter) for each in (torch.float16, torch.bfloat16))
    assert brain["launches"] == half["launches"] and brain[ONEDNN] == half[ONEDNN]


@pytest.mark.parametrize("triton", ["with_triton", "without_triton"])
def test_a_prompt_multiplies_eight_bits_once(triton, counter, request):
    request.getfixturevalue(triton)
    linear = optimize_model(nn.Linear(64, 32), "sym_int8").half().to("xpu")
    linear(torch.zeros(600, 64).half().to("xpu"))
    assert counter["mm"] + counter["linear"] == 1 and not counter[ONEDNN]


@pytest.mark.parametrize("family", tiny.DECODERS)
def test_a_token_is_one_replay_and_one_sync(family, counter):
    counts = per_token(optimize_model(tiny.build(family)).half().to("xpu"), counter, batch=2)
    assert counts["replays"] == 1 and not counts["_write_and_attend"]
    # Gemma 4's own modules first make each layer's input, and Phi-3's its angles, which depend on the text's length.
    assert family in ("gemma4", "phi3") or (counts["syncs"], counts["launches"]) == (1, 5)


@pytest.mark.parametrize("low_bit", ["sym_int4", "rot4"])
@pytest.mark.parametrize("tokens", [1, 40])
def test_experts_never_wait_for_the_host(tokens, low_bit, counter):
    layer = build("granite-moe", low_bit).half().to("xpu").model.layers[0]
    x, rotary = tiny.pixels(1, tokens, 192).half().to("xpu"), tuple(tiny.pixels(2, 1, tokens, 32).half().to("xpu"))
    for _ in range(2):
        counter.clear()
        layer(x, position_embeddings=rotary)
    assert counter["syncs"] == 0 and counter["_route"] == counter["_combine"] == 1


def test_an_adapter_is_inside_the_graph(counter):
    config = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    counts = per_token(peft.get_peft_model(build("llama").half(), config).eval().to("xpu"), counter)
    assert counts["replays"] == counts["syncs"] == 1 and counts["launches"] <= 5


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_an_encoders_launches_do_not_grow_with_its_batch(family, counter):
    model, totals = build(family).half().to("xpu"), []
    for batch in (6, 6, 18):
        counter.clear()
        model(**on("xpu", {name: value.flip(1) for name, value in tiny.text(batch, 73).items()}))
        totals.append(counter.copy())
    assert totals[1]["launches"] == totals[2]["launches"] and totals[2][SDPA] == 2
    assert_fused(model, "xpu")
