"""What each rank does to compare a sharded tiny model with stock."""

import contextlib
import warnings
from unittest import mock

import ranks
import tiny
import torch
from transformers import PreTrainedModel

from ipex_lowbit import FallbackWarning, LowBitConfig, explain
from ipex_lowbit.backends import cpu
from ipex_lowbit.backends.cpu import library
from ipex_lowbit.backends.torch.runner import TorchRunner

BOUND = 2e-3


def load(folder, family, changes=None, low_bit="fp16", **options):
    """Returns a sharded model, and the stock one with the same weights, which fp16 holds exactly."""
    stock = tiny.build(family, "eager", **changes or {})
    for parameter in stock.parameters():
        parameter.copy_(parameter.half())
    PreTrainedModel.prepare_distribute_model(**ranks.sharded())  # With a process group, only rank 0 writes.
    stock.save_pretrained(folder)
    attention = "eager" if family in tiny.EAGER_ONLY or family.startswith("intern-vit") else "sdpa"
    config = LowBitConfig(low_bit, **{"kv_cache": "fp32"} | options)
    torch.distributed.barrier()
    model = type(stock).from_pretrained(
        folder, quantization_config=config, attn_implementation=attention, **ranks.sharded()
    )
    return model, stock


def worst(got, expected):
    assert got.shape == expected.shape
    return float((got.detach() - expected.detach()).abs().max() / expected.detach().abs().max())


def error_of(model, stock, family):
    given = tiny.inputs(family)
    return worst(tiny.result(model, given), tiny.result(stock, given))


@contextlib.contextmanager
def native_only():
    """Fails if a step with shards runs anywhere but in the native core, or if none runs."""
    run, plain, stacks = cpu.NativeRunner.run, TorchRunner.__call__, []

    def noting(runner, *arguments):
        stacks.append(runner.stack)
        return run(runner, *arguments)

    def refusing(runner, step):
        assert not runner.stack.has_collectives
        return plain(runner, step)

    with mock.patch.object(cpu.NativeRunner, "run", noting), mock.patch.object(TorchRunner, "__call__", refusing):
        yield
    assert any(each.has_collectives for each in stacks)


@contextlib.contextmanager
def without_core():
    with mock.patch.object(library, "core", lambda: None), mock.patch.object(cpu, "core", lambda: None):
        yield


@contextlib.contextmanager
def falling_back():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        yield


def compare_family(folder, family, changes=None):
    """Runs the model fused, and then with one rank forced to its stock forwards. Returns the error and the report."""
    model, stock = load(folder, family, changes)
    with native_only():
        error = error_of(model, stock, family)
        if hasattr(model, "generate"):
            given = {name: each for name, each in tiny.inputs(family).items() if name != "decoder_input_ids"}
            assert torch.equal(tiny.greedy(model, given), tiny.greedy(stock, given))
            assert explain(model).decode_loop == ("transformers" if family == "mllama" else "engine")
    tiny.assert_fused(model)
    report = explain(model)
    assert (report.rank, report.tp_size) == (ranks.rank(), torch.distributed.get_world_size())
    assert error < BOUND
    hook = torch.nn.modules.module.register_module_forward_hook
    with hook(lambda *_: None) if ranks.rank() else contextlib.nullcontext(), falling_back():
        assert error_of(model, stock, family) < BOUND
    assert explain(model).fallback_calls
    return error, report
