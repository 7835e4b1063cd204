"""The cache layer against plain tensors, and its formats."""

import copy

import pytest
import tiny
import torch
import transformers
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from rounding import assert_rows_encode
from tiny import assert_fused, error, exact, result

from ipex_lowbit import optimize_model
from ipex_lowbit.kv import (
    DynamicFp8Cache,
    DynamicInt4Cache,
    DynamicInt8Cache,
    DynamicNormalCache,
    KVLayer,
    LowBitCache,
    cache_bytes,
)
from ipex_lowbit.state.codecs import CODECS

NOISE = {"sym_int8": 0.01, "fp8_e4m3": 0.035, "sym_int4": 0.1}  # Of rounding normal numbers.


class Operations(RuleBasedStateMachine):
    """`plain` is [keys or values, batch, heads, tokens, head_dim], rounded as each token is on its own."""

    @initialize(name=st.sampled_from(list(CODECS)), window=st.sampled_from([None, 1, 5]))
    def start(self, name, window):
        torch.manual_seed(0)
        self.layer, self.window = KVLayer(CODECS[name], window), window
        self.reset()

    @rule()
    def reset(self):
        self.layer.reset()
        self.plain = torch.empty(2, 2, 3, 0, 24)

    def visible(self, extra=0):
        return (
            self.plain[..., max(0, self.plain.shape[3] - (self.window - 1 + extra)) :, :] if self.window else self.plain
        )

    @rule(tokens=st.sampled_from([1, 2, 9, 150]))
    def append(self, tokens):
        new, layer = torch.randn(*self.plain.shape[:3], tokens, 24), self.layer
        length, offset = layer.get_mask_sizes(tokens)
        returned = torch.stack(layer.update(*new))
        rounded = [
            layer.codec.decode(layer.codec.encode(states, outliers), 24, outliers)
            for states, outliers in zip(new, (layer.outliers, None), strict=True)
        ]
        self.plain = torch.cat([self.plain, torch.stack(rounded)], 3)
        torch.testing.assert_close(returned, self.visible(tokens))
        assert (length, offset + length) == (returned.shape[3], self.plain.shape[3])

    @rule(tokens=st.integers(1, 8), rejected=st.integers(0, 8))
    def draft(self, tokens, rejected):
        self.layer.activate_past_recording()
        self.append(tokens)
        self.crop_by(min(tokens, rejected))
        self.layer.record_past = False

    @precondition(lambda self: not self.window)
    @rule(tokens=st.integers(0, 200))
    def crop(self, tokens):
        self.crop_by(tokens)

    def crop_by(self, tokens):
        self.layer.crop(-tokens)
        self.plain = self.plain[..., : max(0, self.plain.shape[3] - tokens), :]

    @rule(rows=st.lists(st.integers(0, 9), min_size=1, max_size=4), beams=st.booleans())
    def select(self, rows, beams):
        rows = torch.tensor(rows) % self.plain.shape[1]
        (self.layer.reorder_cache if beams else self.layer.batch_select_indices)(rows)
        self.plain = self.plain[:, rows]

    @precondition(lambda self: self.plain.shape[1] < 5)
    @rule(times=st.integers(1, 3))
    def repeat(self, times):
        self.layer.batch_repeat_interleave(times)
        self.plain = self.plain.repeat_interleave(times, 1)

    @rule()
    def fork(self):
        original, self.layer = self.layer, copy.deepcopy(self.layer)
        for state in original.states:
            for buffer in state.buffers:
                buffer.zero_()

    @invariant()
    def holds_the_same(self):
        assert self.layer.get_seq_length() == self.plain.shape[3]
        if self.plain.shape[3]:
            torch.testing.assert_close(torch.stack([self.layer.keys, self.layer.values]), self.visible())


TestOperations = Operations.TestCase
TestOperations.settings = settings(max_examples=60, stateful_step_count=20)


@pytest.mark.parametrize("name", NOISE)
def test_native_rows_are_the_torch_codecs(name, level):
    caches = [exact("qwen3", kv_cache=each)[0](**tiny.text(padded=False)).cache.layers[0] for each in (name, "fp32")]
    assert error(caches[0].values, caches[1].values) < NOISE[name]
    assert_rows_encode(CODECS[name], caches[0].encoded()[1], caches[1].values)


