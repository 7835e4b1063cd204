"""Running out of memory, Ctrl-C, and memory over time."""

import gc
import signal
import sys

import psutil
import pytest
import tiny
import torch
from tiny import assert_fused, greedy, result

from ipex_lowbit import optimize_model
from ipex_lowbit.backends.cpu import library

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses rlimits and timers")


def test_a_failed_allocation_raises_and_the_model_goes_on():
    import resource

    model = optimize_model(tiny.build("llama", num_attention_heads=36, head_dim=512))
    expected, limits = result(model, tiny.text()), resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30, limits[1]))
    try:
        with pytest.raises(MemoryError, match="scratch"):
            model(torch.ones(1, 20_000, dtype=torch.long))
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert torch.equal(result(model, tiny.text()), expected)
    assert_fused(model)


def test_ctrl_c_lands_inside_a_long_layer(monkeypatch):
    steps, native = [], library.core().step
    monkeypatch.setattr(library.core(), "step", lambda *args: steps.append(native(*args)) or steps[-1])
    model = optimize_model(tiny.build("llama", num_hidden_layers=1))
    expected, previous = result(model, tiny.text()), signal.signal(signal.SIGALRM, signal.default_int_handler)
    model.model.layers[0].register_forward_pre_hook(
        lambda module, args: signal.setitimer(signal.ITIMER_REAL, 0.7 * (args[0].shape[1] > 99)) and None
    )
    steps.clear()
    try:
        with pytest.raises(KeyboardInterrupt):
            model(torch.ones(1, 150_000, dtype=torch.long), logits_to_keep=1)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert 0 not in steps  # The layer never finished.
    assert torch.equal(result(model, tiny.text()), expected)


def test_a_paused_call_resumes_where_it_stopped(monkeypatch):
    steps, native = [], library.core().step
    monkeypatch.setattr(library.core(), "step", lambda *args: steps.append(native(*args)) or steps[-1])
    model, tokens = tiny.exact("llama", low_bit=None)[0], 4000
    while not any(steps):  # However fast the machine is.
        ids = tiny.text(1, tokens := 2 * tokens)["input_ids"]
        got = model(ids).logits
    assert tiny.error(got, tiny.build("llama")(ids).logits) < 1e-4


def test_memory_is_flat_over_a_thousand_generations():
    model, sizes = optimize_model(tiny.build("qwen2"), kv_cache="sym_int8"), []
    for count in (100, 1000):
        for index in range(count):
            greedy(model, tiny.text(2, 20 + index % 40), 2)
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[1] - sizes[0] < 4e6
