"""Each format against an independent decoder, through the native and the torch quantizer."""

import gguf
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import norm
from tiny import norm_error

from ipex_lowbit import backends
from ipex_lowbit.formats import FORMATS, BlockFormat
from ipex_lowbit.formats.gguf import SAME_VALUES, from_gguf_rows

BITS = {
    "sym_int4": 4.5,
    "asym_int4": 5,
    "sym_int5": 5.5,
    "asym_int5": 6,
    "sym_int8": 8.5,
    "nf4": 4.5,
    "fp4": 4.5,
    "fp6": 6.5,
}
BITS |= {"fp8_e4m3": 8.5, "fp8_e5m2": 8.5, "fp16": 16, "bf16": 16, "w8a8": 8 + 32 / 256}
BITS |= {
    "rot4": 4.25 + 32 / 256,
    "rot3": 3.25 + 32 / 256,
    "iq4_nl": 4.5,
    "mxfp4": 4.25,
    "q6_k": 6.5625,
    "q3_k": 3.5625,
    "q2_k": 2.625,
}
SEARCHED = [name for name, each in FORMATS.items() if isinstance(each, BlockFormat) and each.search]
SEARCHED = [name for name in SEARCHED if name not in ("sym_int8", "w8a8")]


def rounded(name, weights, importance=None):
    return FORMATS[name].dequantize(backends.quantize(FORMATS[name], weights, importance), weights.shape[1])


def through_gguf(kind, weights):
    stored = gguf.quantize(weights.numpy(), gguf.GGMLQuantizationType[kind])
    return torch.from_numpy(stored), torch.from_numpy(gguf.dequantize(stored, gguf.GGMLQuantizationType[kind]))


@pytest.mark.parametrize("name", FORMATS)
def test_bits_per_weight(name):
    assert backends.quantize(FORMATS[name], torch.randn(64, 256)).nbytes * 8 / (64 * 256) == BITS[name]
    assert FORMATS[name].bits_per_weight + FORMATS[name].panel_header * 8 / (16 * 256) == BITS[name]


