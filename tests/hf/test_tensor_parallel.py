"""Models that are sharded over CPU ranks. A function whose name starts with `_` runs on every rank."""

import contextlib
import copy
import functools
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import simulated_xpu
import tiny
import torch
import transformers as tf
from foreign_files import Gptq, write
from gguf_files import small_model, write_gguf
from ranks import Ranks, rank, sharded
from remote_intern_vit.modeling_intern_vit import InternAttention
from sharded_models import BOUND, compare_family, error_of, falling_back, load, native_only, without_core, worst
from transformers.distributed import DistributedConfig

from ipex_lowbit import AutoModelForCausalLM, LowBitConfig, dequantize, explain, optimize_model
from ipex_lowbit.backends import ranks as rank_groups
from ipex_lowbit.errors import RankError
from ipex_lowbit.hf import loads
from ipex_lowbit.nn.shards import shard_of

HEADS_25 = {"hidden_size": 200, "num_attention_heads": 25}
BLOCKY = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 6, "num_key_value_heads": 3}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def two():
    yield (ranks := Ranks(2))
    ranks.stop()


@pytest.fixture(scope="module")
def four():
    yield (ranks := Ranks(4))
    ranks.stop()


def only_on(number, context):
    return context() if rank() == number else contextlib.nullcontext()


def hook_on(number, module, hook=lambda *_: None):
    return only_on(number, lambda: module.register_forward_hook(hook))


# Architectures. tests/hf/sharded_families.py has all of them.


@pytest.mark.parametrize("family", ["llama-biased", "phi", "phi3", "mixtral", "gpt-oss", "mllama", "whisper", "bert"])
def test_two_ranks_agree_with_stock(two, tmp_path, family):
    assert not any(report.left_whole for _, report in two(compare_family, tmp_path, family))


@pytest.mark.parametrize("size", ["two", "four"])
@pytest.mark.parametrize("family", ["internvl-rms", "intern-vit"])
def test_25_heads_under_one_norm(request, tmp_path, family, size):
    assert not any(
        each.left_whole for _, each in request.getfixturevalue(size)(compare_family, tmp_path, family, HEADS_25)
    )


@pytest.mark.parametrize("kv_heads", [2, 3])
def test_more_ranks_than_kv_heads(four, tmp_path, kv_heads):
    """Two heads are copied. Three leave one rank with a dummy alone."""
    results = four(compare_family, tmp_path, "llama-biased", {"num_key_value_heads": kv_heads})
    assert not any(report.left_whole for _, report in results)


def test_what_cannot_be_cut_stays_whole_and_is_reported(two, tmp_path):
    for _, report in two(compare_family, tmp_path, "qwen3.5-moe"):
        assert list(report.left_whole) == ["model.layers.0.linear_attn", "model.layers.2.linear_attn"]
        assert "a GatedDeltaNet has no sharded form: model.layers.*.linear_attn" in str(report)


