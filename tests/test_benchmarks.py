"""A benchmark prints no figure that a stock forward had a part in."""

import argparse
import importlib
import shlex
import sys
from pathlib import Path

import pytest
import tiny

from ipex_lowbit import FallbackWarning, optimize_model
from ipex_lowbit.measure.speed import token_work


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module


def test_a_fallback_in_any_model_stops_the_run(benchmark, monkeypatch, capsys):
    generation, model = benchmark("generation"), optimize_model(tiny.build("llama"))
    monkeypatch.setattr(generation, "LOADED", {"1.7B": model})
    monkeypatch.setattr(sys, "argv", ["generation.py", "--only", "batch", "--rounds", "1"])
    generation.main()
    assert "of multiply-add peak" in capsys.readouterr().out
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


def test_any_llama_bench_is_a_peer(benchmark, tmp_path):
    peer, parser, script = benchmark("peer"), argparse.ArgumentParser(), tmp_path / "a fork.py"
    script.write_text(
        "import json, sys\n"
        "assert sys.argv[1:3] == ['-rtr', '1'] and sys.argv[4].endswith('135M-q8_0.gguf'), 'no such model'\n"
        "print('repacked', json.dumps([{'avg_ts': 12.5, 'stddev_ts': 0}]))"
    )
    peer.add_peer_flags(parser)
    command = shlex.join([sys.executable, str(script), "-rtr", "1"])
    (fork,) = peer.peers_of(parser, parser.parse_args(["--peer", str(tmp_path), "--llama-bench", "fork", command]))
    assert (fork.name, fork.rate("135M", "sym_int8", 2)) == ("fork", 12.5)
    with pytest.raises(RuntimeError, match="no such model"):
        fork.rate("135M", "sym_int4", 2)


def test_a_token_needs_only_the_experts_that_it_visits():
    model = tiny.build("granite-moe", num_hidden_layers=1)
    config, layer = model.config, model.model.layers[0]
    attention = sum(each.numel() for each in layer.self_attn.parameters() if each.ndim == 2)
    experts = 3 * config.intermediate_size * config.num_experts_per_tok + config.num_local_experts
    layers, head = attention + experts * config.hidden_size, config.vocab_size * config.hidden_size
    assert token_work(model) == pytest.approx((layers, head, 4 * (layers + head)))


@pytest.mark.parametrize(
    "name", ["accuracy", "architectures", "cores", "engine", "generation", "models", "sizes", "speed"]
)
def test_each_command_still_imports(name, benchmark):
    assert callable(benchmark(name).main)