@pytest.mark.parametrize("kind", SAME_VALUES)
def test_gguf_blocks_keep_their_values(kind):
    """Any bytes are a block, once its scales are finite. The gguf package decodes them."""
    format, number, cols = SAME_VALUES[kind], gguf.GGMLQuantizationType[kind], 768
    weights, size = gguf.GGML_QUANT_SIZES[number]
    blocks = torch.randint(256, (37, cols // weights, size), dtype=torch.uint8)
    factors = {"Q2_K": slice(-4, None), "Q3_K": slice(-2, None), "Q6_K": slice(-2, None)}
    if kind == "MXFP4":
        blocks[..., 0].clamp_(max=252)
    else:
        fields = blocks[..., factors.get(kind, slice(4 if format.has_minimum else 2))]
        fields.copy_((torch.randn(*fields.shape[:2], fields.shape[2] // 2) / 100).half().view(torch.uint8))
    expected = torch.from_numpy(gguf.dequantize(blocks.flatten(1).numpy(), number))
    packed = from_gguf_rows(kind, blocks.flatten(1), cols)
    values = format.dequantize(packed, cols)
    if kind in ("Q4_K", "Q5_K", "IQ4_XS"):
        peaks = expected.unflatten(1, (-1, 32)).abs().amax(2).repeat_interleave(32, 1)
        assert ((values - expected).abs() <= 2e-3 * peaks).all()
    else:
        assert torch.equal(values, expected)
    assert format.bits_per_weight <= 1.12 * 8 * size / weights


@pytest.mark.parametrize(
    ("name", "most"), [("q6_k", 0.018), ("q3_k", 0.16), ("q2_k", 0.3), ("mxfp4", 0.115), ("iq4_nl", 0.078)]
)
def test_the_formats_of_other_tools_round_floats_too(name, most):
    weights = torch.randn(40, 600) * torch.logspace(-2, 2, 40)[:, None]
    errors = (rounded(name, weights) - weights).norm(dim=1) / weights.norm(dim=1)
    assert errors.mean() < most and errors.max() < 1.2 * most


def test_sym_int8_rounds_as_q8_0(backend):
    weights = torch.randn(37, 96).bfloat16().float()
    assert torch.equal(rounded("sym_int8", weights), through_gguf("Q8_0", weights)[1])


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_1", "Q5_0", "Q5_1"])
def test_search_beats_plain_rounding(kind, backend):
    weights = torch.randn(64, 256)
    assert norm_error(rounded(SAME_VALUES[kind].name, weights), weights) < 0.98 * norm_error(
        through_gguf(kind, weights)[1], weights
    )


def test_code_books_are_the_published_ones():
    quantiles = [
        *-norm.ppf(torch.linspace(0.9677083, 0.5, 8)[:-1]),
        0,
        *norm.ppf(torch.linspace(0.9677083, 0.5, 9)[:-1])[::-1],
    ]
    torch.testing.assert_close(FORMATS["nf4"].codebook, torch.tensor(quantiles).float() / quantiles[-1])
    assert (FORMATS["fp4"].codebook * 2).tolist() == list(gguf.quants.MXFP4.kvalues)
    eighths = [*range(16), *range(16, 32, 2), *range(32, 64, 4)]
    assert (FORMATS["fp6"].codebook[1:] * 8).tolist() == [-each for each in eighths[:0:-1]] + eighths


@pytest.mark.parametrize(
    ("name", "dtype", "unit"), [("fp8_e4m3", torch.float8_e4m3fn, 256), ("fp8_e5m2", torch.float8_e5m2, 1)]
)
def test_fp8_codes_are_torchs(name, dtype, unit, level):
    format, weights = FORMATS[name], torch.randn(16, 64) * torch.logspace(-5, 0, 32).repeat(2)
    codes, scales, _ = format.unpack(format.panels(backends.quantize(format, weights), 64))
    scaled = (weights.view(16, 2, 32) * (1 / scales.float())[..., None]).clamp(-1.75, 1.75) * unit
    assert torch.equal(codes.view(dtype).float(), scaled.to(dtype).float())


def in_blocks(values):
    return F.pad(values.double(), (0, -values.shape[-1] % 32)).unflatten(-1, (-1, 32))


def searched(format, weights, importance):
    """The scale search in float64. It gives the weights' costs, the blocks' least errors and their clear winners."""
    search, w = format.search, in_blocks(weights)
    cost = (w.square() + w.square().mean(-1, keepdim=True)).sqrt() * in_blocks(importance)
    book = format.codebook[format.codebook.isfinite()].double().unique()
    low, high = w.aminmax(dim=-1, keepdim=True)
    x = (w - low) / (high - low) if format.has_minimum else w / torch.where(high < -low, low, high)
    size = (high - low if format.has_minimum else torch.maximum(high, -low)).square()[..., 0]

    def centred(values):
        return values - (cost * values).sum(-1, keepdim=True) / cost.sum(-1, keepdim=True) * format.has_minimum

    def refitted_error(q):
        slope = (cost * centred(q) * centred(x)).sum(-1, keepdim=True) / (cost * centred(q) ** 2).sum(-1, keepdim=True)
        return (cost * (centred(x) - slope * centred(q)) ** 2).sum(-1) * size

    certain, assured, possible = [], [], []
    for step in range(search.count):
        gain = search.peak * (search.first + step * search.step)
        scaled = x * gain + format.has_minimum * (search.peak - gain) / 2
        play = 1e-6 * (search.peak if format.has_minimum else scaled.abs())
        down, up = (book[torch.bucketize(scaled + each, (book[1:] + book[:-1]) / 2)] for each in (-play, play))
        tips, error = (down != up).sum(-1), refitted_error(down)
        certain.append(error.where(tips == 0, torch.inf))
        # Where a code can tip, only the error before the refit is the same either way. Two tips could give anything.
        assured.append(error.where(tips == 0, (cost * ((down - scaled) / gain) ** 2).sum(-1) * size))
        possible.append(torch.minimum(error, refitted_error(up)).where(tips < 2, 0))
    noise = 2e-6 * (cost * x.square()).sum(-1) * size  # Of float32 sums.
    best = torch.stack(certain).amin(0)
    return cost, torch.stack(assured).amin(0) + noise, (torch.stack(possible) <= best + noise).sum(0) == 1


def assert_searches_agree(format, weights, importance, native, reference):
    """Both reach the least error in every block, and differ only where candidates tie or a rounding can tip."""
    cost, least, clear = searched(format, weights, importance)
    rows, cols = weights.shape
    ours, theirs = (format.unpack(format.panels(each, cols)) for each in (native, reference))
    for codes, scales, minimums in (ours, theirs):
        values = format.values(codes[:rows]).double()
        scales, minimums = (0 * scales if each is None else each for each in (scales, minimums))
        scales, minimums = scales[:rows, :, None].double(), minimums[:rows, :, None].double()
        errors = (cost * (values * scales + minimums - in_blocks(weights)) ** 2).sum(-1)
        # The fit is a least-squares one, so rounding its scale and minimum to fp16 adds just the square of the shift.
        shift = (values.abs() * (scales.abs() + 2**-14) + minimums.abs() + 2**-14) * 2**-11
        assert (errors <= least + (cost * shift**2).sum(-1)).all()
    steps = (ours.scales.view(torch.int16).int() - theirs.scales.view(torch.int16))[:rows].abs()
    assert clear.sum() > 300 and steps[clear].max() <= 1
    same = ours.scales == theirs.scales
    if format.has_minimum:
        same &= ours.minimums == theirs.minimums
    assert torch.equal(*(format.values(each.codes[same]) for each in (ours, theirs)))


@pytest.mark.parametrize("name", [*SEARCHED, "sym_int8", "w8a8", "fp16", "bf16"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_native_quantizer_agrees_with_torch(name, dtype, level):
    rows, cols = 131, 420
    format, weights = FORMATS[name], (torch.randn(rows, cols) * torch.logspace(-2, 2, rows)[:, None]).to(dtype)
    weights[-2], weights[-1], importance = 0, 0.25, torch.rand(cols) + 0.1
    packed = backends.quantize(format, weights, importance), format.quantize(weights, importance)
    native, reference = (format.dequantize(each, cols) for each in packed)
    if name in SEARCHED:
        assert_searches_agree(format, weights[:-2], importance, *packed)
    else:
        assert torch.equal(native, reference)
    assert norm_error(native, weights) == pytest.approx(norm_error(reference, weights), rel=0.02)
    assert not native[-2].any() and native[-1].tolist() == pytest.approx([0.25] * cols, rel=2e-3)


@pytest.mark.parametrize("name", SEARCHED)
def test_each_weight_gets_its_nearest_code(name, level):
    format, weights = FORMATS[name], torch.randn(16, 64)
    matrix = format.unpack(format.panels(backends.quantize(format, weights), 64))
    minimums = 0 if matrix.minimums is None else matrix.minimums[..., None, None].float()
    choices = format.codebook * matrix.scales[..., None, None].float() + minimums
    best = (choices - weights.view(16, 2, 32, 1)).abs().nan_to_num(torch.inf).amin(-1).flatten(1)
    torch.testing.assert_close((format.weights(matrix) - weights).abs(), best)


@pytest.mark.parametrize("name", [name for name, format in FORMATS.items() if format.code_bits < 16])
def test_unpacking_and_packing_lose_nothing(name):
    format = FORMATS[name]
    panels = format.panels(backends.quantize(format, torch.randn(40, 70)), 70)
    again = format.pack(format.unpack(panels))
    # A rotated row's factor may change, as its scales then do the other way.
    assert torch.equal(*(map(format.decode, (again, panels)) if "rot" in name else (again, panels)))


def test_importance_steers_the_error(backend):
    weights, importance = torch.randn(256, 64), torch.ones(64)
    importance[::8] = 100
    plain, steered = (
        norm_error(rounded("sym_int4", weights, each)[:, ::8], weights[:, ::8]) for each in (None, importance)
    )
    assert steered < 0.85 * plain


@pytest.mark.parametrize("name", FORMATS)
def test_weights_out_of_range_are_refused(name, backend):
    for value in (torch.nan, -torch.inf, *([] if name in ("bf16", "w8a8", "mxfp4") else [3e38, 1e9])):
        weights = torch.randn(20, 40)
        weights[19, 39] = value
        with pytest.raises(ValueError, match="too large" if abs(value) < torch.inf else "NaN or infinite"):
            rounded(name, weights)