def _attention_that_needs_whole_tensors(self, x):
    """OpenGVLab's own code takes the size of a head from the input."""
    batch, tokens, width = x.shape
    q, k, v = self.qkv(x).reshape(batch, tokens, 3, self.num_heads, width // self.num_heads).unbind(2)
    q, k = (norm(each.flatten(2)).view(each.shape) for norm, each in ((self.q_norm, q), (self.k_norm, k)))
    weights = (q.transpose(1, 2) * self.scale @ k.permute(0, 2, 3, 1)).softmax(-1)
    return self.proj((weights @ v.transpose(1, 2)).transpose(1, 2).reshape(batch, tokens, width))


def _long_images(folder):
    """The core takes these tokens in chunks, on three threads. Rank 1 runs plain torch, and makes the same sums."""
    with only_on(1, without_core), mock.patch.object(torch, "get_num_threads", lambda: 3):
        model, stock = load(folder, "intern-vit", HEADS_25)
        pixels = tiny.pixels(2, 3, 105, 105)
        assert worst(model(pixels).last_hidden_state, stock(pixels).last_hidden_state) < BOUND
        tiny.assert_fused(model, "torch" if rank() else None)
    assert model.layers[0].attn.qkv.weight.shape == (3 * 13 * 8, 200)
    with mock.patch.object(InternAttention, "forward", _attention_that_needs_whole_tensors), falling_back():
        assert error_of(model, stock, "intern-vit") < BOUND
    assert explain(model).fallback_calls == 2


def test_long_inputs_other_back_ends_and_code_that_needs_whole_tensors(two, tmp_path):
    two(_long_images, tmp_path)


# Ways of loading.


def _assert_shards_of(model, whole, whole_parts=()):
    """The ranks hold the very values of the model that one process loads, and run them fused."""
    shards = {name: shard for name, module in model.named_modules() if (shard := shard_of(module))}
    for name, shard in shards.items():
        if shard.cut is not None:
            own, weight = (each.get_submodule(name).weight.float().clone() for each in (model, whole))
            assert torch.equal(own, shard.cut.of_matrix(weight)), name
    with native_only():
        assert tiny.error(tiny.result(model, tiny.text()), tiny.result(whole, tiny.text())) < 0.04
    tiny.assert_fused(model)
    report = explain(model)
    assert model.tp_size == report.tp_size == 2 and report.formats == explain(whole).formats
    assert {name.rpartition(".")[2] for name in report.left_whole} == set(whole_parts)
    assert shards and report.weight_bytes < explain(whole).weight_bytes


def _load_both_ways(folder, options, whole_parts=(), kind=AutoModelForCausalLM):
    _assert_shards_of(
        kind.from_pretrained(folder, **options, **sharded()), kind.from_pretrained(folder, **options), whole_parts
    )


@pytest.mark.parametrize(
    "options",
    [
        {"load_in_4bit": True},
        {"load_in_low_bit": "sym_int8", "modules_to_not_convert": ["o_proj", "up_proj"], "dtype": torch.bfloat16},
        {"load_in_low_bit": "rot4", "calibration": [tiny.text()]},
        {"load_in_low_bit": "w8a8", "calibration": [tiny.text()]},
        {"optimize_model": True},
    ],
    ids=["4bit", "partly float", "rot4", "w8a8", "float"],
)
def test_float_checkpoints(two, tmp_path, options):
    tiny.build("llama-biased", **BLOCKY).save_pretrained(tmp_path)
    two(_load_both_ways, tmp_path, options)


def _packs_only_its_shard(folder):
    with mock.patch.object(loads, "pack", wraps=loads.pack) as pack:
        model = AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True, tp_size=2)
    shapes = {call.args[0].name: call.args[1].shape for call in pack.call_args_list}
    assert shapes["model.layers.0.mlp.down_proj"] == (96, [96, 64][rank()])
    assert shapes["model.layers.0.self_attn.k_proj"] == (2 * 16, 96)
    assert explain(model).tp_size == 2


def test_a_rank_packs_only_its_shard(two, tmp_path):
    tiny.build("llama-biased", **BLOCKY).save_pretrained(tmp_path)
    two(_packs_only_its_shard, tmp_path)


def _load_saved(folder, kind):
    model = kind.from_pretrained(folder, **sharded())
    if os.path.exists("/proc/self/maps"):
        with open("/proc/self/maps") as maps:
            assert str(folder) not in maps.read()
    _assert_shards_of(model, kind.from_pretrained(folder))


@pytest.mark.parametrize(
    ("family", "kind"), [("llama-biased", AutoModelForCausalLM), ("gpt-oss", tf.AutoModelForCausalLM)]
)
def test_saved_folders(two, tmp_path, family, kind):
    optimize_model(tiny.build(family, **BLOCKY), "asym_int4").save_low_bit(tmp_path)
    two(_load_saved, tmp_path, kind)


def _load_gguf(path):
    _assert_shards_of(AutoModelForCausalLM.from_gguf(path, **sharded())[0], AutoModelForCausalLM.from_gguf(path)[0])
    _load_both_ways(path, {"load_in_low_bit": "sym_int8"}, ["self_attn"])


def test_gguf(two, tmp_path):
    two(_load_gguf, write_gguf(tmp_path, small_model()))


def _load_in_another_order(folder):
    with pytest.raises(ValueError, match=r"No part of LlamaForCausalLM can be sharded.*order of its own"):
        AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True, **sharded())


