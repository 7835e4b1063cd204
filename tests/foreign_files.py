"""Writes folders in other tools' layouts, field by field, beside a float folder that holds the same values."""

import json
import re
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

FIXTURES = Path(__file__).with_name("fixtures") / "foreign"
LINEARS = r"(layers?|blocks|h)\.\d+\.(?!.*(gate|router)\.weight).*weight$"


def bit_stream(codes, bits):
    """Packs each row into int32 words, the first code in the lowest bits."""
    fields = np.unpackbits(codes.numpy().astype(np.uint8)[..., None], axis=-1, count=bits, bitorder="little")
    stream = np.pad(fields.reshape(len(codes), -1), ((0, 0), (0, -codes.shape[1] * bits % 32)))
    return torch.from_numpy(np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view(np.int32))


def integers(shape, bits, group_size, sym, shuffled=False):
    """Returns codes, zero points, scales, each input's group, and the values. Every product is exact in fp16."""
    rows, cols = shape
    groups = torch.arange(cols) // (cols if group_size == -1 else group_size)
    groups, size = groups[torch.randperm(cols)] if shuffled else groups, (rows, int(groups.max()) + 1)
    codes = torch.randint(2**bits, shape)
    zeros = torch.full(size, 2 ** (bits - 1)) if sym else torch.randint(2**bits, size)
    scales = torch.randint(16, 48, size) * 2.0 ** -(bits + 7)
    return codes, zeros, scales, groups, (codes - zeros[:, groups]) * scales[:, groups]


class Gptq:
    def __init__(self, bits=4, group_size=32, sym=True, desc_act=False, **others):
        self.config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
        self.config |= others

    def __call__(self, shape):
        bits, group_size, sym, desc_act = (self.config[name] for name in ("bits", "group_size", "sym", "desc_act"))
        codes, zeros, scales, groups, values = integers(shape, bits, group_size, sym, desc_act)
        zeros = zeros if self.config.get("checkpoint_format") == "gptq_v2" else (zeros - 1) % 2**bits
        tensors = {"qweight": bit_stream(codes, bits).T, "qzeros": bit_stream(zeros.T, bits), "scales": scales.T.half()}
        return tensors | {"g_idx": groups.int()}, values


class Awq:
    def __init__(self, group_size=32, **others):
        self.config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm"} | others

    @staticmethod
    def pack(codes):
        padded = torch.nn.functional.pad(codes.T, (0, -len(codes) % 8))
        return bit_stream(padded.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def __call__(self, shape):
        codes, zeros, scales, _, values = integers(shape, 4, self.config["group_size"], False)
        return {"qweight": self.pack(codes), "qzeros": self.pack(zeros), "scales": scales.T.half()}, values


def compressed_config(format, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


class PackQuantized:
    def __init__(self, bits=4, group_size=32, sym=True, actorder=None):
        self.options = bits, group_size, sym, actorder == "group"
        weights = {"num_bits": bits, "type": "int", "symmetric": sym, "actorder": actorder}
        weights |= {"strategy": "channel"} if group_size == -1 else {"strategy": "group", "group_size": group_size}
        self.config = compressed_config("pack-quantized", weights)

    def __call__(self, shape):
        (bits, _, sym, shuffled), (codes, zeros, scales, groups, values) = self.options, integers(shape, *self.options)
        tensors = {"weight_packed": bit_stream(codes, bits), "weight_scale": scales.bfloat16()}
        tensors |= {"weight_shape": torch.tensor(shape)} | ({"weight_g_idx": groups.int()} if shuffled else {})
        return tensors | ({} if sym else {"weight_zero_point": bit_stream(zeros.T, bits).T}), values


class IntQuantized:
    def __init__(self, static=False):
        self.static, weights = static, {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"}
        inputs = weights | {"strategy": "tensor" if static else "token", "dynamic": not static}
        self.config = compressed_config("int-quantized", weights, inputs)

    def __call__(self, shape):
        codes, _, scales, _, values = integers(shape, 8, -1, True)
        tensors = {"weight": (codes - 128).to(torch.int8), "weight_scale": scales}
        return tensors | ({"input_scale": torch.rand(1) * 0.02 + 0.04} if self.static else {}), values


class Fp8:
    def __init__(self, tile):
        self.tile, self.config = tile, {"quant_method": "fp8", "activation_scheme": "dynamic"}
        self.config |= {} if isinstance(tile, str) else {"weight_block_size": tile}

    def __call__(self, shape):
        height, width = (
            {"tensor": shape, "channel": (1, shape[1])}[self.tile] if isinstance(self.tile, str) else self.tile
        )
        rows, cols = torch.arange(shape[0]) // height, torch.arange(shape[1]) // width
        scales = torch.randint(16, 48, (int(rows[-1]) + 1, int(cols[-1]) + 1)) * 2.0**-15
        codes = (torch.randn(shape) * 120).clamp(-448, 448).to(torch.float8_e4m3fn)
        values = codes.float() * scales[rows][:, cols]
        if isinstance(self.tile, str):
            return {"weight": codes, "weight_scale": scales.squeeze(), "input_scale": torch.ones(())}, values
        return {"weight": codes, "weight_scale_inv": scales}, values


def edit_config(folder, change):
    config = json.loads((path := folder / "config.json").read_text())
    change(config)
    path.write_text(json.dumps(config))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {key: each.clone() for key, each in load_file(path).items()}
    change(tensors)
    save_file({key: each.contiguous() for key, each in tensors.items()}, path)


def write(folder, model, method, which=LINEARS, others=None):
    """Quantizes the matrices that `which` matches, and returns the stock model that has the same values.

    `others` maps patterns to other methods, or to None for matrices that stay float.
    """
    twin = folder.with_name(f"{folder.name}-float")
    for each in (folder, twin):
        model.save_pretrained(each)
    values = {}

    def quantize(tensors):
        for key in [key for key, each in tensors.items() if each.ndim == 2 and re.search(which, key)]:
            if own := next((each for pattern, each in (others or {}).items() if pattern in key), method):
                is_conv1d = model.config.model_type == "gpt2"
                parts, value = own(tensors.pop(key).shape[:: -1 if is_conv1d else 1])
                values[key] = value.T if is_conv1d else value
                tensors.update({key.removesuffix("weight") + part: each for part, each in parts.items()})

    edit_tensors(folder, quantize)
    edit_config(folder, lambda config: config.update(quantization_config=method.config))
    edit_tensors(twin, lambda tensors: tensors.update(values))
    stock = getattr(transformers, type(model).__name__)
    return stock.from_pretrained(twin, dtype=torch.float32, attn_implementation="eager").requires_grad_(False)
