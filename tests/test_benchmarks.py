"""A benchmark prints no figure that a stock forward had a part in."""

import importlib
import sys
from pathlib import Path

import pytest
import tiny

from ipex_lowbit import FallbackWarning, optimize_model


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module


def test_a_fallback_in_any_model_stops_the_run(benchmark, monkeypatch, capsys):
    generation, model = benchmark("generation"), optimize_model(tiny.build("llama"))
    monkeypatch.setattr(generation, "LOADED", {"1.7B": model})
    monkeypatch.setattr(sys, "argv", ["generation.py", "--only", "batch", "--rounds", "1"])
    generation.main()
    assert "batch of 8" in capsys.readouterr().out
    model.model.layers[1].mlp.register_forward_hook(lambda *_: None)
    with pytest.warns(FallbackWarning), pytest.raises(RuntimeError, match="stock forward"):
        generation.main()
    assert not capsys.readouterr().out


def test_a_model_that_was_never_fused_stops_the_run(benchmark):
    with pytest.raises(RuntimeError, match="stock forward"):
        benchmark("fused").require_fused(optimize_model(tiny.build("llama"), optimize_llm=False))


def test_the_stock_loop_stops_the_run(benchmark):
    model = optimize_model(tiny.build("llama"))
    tiny.greedy(model, tiny.text(), num_beams=2)
    with pytest.raises(RuntimeError, match="stock loop"):
        benchmark("fused").require_engine(model)


@pytest.mark.parametrize("name", ["accuracy", "architectures", "engine", "generation", "models", "sizes", "speed"])
def test_each_command_still_imports(name, benchmark):
    assert callable(benchmark(name).main)