def test_other_tools_checkpoints(two, tmp_path):
    write(tmp_path / "plain", tiny.build("llama-biased", **BLOCKY), Gptq())
    two(_load_both_ways, tmp_path / "plain", {"load_in_low_bit": "auto"})
    write(tmp_path / "ordered", tiny.build("llama-biased", **BLOCKY), Gptq(desc_act=True))
    two(_load_in_another_order, tmp_path / "ordered")


def test_heads_that_fill_no_whole_blocks(two, tmp_path):
    tiny.build("llama-biased").save_pretrained(tmp_path)
    two(_load_both_ways, tmp_path, {"load_in_4bit": True}, ["self_attn"])


def _guessed_layers(folder):
    options = {"load_in_low_bit": "sym_int8"}
    _load_both_ways(folder, options)
    assert explain(AutoModelForCausalLM.from_pretrained(folder, **options, **sharded())).guessed


def test_guessed_layers(two, tmp_path):
    tiny.stir(tf.Olmo2ForCausalLM(tf.Olmo2Config(**tiny.TEXT | BLOCKY))).save_pretrained(tmp_path)
    two(_guessed_layers, tmp_path)


def _later_conversions(folder):
    model, stock = load(folder, "llama-biased", low_bit=None, optimize_llm=False)
    assert error_of(model, stock, "llama") < BOUND
    with pytest.raises(ValueError, match="Cannot calibrate a model that is sharded"):
        optimize_model(model, "rot4")
    with native_only():
        assert error_of(copy.deepcopy(optimize_model(model, "fp16")), stock, "llama") < BOUND
    assert set(explain(model).formats.values()) == {"fp16"}


def test_later_conversions(two, tmp_path):
    two(_later_conversions, tmp_path)


def _refusals(folder):
    import peft

    model, stock = load(folder, "llama-biased")
    lora = peft.LoraConfig(target_modules=["q_proj", "o_proj"])
    for cause, action in (
        ("Cannot save", lambda: model.save_low_bit(folder / "saved")),
        ("Cannot save", lambda: model.model.save_pretrained(folder / "saved")),
        ("Cannot save", lambda: type(model).save_pretrained(model, folder / "saved")),
        ("Cannot dequantize", lambda: dequantize(model)),
        ("Cannot dequantize", model.dequantize),
        ("cannot be pickled", lambda: pickle.dumps(model)),
        ("q_proj is sharded.*LoRA", lambda: peft.get_peft_model(model, lora)),
        ("q_proj is sharded.*LoRA", lambda: model.add_adapter(lora)),
    ):
        with pytest.raises(ValueError, match=cause):
            action()
    assert error_of(model, stock, "llama") < BOUND

    adapter = folder / f"adapter-{rank()}"
    peft.get_peft_model(tf.AutoModelForCausalLM.from_pretrained(folder), lora).save_pretrained(adapter)
    with pytest.raises(ValueError, match=r"q_proj is sharded.*LoRA"):
        AutoModelForCausalLM.from_pretrained(adapter, load_in_low_bit="fp16", **sharded())

    for kind in (AutoModelForCausalLM, tf.AutoModelForCausalLM):
        low_bit = functools.partial(kind.from_pretrained, folder, quantization_config=LowBitConfig())
        for cause, options in (
            ("pp_size is 2", {"distributed_config": DistributedConfig(pp_size=2)}),
            ("Leave tp_plan out", {"distributed_config": DistributedConfig(tp_size=2, tp_plan={})}),
            ("device_map", {"device_map": "cpu", **sharded()}),
            ("requires 3 processes", {"distributed_config": DistributedConfig(tp_size=3)}),
        ):
            with pytest.raises((ValueError, RuntimeError), match=cause):
                low_bit(**options)
    with pytest.raises(RankError, match="differ in the model and the options"):
        AutoModelForCausalLM.from_pretrained(folder, load_in_low_bit=["fp16", "bf16"][rank()], **sharded())


def test_refusals(two, tmp_path):
    two(_refusals, tmp_path)


def _sharded_by_transformers(folder):
    with pytest.raises(ValueError, match="sharded by transformers"):
        optimize_model(AutoModelForCausalLM.from_pretrained(folder, **sharded()))


def test_a_model_that_transformers_has_sharded_is_refused(two, tmp_path):
    tiny.build("llama-biased", vocab_size=102).save_pretrained(tmp_path)
    two(_sharded_by_transformers, tmp_path)


