"""Compiles every Triton kernel with no GPU, as real models launch it, and reports its register spills.

The models run on the simulated device, where the kernels are noted and not run. `.ci/check-gpu` calls this with Intel's
Triton for Arc, and with the upstream one for NVIDIA, whose front end is as new as the one that Arc's users have.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests"))
os.environ["IPEX_LOWBIT_GRAPH"] = "0"

import simulated_xpu  # noqa: E402
import tiny  # noqa: E402

from ipex_lowbit import optimize_model  # noqa: E402
from ipex_lowbit.backends import verification  # noqa: E402
from ipex_lowbit.backends.xpu.device import kernels  # noqa: E402
from ipex_lowbit.backends.xpu.linear import layout_for  # noqa: E402
from ipex_lowbit.backends.xpu.self_test.matrices import compare_layout  # noqa: E402
from ipex_lowbit.formats import FORMATS  # noqa: E402
from ipex_lowbit.state.codecs import CODECS  # noqa: E402

A770 = {
    **{"name": "Intel(R) Arc(TM) A770 Graphics", "max_work_group_size": 1024, "max_num_sub_groups": 128},
    **{"sub_group_sizes": [8, 16, 32], "has_fp64": False, "has_bfloat16_conversions": False},
}
POINTEES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "uint8": "u8", "int8": "i8"}
POINTEES |= {"int32": "i32", "int64": "i64"}
HALF, BRAIN, FULL = torch.float16, torch.bfloat16, torch.float32


def sizes(width: int, heads: int, kv_heads: int, head_dim: int, **others: Any) -> dict[str, Any]:
    """A real model's width and heads. Its other sizes change no kernel, and stay small."""
    named = {"hidden_size": width, "num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    return named | {"intermediate_size": 512} | others


LLAMA = sizes(4096, 32, 8, 128, num_hidden_layers=1)
GPT_OSS = {"num_local_experts": 32, "num_experts_per_tok": 4, "intermediate_size": 64}
QWEN3_NEXT = {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128}
QWEN3_NEXT |= {"linear_value_head_dim": 128, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
QWEN3_NEXT |= {"num_experts": 512, "num_experts_per_tok": 10}
# Each has a family, its sizes, a dtype, a weight format and a cache format.
MODELS = [
    *(("llama", LLAMA, HALF, "sym_int4", cache) for cache in CODECS),
    ("llama", LLAMA, BRAIN, "rot4", "bf16"),
    ("mistral", sizes(8192, 64, 8, 128, num_hidden_layers=1), BRAIN, "sym_int4", "bf16"),
    ("llama-biased", sizes(896, 14, 2, 64), FULL, "asym_int4", "sym_int8"),
    ("phi", {"hidden_size": 2560, "num_attention_heads": 32, "num_key_value_heads": 32}, HALF, "w8a8", "fp16"),
    ("gemma3", sizes(2560, 8, 4, 256), BRAIN, "sym_int4", "sym_int8"),
    ("gemma2", sizes(2304, 8, 4, 256), BRAIN, "sym_int8", "bf16"),
    ("gemma4", sizes(1536, 8, 1, 256, global_head_dim=512), BRAIN, "sym_int4", "bf16"),
    ("gpt-oss", sizes(2880, 64, 8, 64, **GPT_OSS), BRAIN, "mxfp4", "bf16"),
    ("qwen3-next", sizes(2048, 16, 2, 256, **QWEN3_NEXT), BRAIN, "sym_int4", "bf16"),
    ("qwen3-moe", sizes(2048, 32, 4, 128, num_experts=128, num_experts_per_tok=8), HALF, "sym_int8", "fp16"),
    ("lfm2", {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 8}, BRAIN, "sym_int4", "bf16"),
    ("bert", {"hidden_size": 768, "num_attention_heads": 12}, HALF, "sym_int8", None),
    ("whisper", {"d_model": 384, "encoder_attention_heads": 6, "decoder_attention_heads": 6}, HALF, "sym_int8", None),
    ("mllama", {}, BRAIN, "sym_int4", "fp8_e4m3"),
]  # fmt: skip


class Variant(NamedTuple):
    """All that Triton compiles a kernel for."""

    kernel: Any
    signature: tuple[tuple[str, str], ...]
    constants: tuple[tuple[str, Any], ...]
    aligned: tuple[int, ...]
    threads: int

    @classmethod
    def of(cls, kernel: Any, args: tuple[Any, ...], named: dict[str, Any]) -> "Variant":
        values, signature, constants, aligned = dict(zip(kernel.arg_names, args, strict=False)) | named, {}, {}, []
        for number, parameter in enumerate(kernel.params):
            value, is_special = values[parameter.name], not parameter.do_not_specialize
            is_tensor = isinstance(value, torch.Tensor)
            if parameter.is_constexpr or value is None or (is_special and not is_tensor and value == 1):
                signature[parameter.name], constants[parameter.name] = "constexpr", value
                continue
            signature[parameter.name] = f"*{POINTEES[str(value.dtype)[6:]]}" if is_tensor else "i32"
            aligned += [number] * (is_special and (value.data_ptr() if is_tensor else value) % 16 == 0)
        return cls(
            kernel, tuple(signature.items()), tuple(constants.items()), tuple(aligned), named.get("threads", 128)
        )

    def compiled(self, target: GPUTarget) -> Any:
        attributes = {(number,): [["tt.divisibility", 16]] for number in self.aligned}
        source = ASTSource(self.kernel, dict(self.signature), dict(self.constants), attributes)
        return triton.compile(
            source, target, kernels().launcher.warp_options(self.threads, torch.device(target.backend))
        )


def model_run(family: str, changes: Any, dtype: torch.dtype, low_bit: str, cache: str | None) -> Callable[[], Any]:
    given, options = tiny.inputs(family), {"calibration": [tiny.text(1, 4)]} if low_bit == "rot4" else {}
    model = optimize_model(tiny.build(family, **changes), low_bit, kv_cache=cache, **options)
    if not model.can_generate():
        return lambda: model.to("xpu", dtype)(**tiny.on("xpu", given, dtype))
    return lambda: tiny.greedy(model.to("xpu", dtype), tiny.on("xpu", given, dtype), 2, suppress_tokens=[0])


def format_run(name: str) -> Callable[[], Any]:
    """A layout's self-test takes each of its ways."""
    arguments = FORMATS[name], HALF, simulated_xpu.XPU
    return lambda: compare_layout(layout_for(*arguments), *arguments)


def variants(wanted: str) -> dict[Variant, str]:
    """Maps each variant to the first model or format that launches it."""
    jobs = {f"{each[0]}, {each[3]}, {each[4]} cache": partial(model_run, *each) for each in MODELS}
    jobs |= {name: partial(format_run, name) for name in FORMATS}
    found: dict[Variant, str] = {}

    def note(name: str, kernel: Any, grid: Any, args: tuple[Any, ...], named: dict[str, Any]) -> None:
        found.setdefault(Variant.of(kernel, args, named), name)
        simulated_xpu.skip_kernel(kernel, grid, args, named)

    def trust(compare: Any, device: torch.device) -> None:
        if compare.__qualname__.startswith("triton_works"):
            compare()

    with tempfile.TemporaryDirectory() as folder:
        for name, job in jobs.items():
            if re.search(wanted, name):
                run = job()
                with pytest.MonkeyPatch.context() as patch, simulated_xpu.running(Path(folder), patch), torch.no_grad():
                    patch.setattr(verification, "_problem", trust)
                    patch.setattr(simulated_xpu, "interpret", partial(note, name))
                    run()
    return found


def spills_on_arc(variant: Variant) -> int:
    # It would build a parser of devices' names against SYCL, which only a real device needs.
    backend = triton.backends.backends["intel"].compiler.__init__.__globals__
    backend["compile_module_from_src"] = lambda *args: SimpleNamespace(parse_device_arch=lambda number: "")
    spirv = variant.compiled(GPUTarget("xpu", A770, 32)).asm["spv"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.spv").write_bytes(spirv)
        command = ["ocloc", "compile", "-spirv_input", "-file", "kernel.spv", "-device", "acm-g10"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode or "Build succeeded" not in done.stdout:
        raise RuntimeError(done.stdout + done.stderr)
    return max(map(int, re.findall(r"spilled around (\d+)", done.stdout + done.stderr)), default=0)


def spills_on_hopper(variant: Variant) -> int:
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(variant.compiled(GPUTarget("cuda", 90, 32)).asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return max(map(int, re.findall(r"STACK:(\d+)", usage))) // 4


TARGETS = {"acm-g10": spills_on_arc, "sm_90": spills_on_hopper}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--models", default="", help="a pattern for the names of the models and formats to take")
    parser.add_argument("--kernels", default="", help="a pattern for the names of the kernels to take")
    args = parser.parse_args()
    found = {
        each: name for each, name in variants(args.models).items() if re.search(args.kernels, each.kernel.__name__)
    }
    spills, problems = defaultdict(list), []
    for variant, name in found.items():
        kernel = variant.kernel.__name__
        try:
            count = TARGETS[args.target](variant)
        except Exception as error:
            problems.append(f"{kernel} for {name} does not compile: {error} {error.__cause__ or ''}")
        else:
            spills[kernel].append(count)
            print(f"{kernel} for {name}: {count} registers spilled", flush=True)
    sources = "".join(path.read_text() for path in (ROOT / "ipex_lowbit/backends/xpu/kernels").glob("*.py"))
    if not args.models and not args.kernels:
        problems += [
            f"no model launches {each}" for each in set(re.findall(r"launch\(\s*(_\w+)", sources)) - set(spills)
        ]
    print(f"\n{args.target}, Triton {triton.__version__}\n{'kernel':<20} variants  that spill  most registers spilled")
    for kernel, counts in sorted(spills.items()):
        print(f"{kernel:<20} {len(counts):>8}  {sum(map(bool, counts)):>10}  {max(counts):>22}")
    print(*problems, sep="\n\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
