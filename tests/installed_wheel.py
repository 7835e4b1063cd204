"""An installed wheel runs on the native core. This is cibuildwheel's test, so it needs no network and no fixtures."""

import platform
import re
import subprocess
import sys
import sysconfig
import threading
from importlib import metadata
from pathlib import Path

import pytest
import threadpoolctl
import torch
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM

import ipex_lowbit
from ipex_lowbit import AutoModelForCausalLM, dequantize, explain, optimize_model
from ipex_lowbit.backends.cpu import library, openmp

pytestmark = pytest.mark.filterwarnings("error::ipex_lowbit.FallbackWarning")
IDS = torch.arange(3, 83).view(2, 40)


@pytest.fixture(autouse=True)
def two_threads():
    torch.set_num_threads(2)


def stock_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=500, **sizes)).eval()


def generate(model):
    """Returns the greedy tokens, and the logits that chose them."""
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(IDS, attention_mask=torch.ones_like(IDS), min_new_tokens=16, max_new_tokens=16, **options)
    return output.sequences, torch.stack(output.logits, 1)


def assert_native(model):
    report = explain(model)
    assert report.backend == f"cpu-{list(library.cores())[-1]}", report
    assert (report.fused_blocks, report.total_blocks, report.fallback_calls) == (2, 2, 0), report


def test_the_package_comes_from_a_wheel_for_any_python():
    installed = metadata.distribution("ipex-lowbit")
    assert Path(installed.locate_file("ipex_lowbit/__init__.py")).samefile(ipex_lowbit.__file__)
    assert "Tag: py3-none-" in installed.read_text("WHEEL") and "none-any" not in installed.read_text("WHEEL")
    assert [each.name for each in installed.files if {".so", ".pyd", ".dll", ".dylib"} & set(each.suffixes)] == [
        library.PATH.name
    ]


def test_the_core_has_fast_kernels_where_torch_has():
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    assert ("avx2" in library.cores()) == (is_x86 and torch.backends.cpu.get_cpu_capability().startswith("AVX"))


def test_generate_agrees_with_stock():
    model = optimize_model(stock_model(), "fp16", kv_cache="fp32")
    (tokens, logits), (expected_tokens, expected_logits) = generate(model), generate(dequantize(model))
    assert torch.equal(tokens, expected_tokens)
    torch.testing.assert_close(logits, expected_logits)
    assert_native(model)


@pytest.mark.parametrize("low_bit", ["sym_int4", "sym_int8"])
def test_low_bit_logits_agree_with_stock(low_bit):
    model = optimize_model(stock_model(), low_bit)
    tokens, logits = generate(model)
    expected = dequantize(model)(tokens[:, :-1]).logits[:, -logits.shape[1] :]
    assert (logits - expected).norm() < 0.02 * expected.norm()  # The kernels round activations to 8 bits.
    assert (logits - expected).abs().max() < 0.04 * expected.abs().max()
    assert_native(model)


def test_the_process_has_one_openmp_runtime():
    generate(optimize_model(stock_model()))
    loaded = [each["filepath"] for each in threadpoolctl.threadpool_info() if each["user_api"] == "openmp"]
    # transformers imports scikit-learn, which brings its own. On Windows torch also loads stubs, which have no threads.
    assert len([path for path in loaded if not re.search("sklearn|scikit_learn|libiompstubs", path)]) == 1, loaded
    openmp.torch_runtime().omp_set_num_threads(5)
    assert torch.get_num_threads() == 5


def test_threads_that_used_the_core_can_end():
    model, results = optimize_model(stock_model()), []
    for _ in range(8):
        thread = threading.Thread(target=lambda: results.append(generate(model)[0]))
        thread.start()
        thread.join()
    assert [each.tolist() for each in results] == [generate(model)[0].tolist()] * 8
    assert_native(model)


@pytest.mark.parametrize("shard", ["1GB", "300KB"])
def test_a_model_can_be_saved_over_the_folder_that_it_came_from(shard, tmp_path):
    """Windows refuses to replace or delete a file that is mapped."""
    stock_model().save_pretrained(tmp_path, max_shard_size=shard)
    models = [AutoModelForCausalLM.from_pretrained(tmp_path, load_in_low_bit="sym_int4")]
    expected = generate(models[0])[1]
    for _ in range(2):  # The first save replaces the float checkpoint, and the second a low-bit one.
        models[-1].save_pretrained(tmp_path, max_shard_size=shard)
        models.append(AutoModelForCausalLM.from_pretrained(tmp_path))
        assert not [path.name for path in tmp_path.iterdir() if path.name.startswith(".")]
    for path in tmp_path.iterdir():
        path.unlink()
    for model in models:
        assert torch.equal(generate(model)[1], expected)
        assert_native(model)


@pytest.mark.parametrize("shard", ["1GB", "300KB"])
def test_a_save_replaces_a_file_that_other_code_has_mapped(shard, tmp_path):
    stock_model().save_pretrained(tmp_path)
    mapped, model = load_file(tmp_path / "model.safetensors"), optimize_model(stock_model())
    for _ in range(2):
        model.save_pretrained(tmp_path, max_shard_size=shard)
        assert torch.equal(generate(AutoModelForCausalLM.from_pretrained(tmp_path))[1], generate(model)[1])
    torch.testing.assert_close(mapped, dict(stock_model().state_dict()), rtol=0, atol=0)
    del mapped
    model.save_pretrained(tmp_path)
    assert not list(tmp_path.glob(".*"))


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows locks a file that is open")
def test_a_save_that_meets_an_open_file_leaves_the_earlier_checkpoint(tmp_path):
    stock_model().save_pretrained(tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    for name in before:
        with (tmp_path / name).open("rb"), pytest.raises(PermissionError):
            optimize_model(stock_model()).save_pretrained(tmp_path)
        assert {path.name: path.read_bytes() for path in tmp_path.glob("[!.]*")} == before
        assert not (tmp_path / ".ipex_lowbit_previous").exists()


def test_doctor_passes_every_level():
    command = [Path(sysconfig.get_path("scripts"), "ipex-lowbit"), "doctor"]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    rows = {label: text.strip() for label, _, text in (line.partition("  ") for line in lines)}
    assert rows["cpu back end"].startswith(f"cpu-{list(library.cores())[-1]}, ")
    assert {rows[f"cpu: {level} kernels"] for level in library.cores()} == {"ok"}