@pytest.mark.parametrize("name", CODECS)
def test_what_is_stored_depends_on_neither_chunks_nor_padding(name, backend):
    """Each row is the rounding of what the stock model computes for that token from the rows of the layer below."""
    (model, stock), ids = exact("qwen3", kv_cache=name), tiny.text(1, 30)["input_ids"]
    whole, chunked = model(ids).cache, transformers.DynamicCache()
    for part in ids.split([1, 20, 2, 7], 1):
        model(part, cache=chunked)
    mask = (torch.arange(35) >= 5).long()[None]
    padded = model(
        torch.cat([ids[:, :5] * 0, ids], 1), attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp_min(0)
    ).cache
    checked = []

    class Stored(transformers.DynamicCache):
        def update(self, keys, values, index, *args, **kwargs):
            held = self.source.layers[index]
            (key_rows, value_rows), slack = held.encoded(), 1e-5 if index else 1e-6
            assert_rows_encode(held.codec, key_rows[:, :, -30:], keys, held.outliers, slack)
            assert_rows_encode(held.codec, value_rows[:, :, -30:], values, None, slack)
            checked.append(held.codec.name)
            return held.keys[:, :, -30:].double(), held.values[:, :, -30:].double()

    for cache in (whole, chunked, padded):
        Stored.source = cache
        stock.double()(ids, cache=Stored())
    assert checked == [name] * 6


@pytest.mark.parametrize("name", NOISE)
@pytest.mark.parametrize("tokens_at_once", [4, 40])
def test_huge_key_channels_survive(name, tokens_at_once, backend):
    def run(kv_cache, huge):
        model, cache = tiny.build("qwen2", hidden_size=384), transformers.DynamicCache()
        for layer in model.model.layers:
            layer.self_attn.k_proj.bias[[31, 62, 28, 64 + 30]] += torch.tensor([300, -280, 150, 310]) * huge
        optimize_model(model, "fp16", kv_cache=kv_cache)
        logits = [
            model(part, cache=cache).logits for part in tiny.text(2, 40, False)["input_ids"].split(tokens_at_once, 1)
        ]
        assert_fused(model, backend)
        return torch.cat(logits, 1), cache.layers[0]

    (logits, layer), (expected, exact_layer) = run(name, True), run("fp32", True)
    assert layer.outliers is not None and run(name, False)[1].outliers is None
    assert error(layer.keys[..., :20], exact_layer.keys[..., :20]) < 1.2 * NOISE[name]
    assert error(logits, expected) < 2 * NOISE[name]


@pytest.mark.parametrize("name", NOISE)
def test_huge_channels_survive_without_a_model(name):
    keys = torch.randn(2, 2, 30, 64)
    keys[..., [5, 40, 63]] += 300
    assert error(LowBitCache(name).update(keys, keys, 0)[0][..., 10:30], keys[..., 10:30]) < NOISE[name]


@pytest.mark.parametrize(
    ("kind", "name", "share"),
    [
        (DynamicNormalCache, "fp16", 1),
        (DynamicInt8Cache, "sym_int8", 0.55),
        (DynamicFp8Cache, "fp8_e4m3", 0.55),
        (DynamicInt4Cache, "sym_int4", 0.32),
    ],
)
def test_a_cache_that_the_user_builds(kind, name, share, backend):
    model, cache = optimize_model(tiny.build("llama", head_dim=64)), kind()
    assert cache.nbytes == 0 and model(**tiny.text(), cache=cache).cache is cache
    assert {layer.codec.name for layer in cache.layers} == {name}
    assert 0 < cache.nbytes <= share * cache_bytes(model(**tiny.text()).cache)
    assert_fused(model, backend)


def test_default_formats():
    def held(low_bit, dtype):
        return optimize_model(tiny.build("llama").to(dtype), low_bit)(**tiny.text()).cache.layers[0].codec.name

    assert [held("sym_int8", torch.float32), held("sym_int8", torch.bfloat16), held(None, torch.float32)] == [
        "fp16",
        "bf16",
        "fp32",
    ]
    with pytest.raises(ValueError, match="needs a fused decoder"):
        optimize_model(tiny.build("siglip"), kv_cache="fp8")


def test_tokens_are_written_in_place(backend):
    model = optimize_model(tiny.build("llama"))
    with torch.inference_mode():
        cache = model(**tiny.text(1)).cache
    addresses = set()
    for _ in range(200):
        model(torch.tensor([[5]]), cache=cache)
        addresses.add(((state := cache.layers[0].states[0]).buffers[0].data_ptr(), state.capacity))
    assert len(addresses) <= 4


