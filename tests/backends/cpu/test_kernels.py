"""The native kernels of every instruction set against float64, on seeded shapes."""

import copy
from functools import partial

import pytest
import tiny
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from rounding import assert_rows_encode
from scipy.linalg import hadamard
from torch import nn

from ipex_lowbit import dequantize, optimize_model
from ipex_lowbit.backends import cpu
from ipex_lowbit.formats import FORMATS, Codes, KQuantFormat
from ipex_lowbit.formats.k_quants import SuperCodes
from ipex_lowbit.formats.matrix import Operand, PackedMatrix
from ipex_lowbit.state.codecs import CODECS

DTYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])
SIZES = st.sampled_from([1, 2, 15, 16, 17, 31, 32, 33, 64, 97, 100, 193, 290])
TOKENS = st.sampled_from([0, 1, 2, 3, 4, 5, 6, 7, 8, 13, 23, 24, 25, 271])
UNROUNDED = ("fp16", "bf16", "fp8_e4m3", "fp8_e5m2")


ROTATED = ("rot4", "rot3")


def packed_linear(cols, rows, biased, name):
    data = [torch.randn(9, cols) * torch.logspace(-1, 1, cols)] if name in ROTATED else None
    return optimize_model(nn.Linear(cols, rows, biased), name, calibration=data)


def as_the_kernel_rounds(x, name):
    if name in UNROUNDED:
        return x.double()
    cols = x.shape[-1]
    blocks = (
        x.float()[:, None] if name == "w8a8" else nn.functional.pad(x.float(), (0, -cols % 32)).unflatten(1, (-1, 32))
    )
    scales = blocks.abs().amax(-1, keepdim=True) * (1 / 127)
    return ((blocks * (1 / scales)).nan_to_num().round().double() * scales).flatten(1)[:, :cols]


def as_the_kernel_reads(linear):
    """It holds NF4's code book as bytes, within 0.4% of the largest value."""
    if linear.format_name != "nf4":
        return linear.dequantized()
    format, rows, cols = linear.format, linear.out_features, linear.in_features
    book, (codes, scales, _) = (
        (format.codebook * 112.048).round() / 112.048,
        format.unpack(format.panels(linear.packed(), cols)),
    )
    assert (book - format.codebook).abs().max() < 0.004
    return (book[codes.long()] * scales[..., None]).flatten(1)[:rows, :cols]


def assert_product(y, x, weights, bias, play=0):
    """Each output is a float32 sum of its terms, rounded once to the output's dtype."""
    expected = x @ weights.double().T + (0 if bias is None else bias.double())
    terms = x.abs().sum(-1, keepdim=True) * weights.abs().amax(-1) + (0 if bias is None else bias.abs())
    assert y.shape == expected.shape
    assert ((y - expected).abs() <= 2e-6 * terms + torch.finfo(y.dtype).eps * expected.abs() + 1e-7 + play).all()


@pytest.mark.parametrize("name", [name for name in FORMATS if name not in ROTATED])
@given(rows=SIZES, cols=SIZES, tokens=TOKENS, dtype=DTYPES, biased=st.booleans(), strided=st.booleans())
def test_linear(level, name, rows, cols, tokens, dtype, biased, strided):
    torch.manual_seed(rows + cols)
    linear = optimize_model(nn.Linear(cols, rows, biased), name).to(dtype)
    x = (torch.randn(tokens, 2 * cols) * torch.logspace(-2, 2, tokens)[:, None]).to(dtype)
    x = x[:, ::2] if strided else x[:, :cols].clone()
    x[2:3] = 0
    assert_product(linear(x), as_the_kernel_rounds(x, name), as_the_kernel_reads(linear), linear.bias)


@pytest.mark.parametrize("name", ROTATED)
@given(rows=SIZES, cols=SIZES, tokens=TOKENS, dtype=DTYPES, biased=st.booleans())
def test_rotated_linear(level, name, rows, cols, tokens, dtype, biased):
    """scipy's Hadamard matrix turns the inputs. One that lands within float32's error of a tie may round either way."""
    torch.manual_seed(rows + cols)
    linear, turn = packed_linear(cols, rows, biased, name).to(dtype), torch.tensor(hadamard(32) / 32**0.5)
    x = (torch.randn(tokens, cols) * torch.logspace(-2, 2, tokens)[:, None]).to(dtype)
    x[2:3] = 0
    blocks = nn.functional.pad(x.double() * linear.input_scale, (0, -cols % 32)).unflatten(1, (-1, 32)) @ turn
    halves = blocks.abs().unflatten(2, (8, 2, 2)).sum((2, 4))
    steps = torch.maximum(blocks.abs().amax(2) / 127, halves.amax(2) / 1015)[..., None]
    exact = (blocks / steps).nan_to_num()
    codes, scales, _ = linear.format.unpack(linear.format.panels(linear.packed(), cols))
    weights = (linear.format.values(codes).double() * scales[..., None]).flatten(1)[:rows]
    ties = ((exact % 1 - 0.5).abs() < 1e-4) * steps
    assert_product(
        linear(x), (exact.round() * steps).flatten(1), weights, linear.bias, ties.flatten(1) @ weights.abs().T
    )


