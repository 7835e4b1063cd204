"""Whole models through the Triton kernels and the graph, against stock. `every_family.py` has the other families."""

import gc

import peft
import pytest
import simulated_xpu
import tiny
import torch
from tiny import assert_fused, error, greedy, on, result
from transformers import GenerationConfig

from ipex_lowbit import FallbackWarning, explain, optimize_model
from ipex_lowbit.backends.xpu.device import kernels

pytestmark = pytest.mark.usefixtures("with_triton")
WITH_LOGITS = {"output_logits": True, "return_dict_in_generate": True}
NARROW = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 32}


def assert_generates(model, stock, given, device, tokens=2, dtype=torch.float16, bound=0.01):
    got = greedy(model, on(device, given, dtype), tokens, **WITH_LOGITS)

    def same_token(row, ids):
        return [int(got.sequences[row, len(ids)])]

    forced = greedy(stock, given, tokens, **WITH_LOGITS, prefix_allowed_tokens_fn=same_token)
    assert error(torch.cat(got.logits).cpu(), torch.cat(forced.logits)) < bound
    assert_fused(model, "xpu" if device.type == "xpu" else "torch")


def check_decoder(family, device, low_bit="sym_int4", dtype=torch.float16, bound=0.01, **options):
    model = optimize_model(tiny.build(family), low_bit, **options)
    stock = tiny.oracle(model)
    assert_generates(model.to(device, dtype), stock, tiny.text(1, 2), device, dtype=dtype, bound=bound)
    assert explain(model).decode_graph and not explain(model).notes


def check_forward(family, device):
    model, given = optimize_model(tiny.build(family)), tiny.inputs(family)
    expected = result(tiny.oracle(model), given)
    assert error(result(model.to(device), on(device, given)), expected) < 0.005
    assert_fused(model, "xpu" if device.type == "xpu" else "torch")


@pytest.mark.parametrize("family", ["phi-qk-norm", "gpt-oss", "qwen3-next", "lfm2-biased", "gemma4-moe"])
def test_decoders(family, device):
    check_decoder(family, device)


def test_bfloat16(device):
    check_decoder("gemma3", device, dtype=torch.bfloat16, bound=0.03)


def test_rotated_weights(device):
    model = optimize_model(tiny.build("mixtral", **NARROW, head_dim=32), "rot4", calibration=[tiny.text()])
    stock = tiny.oracle(model)
    assert_generates(model.to(device).half(), stock, tiny.text(1, 9), device)


def test_an_adapter(device):
    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)).eval()

    model = optimize_model(tiny.build("llama-biased", **NARROW))
    stock = adapted(tiny.oracle(model))
    assert_generates(adapted(model.half()).to(device), stock, tiny.text(1, 2), device)
    assert explain(model).decode_graph


def test_an_encoder_with_texts_of_many_lengths(device):
    model = optimize_model(tiny.build("modernbert", num_attention_heads=1, hidden_size=64))
    given = {name: value.flip(1) for name, value in tiny.text(5, 7).items()}
    expected = result(tiny.oracle(model), given)
    assert error(result(model.to(device).half(), on(device, given)), expected) < 0.005


@pytest.fixture
def small():
    model = optimize_model(tiny.build("mistral", **NARROW, sliding_window=3), "sym_int8", kv_cache="fp32")
    return model, tiny.oracle(model)


def test_one_graph_serves_later_calls_while_their_rings_come_round(small, device, request):
    model, stock = small
    model.to(device)
    for given in (tiny.text(2, 10), tiny.text(2, 3)):  # The first has a row for SDPA, and one for Triton.
        assert_generates(model, stock, given, device, 5, torch.float32, 1e-5)
    assert explain(model).decode_graph
    if device.type == "xpu" and "simulator" in request.fixturenames:
        counts = request.getfixturevalue("simulator")
        assert counts["captures"] == 1 and counts["replays"] == 8