def test_sliding_layers_hold_only_their_window(backend):
    sliding, full = optimize_model(tiny.build("gemma3"))(**tiny.text(1, 400)).cache.layers
    assert sliding.keys.shape[2] == 6 and sliding.nbytes < full.nbytes / 20
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        sliding.crop(-1)


def test_keys_and_values_can_be_assigned():
    model, ids = exact("llama")[0], tiny.text(1)["input_ids"]
    output = model(ids)
    for layer in output.cache.layers:
        layer.keys, layer.values = layer.keys[:, :, :9], layer.values[:, :, :9]
    assert error(model(ids[:, 9:], cache=output.cache).logits, output.logits[:, 9:]) < 2e-5
    output.cache.layers[0].keys = output.cache.layers[0].keys.repeat(1, 1, 2, 1)
    with pytest.raises(ValueError, match="different shapes"):
        model(ids[:, :1], cache=output.cache)


def test_a_foreign_cache_is_refused(backend):
    model = optimize_model(tiny.build("llama"))
    expected = result(model, tiny.text())
    for source, batch in (
        (model, 2),
        (tiny.build("qwen3"), 1),
        (optimize_model(tiny.build("llama", num_hidden_layers=1)), 1),
    ):
        with pytest.raises(ValueError, match="another model"):
            model(torch.tensor([[5]]), cache=source(**tiny.text(batch)).cache)
    assert torch.equal(result(model, tiny.text()), expected)


@pytest.mark.parametrize("batch", [1, 3])
def test_an_edit_in_place_reaches_a_cache_of_the_models_dtype(batch):
    """The sliding layer's ring has wrapped by then, and the rows have different lengths."""
    given, results = tiny.text(batch), []
    mask = torch.cat([given["attention_mask"], torch.ones(batch, 1, dtype=torch.long)], 1)
    for model in exact("qwen2"):
        cache = transformers.DynamicCache(config=model.config)
        for end in range(1, 22):
            model(given["input_ids"][:, end - 1 : end], attention_mask=mask[:, :end], cache=cache)
        for layer in cache.layers:
            keys, values = layer.keys, layer.values
            keys[:, :, -3] *= -1
            values.mul_(2)
        results.append(model(given["input_ids"][:, -1:], attention_mask=mask, cache=cache).logits)
    assert error(*results) < 2e-5


def test_leading_padding_is_not_stored(backend):
    model, given = exact("llama")[0], tiny.text()
    cache = model(**given).cache
    layer = cache.layers[1]
    assert [state.length for state in layer.states] == [21, 17, 13] and layer.keys.shape[2] == 21
    assert torch.equal(layer.keys.abs().sum((1, 3)) > 0, given["attention_mask"].bool())
    cache.batch_select_indices([2, 0, 2])
    cache.crop(-15)
    assert [state.length for state in layer.states] == [0, 6, 0] and cache.get_seq_length() == 6
    chosen = {name: each[[2, 0, 2]] for name, each in given.items()}
    rest = result(model, chosen | {"input_ids": chosen["input_ids"][:, 6:]}, cache=cache)
    assert error(rest, result(model, chosen, logits_to_keep=15)) < 2e-5
    assert_fused(model, backend)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_evicted_keys_keep_their_positions(family, backend):
    (model, stock), ids = exact(family), tiny.text(2, 22, padded=False)["input_ids"]
    cache = model(ids[:, :21]).cache
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys[:, :, -4:], layer.values[:, :, -4:]
        layer.cumulative_length = 21
    expected = stock(ids[:, 21:], attention_mask=(torch.arange(22) > 16).expand(2, -1), cache=stock(ids[:, :21]).cache)
    assert error(model(ids[:, 21:], cache=cache).logits, expected.logits) < 2e-5
    assert_fused(model, backend)


def test_a_shallow_copy_of_a_layer_goes_its_own_way():
    model, ids = exact("qwen2")[0], tiny.text(1)["input_ids"]
    cache, expected = model(ids[:, :10]).cache, model(ids).logits[:, 10:]
    branch = copy.copy(cache)
    branch.layers = [copy.copy(layer) for layer in cache.layers]
    model(ids[:, :12].flip(1), cache=branch)
    assert error(model(ids[:, 10:], cache=cache).logits, expected) < 2e-5