@pytest.mark.parametrize("name", ROTATED)
@pytest.mark.parametrize("tokens", [1, 4, 30])
def test_extreme_rotated_codes_do_not_overflow(level, name, tokens):
    """One input in each block turns into 32 of one size, which the kernel rounds to 63. Its place sets their signs."""
    format, linear = FORMATS[name], packed_linear(256, 16, False, name)
    codes = torch.tensor([0, 2**format.code_bits - 1], dtype=torch.uint8).repeat(8)[:, None, None].repeat(1, 8, 32)
    codes[2:4, :, 2::4] = codes[2:4, :, 3::4] = codes[:2, :1, :1].flip(0)
    linear.packed().copy_(format.from_panels(format.pack(Codes(codes, torch.ones(16, 8).half())), 16, 256))
    for place, sign in ((0, 1), (0, -1), (2, 1), (2, -1)):
        x = (torch.arange(256) % 32 == place).float().expand(tokens, -1) * sign
        torch.testing.assert_close(linear(x), x @ linear.dequantized().T * 63 / (1015 / 16), rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("name", ["sym_int4", "asym_int4", "sym_int8", "fp8_e4m3"])
@settings(max_examples=8)
@given(rows=SIZES, cols=SIZES, tokens=TOKENS, dtype=DTYPES)
def test_inputs_in_another_order(level, name, rows, cols, tokens, dtype):
    plain, order = optimize_model(nn.Linear(cols, rows), name).matrix, torch.randperm(cols)
    matrix = PackedMatrix(plain.format, cols, plain.packed(), {"input_order": order.int()})
    x = torch.randn(tokens, cols).to(dtype)
    assert torch.equal(matrix.dequantized()[:, order], plain.dequantized())
    assert torch.equal(cpu.linear(Operand(matrix), x), cpu.linear(Operand(plain), x[:, order]))


@given(rows=SIZES, cols=SIZES, tokens=TOKENS, dtype=DTYPES)
def test_dense_linear(level, rows, cols, tokens, dtype):
    weights, bias, x = torch.randn(rows, cols).to(dtype), torch.randn(rows).to(dtype), torch.randn(tokens, cols)
    assert_product(cpu.dense_linear(weights, bias, x), x.double(), weights, bias)


@pytest.mark.parametrize("name", [name for name in FORMATS if name not in (*UNROUNDED, *ROTATED)])
@pytest.mark.parametrize("tokens", [1, 4, 30])
def test_extreme_codes_do_not_saturate(level, name, tokens):
    format, linear = FORMATS[name], optimize_model(nn.Linear(256, 16, False), name)
    if isinstance(format, KQuantFormat):
        codes = torch.tensor([0, 2**format.code_bits - 1], dtype=torch.uint8).repeat(8)
        rest = torch.full((16, 8, 2), 0x7F, dtype=torch.uint8), torch.ones(16, 1, 1 + format.has_minimum).half()
        panels = format.pack(SuperCodes(codes[:, None, None].expand(16, 8, 32), *rest))
    else:
        ends = format.codebook.nan_to_num().aminmax()
        codes = torch.stack([(format.codebook == end).nonzero()[0, 0] for end in ends]).repeat(8).to(torch.uint8)
        scales = torch.ones(16, 1) if name == "w8a8" else torch.ones(16, 8).half()
        panels = format.pack(
            Codes(codes[:, None, None].expand(16, 8, 32), scales, scales if format.has_minimum else None)
        )
    linear.packed().copy_(format.from_panels(panels, 16, 256))
    for sign in (1, -1):
        x = torch.full((tokens, 256), 127.0 * sign)
        assert_product(linear(x), x.double(), as_the_kernel_reads(linear), None)


@pytest.mark.parametrize("name", FORMATS)
def test_a_token_depends_on_neither_its_neighbours_nor_the_threads(level, name):
    linear, x, threads = packed_linear(100, 70, True, name), torch.randn(40, 100), torch.get_num_threads()
    x[7, 3], x[8, 99] = torch.nan, torch.inf
    whole = linear(x)
    assert not whole[7:9].isfinite().any()
    try:
        for count in (1, 3, 67):
            torch.set_num_threads(count)
            for size in range(1, 10):  # Every height of tile.
                torch.testing.assert_close(
                    torch.cat([linear(part) for part in x.split(size)]), whole, rtol=0, atol=0, equal_nan=True
                )
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("name", [name for name, format in FORMATS.items() if not format.scales_inputs])
@settings(max_examples=8)
@given(rows=SIZES, cols=SIZES, tokens=TOKENS, dtype=DTYPES)
def test_embedding(level, name, rows, cols, tokens, dtype):
    table, ids = optimize_model(nn.Embedding(rows, cols), name).to(dtype), torch.randint(rows, (2, tokens)).T
    assert torch.equal(table(ids), table.dequantized()[ids].to(dtype))


def layer_pair(heads, group, head_dim, kv_cache, outliers, **options):
    config = transformers.Gemma2Config(**tiny.GEMMA | {"head_dim": head_dim} | options)
    config.num_attention_heads, config.num_key_value_heads = heads * group, heads
    config._attn_implementation = "eager"
    layer = tiny.stir(transformers.models.gemma2.modeling_gemma2.Gemma2DecoderLayer(config, 1))
    layer.self_attn.k_proj.weight[:outliers] *= 20
    return optimize_model(layer, "fp16", kv_cache=kv_cache), dequantize(layer).double()


@settings(max_examples=40)
@given(
    heads=st.integers(1, 3),
    group=st.sampled_from([1, 2, 3, 5]),
    head_dim=st.sampled_from([2, 16, 24, 72, 80, 128]),
    past=st.sampled_from([0, 1, 47, 256, 300]),
    tokens=st.sampled_from([1, 2, 16, 17, 49, 65, 141]),
    masking=st.sampled_from(["causal", "padded", "per head", "additive"]),
    softcap=st.sampled_from([None, 1.5]),
    kv_cache=st.sampled_from(list(CODECS)),
    outliers=st.sampled_from([0, 1, 9]),
)
def test_layer(level, heads, group, head_dim, past, tokens, masking, softcap, kv_cache, outliers):
    """The reference attends to the very keys and values that the kernel stored, so every cache format is exact here."""
    torch.manual_seed(tokens)
    layer, reference = layer_pair(heads, group, head_dim, kv_cache, outliers, attn_logit_softcapping=softcap)
    x, angles, keys = (
        torch.randn(2, past + tokens, 72),
        torch.randn(2, past + tokens, head_dim // 2).repeat(1, 1, 2),
        past + tokens,
    )
    visible = torch.ones(2, heads * group if masking == "per head" else 1, tokens, keys, dtype=torch.bool).tril(past)
    if masking != "causal":
        visible[1, :, :, : keys // 3] = False
        visible &= torch.rand(visible.shape) < (1 if masking == "padded" else 0.6)
    visible[0, :, :, 0] = True
    additive = torch.where(
        visible, torch.randn(visible.shape) * (masking == "additive"), torch.finfo(torch.float32).min
    )
    cache, rotary = transformers.DynamicCache(), torch.stack([angles.cos(), angles.sin()])
    if past:
        layer(x[:, :past], tuple(rotary[:, :, :past]), cache=cache)
    mask = {"causal": None, "additive": additive}.get(masking, visible)
    y = layer(x[:, past:], tuple(rotary[:, :, past:]), mask, cache=cache)

    class Stored:
        def update(self, new_keys, new_values, *args, **kwargs):
            held = cache.layers[1]
            noise = {"fp32": 1e-5, "fp16": 5e-4, "bf16": 4e-3, "sym_int8": 0.01, "fp8_e4m3": 0.04, "sym_int4": 0.12}[
                kv_cache
            ]
            assert (
                tiny.error(held.keys[:, :, past:], new_keys) < noise
                and tiny.error(held.values[:, :, past:], new_values) < noise
            )
            assert_rows_encode(held.codec, held.encoded()[0][:, :, past:], new_keys, held.outliers, 1e-5)
            assert_rows_encode(held.codec, held.encoded()[1][:, :, past:], new_values, None, 1e-5)
            return held.keys.double(), held.values.double()

    expected = reference(x[:, past:].double(), tuple(rotary[:, :, past:].double()), additive.double(), cache=Stored())
    attends = visible.any(-1).all(1)
    assert y.isfinite().all() and tiny.error(y[attends], expected[attends]) < 1e-5
    tiny.assert_fused(layer, level)


@pytest.mark.parametrize(
    "family",
    [
        *("phi-qk-norm", "phi3", "mllama", "internvl-rms", "siglip2", "qwen2"),
        *("gpt-oss", "qwen3-next", "lfm2-biased", "gemma4", "gemma4-moe", "modernbert"),
    ],
)
def test_whole_models(level, family):
    model, stock = tiny.exact(family)
    assert tiny.error(tiny.result(model, tiny.inputs(family)), tiny.result(stock, tiny.inputs(family))) < 2e-5
    tiny.assert_fused(model, level)


def is_near_a_tie(x, name):
    """For each token, whether float error could tip one of its int8 codes."""
    x = x.double()
    blocks = x[..., None, :] if name == "w8a8" else nn.functional.pad(x, (0, -x.shape[-1] % 32)).unflatten(-1, (-1, 32))
    scaled = blocks / blocks.abs().amax(-1, keepdim=True) * 127
    return ((scaled % 1 - 0.5).abs() < 127 * 1e-6).flatten(-2).any(-1)


@pytest.mark.parametrize("name", ["sym_int4", "asym_int5", "w8a8"])
@pytest.mark.parametrize("family", ["llama-biased", "phi", "phi3"])
def test_a_layer_rounds_as_its_linears_do(level, family, name):
    overrides = {"k_proj" if family != "phi3" else "o_proj": "sym_int8"}
    fused = optimize_model(tiny.build(family, num_hidden_layers=1), name, kv_cache="fp32", overrides=overrides)
    apart, given = optimize_model(copy.deepcopy(fused), name, optimize_llm=False), tiny.text(20, 15, padded=False)
    tipped = torch.zeros(20, 15, dtype=torch.bool)

    def note_ties(linear, inputs, reaches_later_tokens):
        near = is_near_a_tie(inputs[0], linear.format_name)
        tipped.logical_or_(near.cummax(1).values if reaches_later_tokens else near)

    for path, linear in apart.model.named_modules():
        if isinstance(linear, nn.Linear):
            linear.register_forward_pre_hook(
                partial(note_ties, reaches_later_tokens=path.endswith(("k_proj", "v_proj")))
            )
    got, expected = (each.model(**given).last_hidden_state for each in (fused, apart))
    errors = (got - expected).abs().amax(-1) / expected.abs().amax(-1)
    # A tipped code is one step of 127 in one input, and it may tip others after it.
    assert (~tipped).sum() > 150 and errors[~tipped].max() < 1e-5 and errors.max() < 4 / 127
    tiny.assert_fused(fused, level)


@pytest.mark.parametrize("family", ["mistral", "qwen3.5", "lfm2", "gemma4"])
def test_long_call_in_chunks(level, family):
    model, stock = tiny.exact(family)
    given = tiny.text(2, 331)
    assert tiny.error(tiny.result(model, given), tiny.result(stock, given)) < 2e-5


@pytest.mark.parametrize("name", ["sym_int4", "nf4", "w8a8", "fp16"])
@pytest.mark.parametrize(("family", "inner"), [("llama-biased", 230), ("phi", 200), ("phi3", 208), ("phi3", 200)])
def test_one_token_gives_the_bits_of_several(level, family, inner, name):
    """One token takes a path of its own through the MLP, on whole strips and on those that are left over."""
    model = optimize_model(tiny.build(family, num_hidden_layers=1, intermediate_size=inner), name).model
    ids, cache = tiny.text(1, 3)["input_ids"], transformers.DynamicCache()
    alone = [model(token, cache=cache).last_hidden_state for token in ids.split(1, 1)]
    assert torch.equal(torch.cat(alone, 1), model(ids).last_hidden_state)
    tiny.assert_fused(model, level)


@pytest.mark.parametrize("name", ["sym_int4", "asym_int5", "fp8_e4m3", None])
def test_a_tokens_experts_depend_on_neither_its_neighbours_nor_the_threads(level, name):
    """So many tokens take several chunks, and give each expert several groups of them."""
    model = optimize_model(tiny.build("granite-moe", num_hidden_layers=1, intermediate_size=104), name).model
    x, threads = torch.randn(2200, 1, 72), torch.get_num_threads()
    whole = model(inputs_embeds=x, use_cache=False).last_hidden_state
    errors = (whole - dequantize(model)(inputs_embeds=x).last_hidden_state).norm(dim=-1) / whole.norm(dim=-1)
    # Rounded activations may tip a router's near tie. The comparison of bits below covers those tokens.
    assert errors.max() < 1e-5 if name in (None, *UNROUNDED) else errors.quantile(0.98) < 0.02
    try:
        for count, rows in ((1, slice(2190, 2200)), (3, slice(7, 8)), (5, slice(1000, 1300))):
            torch.set_num_threads(count)
            assert torch.equal(model(inputs_embeds=x[rows], use_cache=False).last_hidden_state, whole[rows])
    finally:
        torch.set_num_threads(threads)
    tiny.assert_fused(model, level)


def test_a_token_that_is_not_finite_spoils_no_other(level):
    model, x = optimize_model(tiny.build("gpt-oss")).model, torch.randn(9, 1, 72)
    expected, x[4] = model(inputs_embeds=x).last_hidden_state, torch.nan
    got, others = model(inputs_embeds=x).last_hidden_state, torch.arange(9) != 4
    assert got[4].isnan().all() and model(inputs_embeds=x[4:5]).last_hidden_state.isnan().all()
    assert torch.equal(got[others], expected[others])