def test_a_scheduler_mixes_prompts_with_decoding(small, device):
    (model, stock), prompts = small, [[5, 6], list(range(3, 15)), [9]]
    config = GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1)
    got = [each.generated_tokens for each in model.to(device).generate_batch(prompts, config).values()]
    assert got == [
        greedy(stock, {"input_ids": torch.tensor([each])}, 3, min_new_tokens=0, eos_token_id=None)[0, -3:].tolist()
        for each in prompts
    ]


def test_a_graph_follows_the_weights(small, simulator, tmp_path):
    model, stock = small
    device, given = simulated_xpu.XPU, tiny.text(1, 1)
    assert_generates(model.to(device), stock, given, device, 4, torch.float32, 1e-5)
    model.save_low_bit(tmp_path)  # The weights go back to their stored layout, in other memory.
    assert_generates(model, stock, given, device, 4, torch.float32, 1e-5)
    assert simulator["captures"] == 2
    stock.model.norm.weight.data = model.model.norm.weight.host = -model.model.norm.weight.host  # As `.data =` would.
    assert_generates(model, stock, given, device, 2, torch.float32, 1e-5)


def refuse(graph, pool=None):
    raise RuntimeError("this driver has no graphs")


def keep_the_first_table(graph, replay=simulated_xpu.Graph.replay):
    """As a graph would that had copied its inputs."""
    if not hasattr(graph, "has_run"):
        graph.has_run = replay(graph)


@pytest.mark.parametrize(
    ("method", "fault", "reason"),
    [("capture_begin", refuse, "this driver has no graphs"), ("replay", keep_the_first_table, "is off by")],
)
def test_a_faulty_graph_is_caught(method, fault, reason, small, simulator, untested_paths, monkeypatch):
    (model, stock), device = small, simulated_xpu.XPU
    monkeypatch.setattr(simulated_xpu.Graph, method, fault)
    with pytest.warns(FallbackWarning, match=f"graph.*{reason}") as caught:
        assert_generates(model.to(device), stock, tiny.text(1, 1), device, 4, torch.float32, 1e-5)
    assert len(caught) == 1 and explain(model).decode_graph is False and reason in explain(model).decode_graph_reason


@pytest.mark.parametrize("name", ["attend_to_new", "add_and_normalize", "activate"])
def test_a_faulty_kernel_is_caught(name, small, simulator, untested_paths, monkeypatch):
    right = getattr(kernels(), name)

    def halved(*args):
        got = right(*args)
        return got / 2 if isinstance(got, torch.Tensor) else (got[0], got[1] / 2)

    (model, stock), device = small, simulated_xpu.XPU
    monkeypatch.setattr(kernels(), name, halved)
    with pytest.warns(FallbackWarning, match="Triton.*self-test"):
        assert_generates(model.to(device), stock, tiny.text(1, 1), device, 4, torch.float32, 1e-5)
    assert explain(model).decode_graph == (name != "attend_to_new")  # Plain attention has its lengths on the host.


def test_graphs_of_two_batch_sizes_in_and_out_of_inference_mode(counter):
    model = optimize_model(tiny.build("llama")).half().to("xpu")
    with torch.inference_mode():
        greedy(model, on("xpu", tiny.text(1, 1)), 5)
    for batch in (2, 1):
        greedy(model, on("xpu", tiny.text(batch, 5)), 5)
    assert explain(model).decode_graph and counter["captures"] == 2 and gc.isenabled()


def test_what_cannot_be_replayed_says_why(counter, monkeypatch):
    def reason(model):
        greedy(model.half().to("xpu"), on("xpu", tiny.text(1, 1)), 2)
        assert explain(model).decode_graph is False and explain(model).decode_graph_reason in str(explain(model))
        return explain(model).decode_graph_reason

    assert "float experts" in reason(optimize_model(tiny.build("mixtral"), None))
    monkeypatch.delattr(torch.xpu, "XPUGraph")
    assert "has no graphs" in reason(optimize_model(tiny.build("llama")))
    assert not counter["captures"]


def test_cuda_is_recorded_by_the_same_code():
    from ipex_lowbit.backends.xpu.graph import _graph_class

    assert [_graph_class(torch.device(each)) for each in ("xpu", "cuda")] == [torch.xpu.XPUGraph, torch.cuda.CUDAGraph]