def test_one_process(tmp_path):
    tiny.build("llama").save_pretrained(tmp_path)
    load_with = functools.partial(AutoModelForCausalLM.from_pretrained, tmp_path, load_in_4bit=True)
    assert explain(load_with(distributed_config=DistributedConfig(tp_size=1))).tp_size == 1
    with pytest.raises(ValueError, match="distributed_config is a"):
        load_with(distributed_config=2)


# The stock forward.


def _stock_forward(folder):
    model, stock = load(folder, "llama-biased", {"num_key_value_heads": 3})
    given, seen = tiny.text(padded=False), []
    model.set_attn_implementation("eager")
    with falling_back():
        output = model(**given, output_attentions=bool(rank()))
        expected = stock(**given, output_attentions=True)
        assert worst(output.logits, expected.logits) < BOUND
        assert not rank() or worst(torch.stack(output.attentions), torch.stack(expected.attentions)) < BOUND

        for each in (model, stock):
            with hook_on(0, each.model.layers[1].mlp.up_proj, lambda *call: seen.append(call[2])):
                each(**given)
        assert rank() or worst(*seen) < BOUND


def test_attentions_and_hooks_see_the_whole_model(two, tmp_path):
    two(_stock_forward, tmp_path)


def _gradients(folder, family, low_bit):
    (model, stock), inputs = load(folder, family, low_bit=low_bit), tiny.pixels(2, 5, 72).requires_grad_()
    with falling_back():
        got, wanted = (
            torch.autograd.grad(each(inputs_embeds=inputs).logits.square().sum(), inputs)[0] for each in (model, stock)
        )
        assert worst(got, wanted) < BOUND


@pytest.mark.parametrize(("family", "low_bit"), [("phi3", "fp16"), ("gpt-oss", "fp16"), ("mixtral", None)])
def test_gradients_of_the_inputs(two, tmp_path, family, low_bit):
    two(_gradients, tmp_path, family, low_bit)


class _Hooking:
    """A streamer that puts a hook on a module in the middle of a generation."""

    def __init__(self, module):
        self.module, self.tokens = module, 0

    def put(self, _):
        self.tokens += 1
        if self.tokens == 4:
            self.handle = self.module.register_forward_hook(lambda *_: None)

    def end(self):
        self.handle.remove()


def _falls_back_midway(folder, family, changes, kv_cache, bound):
    model, stock = load(folder, family, changes, kv_cache=kv_cache)
    given = {name: each for name, each in tiny.inputs(family).items() if name != "decoder_input_ids"}
    layer = model.model.decoder.layers[1].fc1 if family == "whisper" else model.model.layers[0].mlp
    options = {"return_dict_in_generate": True, "output_logits": True}
    expected = tiny.greedy(stock, given, **options)
    start = expected.sequences.shape[1] - 8
    options["prefix_allowed_tokens_fn"] = lambda row, ids: [int(expected.sequences[row, max(len(ids), start)])]
    with falling_back():
        got = tiny.greedy(model, given, streamer=_Hooking(layer) if rank() else None, **options)
    assert worst(torch.stack(got.logits), torch.stack(expected.logits)) < bound
    report = explain(model)
    assert report.decode_loop == "transformers" and report.fallback_calls
    return report.decode_loop_reason


@pytest.mark.parametrize(
    ("family", "changes", "kv_cache", "bound"),
    [
        ("qwen2", {"num_key_value_heads": 3}, "fp32", BOUND),
        ("mistral", {"num_key_value_heads": 1}, "fp32", BOUND),
        ("whisper", {}, "fp32", BOUND),
        ("llama", {}, "sym_int8", 0.04),
    ],
)
def test_one_rank_falls_back_in_the_middle_of_generate(two, tmp_path, family, changes, kv_cache, bound):
    first, second = two(_falls_back_midway, tmp_path, family, changes, kv_cache, bound)
    assert first == "rank 1 falls back" and "has a hook" in second


# Generation.


def _sampling(folder):
    model, stock = load(folder, "llama-biased")
    batch, one = tiny.text(), {"input_ids": tiny.text(1)["input_ids"].repeat(1, 2)}
    draws = {"do_sample": True, "max_new_tokens": 8}
    for given, options, loop in (
        (batch, {"top_k": 20}, "engine"),
        (batch, {"top_k": 0, "eos_token_id": list(range(2, 30))}, "engine"),
        (one, {"prompt_lookup_num_tokens": 3}, "engine"),
        (batch, {"num_beams": 2}, "transformers"),
        (one, {"assistant_model": tiny.build("llama")}, "transformers"),
        (batch, {"cache_implementation": "static"}, "transformers"),
        (batch, {"use_cache": False}, "transformers"),
    ):
        torch.manual_seed(0)
        expected = stock.generate(**given, **draws | copy.deepcopy(options))
        torch.manual_seed(rank())
        before = torch.get_rng_state()
        with falling_back():
            assert torch.equal(model.generate(**given, **draws | options), expected), options
        assert explain(model).decode_loop == loop
        assert torch.equal(torch.get_rng_state(), before) == bool(rank())

    def noise(ids, scores):
        return scores + torch.randn_like(scores) * 9

    for options in ({}, {"use_cache": False}):
        own = {"logits_processor": [noise], "max_new_tokens": 5, "min_new_tokens": 5} if rank() else {}
        assert torch.equal(tiny.greedy(model, batch, **options | own), tiny.greedy(stock, batch, 5))


def test_ranks_sample_the_tokens_of_rank_0_and_stop_together(two, tmp_path):
    two(_sampling, tmp_path)


def _batches(folder):
    model, stock = load(folder, "llama-biased")
    prompts = [tiny.text(1, tokens)["input_ids"][0].tolist() for tokens in (3, 30, 11)]
    expected = [tiny.greedy(stock, {"input_ids": torch.tensor([each])}, 6)[0, -6:].tolist() for each in prompts]
    batching = tf.ContinuousBatchingConfig(max_batch_tokens=16, num_blocks=8, block_size=32)

    def tokens(**options):
        outputs = model.generate_batch(prompts, continuous_batching_config=batching, max_new_tokens=6, **options)
        return [outputs[f"req_{number}"].generated_tokens for number in range(3)]

    with native_only():
        assert tokens(eos_token_id=-1) == expected
        torch.manual_seed(rank())
        sampled = tokens(do_sample=True, eos_token_id=list(range(2, 20)))
    assert explain(model).decode_loop == "engine"
    with hook_on(1, model.model.layers[0].mlp), falling_back():
        assert tokens(eos_token_id=-1) == expected
        torch.manual_seed(rank())
        slowly = tokens(generation_config=tf.GenerationConfig(do_sample=True, eos_token_id=-1))
    assert explain(model).decode_loop == "transformers" and sampled != expected != slowly
    return sampled, slowly


def test_generate_batch(two, tmp_path):
    first, second = two(_batches, tmp_path)
    assert first == second


def _real_model():
    text = (
        "The Industrial Revolution began in Britain in the eighteenth century, when water and steam replaced muscle. "
    )
    ids = tf.AutoTokenizer.from_pretrained(SMOL)(
        text + "Cities grew, and railways tied them together.", return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(SMOL, load_in_low_bit="sym_int8", **sharded())
    with native_only():
        got, tokens = model(**ids).logits.log_softmax(-1), tiny.greedy(model, dict(ids), 4)
    tiny.assert_fused(model)
    report, whole = explain(model), AutoModelForCausalLM.from_pretrained(SMOL, load_in_low_bit="sym_int8")
    assert report.decode_loop == "engine" and not report.left_whole
    assert torch.equal(tokens, tiny.greedy(whole, dict(ids), 4))
    expected = whole(**ids).logits.log_softmax(-1)
    divergences = (expected.exp() * (expected - got)).sum(-1)
    return float(divergences.mean()), float(divergences.max()), report.weight_bytes / explain(whole).weight_bytes


@pytest.mark.hub
def test_smollm2(two):
    for mean, largest, share in two(_real_model):
        assert mean <= 0.008 and share <= 0.7
        assert largest <= 0.06  # In one process too, the rounding of activations moves a single token by that much.


# Failures.


def _different_inputs(folder):
    model, stock = load(folder, "llama-biased")
    ids = tiny.text(1, 200)["input_ids"]
    other = ids.index_fill(1, torch.tensor(77), 5 + rank())
    for cause, action in (
        ("differ in the inputs of model.layers.0", lambda: model(ids[:, : 9 + rank()])),
        ("differ in the inputs of model.layers.0", lambda: model(other)),
        (r"differ in the arguments of generate\(\)", lambda: model.generate(other, max_new_tokens=2)),
        (r"differ in the arguments of generate_batch", lambda: model.generate_batch([[3 + rank()]], max_new_tokens=2)),
        ("not making the same call", lambda: model.generate(ids, max_new_tokens=2) if rank() else model(ids)),
    ):
        with pytest.raises(RankError, match=cause):
            action()
    with pytest.raises(IndexError, match="outside the vocabulary"):
        model.generate(ids + 99, max_new_tokens=2)
    with pytest.raises((RankError, ValueError)[rank()], match=("Rank 1 has failed", "temperature")[rank()]):
        model.generate(ids, do_sample=True, temperature=1.0 - 2 * rank(), max_new_tokens=2)

    def from_another_thread(ids, scores):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(model, ids).result()

    with pytest.raises(RuntimeError, match="one thread at a time"):
        model.generate(ids, max_new_tokens=1, logits_processor=[from_another_thread])
    assert error_of(model, stock, "llama") < BOUND


def test_ranks_that_disagree_get_an_error_and_go_on(two, tmp_path):
    two(_different_inputs, tmp_path)


def _fails_between_sums(folder):
    model, _ = load(folder, "llama-biased")

    def fail(*_):
        raise KeyError("mine")

    with (
        mock.patch.object(rank_groups, "FAILURE_TIMEOUT", timedelta(seconds=0.2)),
        hook_on(1, model.model.layers[0].mlp.act_fn, fail),
        falling_back(),
        pytest.raises((RankError, KeyError)[rank()], match=("died, failed or stopped", "mine")[rank()]),
    ):
        model(**tiny.text())
    with pytest.raises(RankError, match="Load the model again"):
        model(**tiny.text())
    assert error_of(*load(folder, "llama-biased"), "llama") < BOUND


def test_a_rank_that_fails_and_lives_on_ends_the_others(two, tmp_path):
    two(_fails_between_sums, tmp_path)


def _dies(folder):
    model, _ = load(folder, "llama-biased")
    sums, add = iter(range(20)), rank_groups.RankGroup.sum

    def dying(*arguments):
        return os._exit(1) if next(sums, None) is None else add(*arguments)

    with (
        only_on(3, lambda: mock.patch.object(rank_groups.RankGroup, "sum", dying)),
        pytest.raises(RankError, match="Another rank has died"),
    ):
        tiny.greedy(model, tiny.text(), 30)
    return explain(model).decode_loop


def test_a_rank_that_dies_ends_the_others(four, tmp_path):
    assert four(_dies, tmp_path, survivors=3) == ["engine"] * 3


# A device.


def _on_a_simulated_card(folder, build_folder):
    """gloo cannot read the simulator's tensors, so the sums go through the host."""
    join, add, card = rank_groups.RankGroup.join, rank_groups.RankGroup.sum, torch.device("xpu", 0)

    def through_the_host(group, tensor):
        add(group, on_host := tensor.cpu())
        tensor.copy_(on_host)

    load(folder, "llama-biased")  # This starts the process group on the CPU.
    with pytest.MonkeyPatch.context() as patch, simulated_xpu.running(build_folder, patch):
        patch.setattr("transformers.distributed.utils._bind_local_device", lambda *_: card)
        patch.setattr(rank_groups.RankGroup, "join", lambda device: join(torch.device("cpu")))
        patch.setattr(rank_groups.RankGroup, "sum", through_the_host)
        small = {"llama-biased": tiny.text(1, 2), "intern-vit": {"pixel_values": tiny.pixels(1, 3, 7, 7)}}
        for family, changes in (("llama-biased", BLOCKY), ("intern-vit", HEADS_25)):
            (model, stock), given = load(folder / family, family, changes), small[family]
            assert {each.device for each in model.parameters()} == {card}
            assert worst(tiny.result(model, tiny.on(card, given)), tiny.result(stock, given)) < BOUND
            tiny.assert_fused(model, "xpu")


def test_shards_move_to_their_device_and_run_there(two, tmp_path, tmp_path_factory, simulator):
    """The simulator cannot be unloaded, so the ranks end with this test."""
    two(_on_a_simulated_card, tmp_path, tmp_path_factory.getbasetemp(), survivors=2)
