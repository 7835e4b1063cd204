"""Another tool's checkpoint that cannot be read is refused, with the way that works."""

import json

import pytest
import torch
from gguf_files import small_model
from safetensors.torch import save_file

from ipex_lowbit import AutoModelForCausalLM, CheckpointError, LowBitConfig

UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("changes", "method"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "gptq"),
        ({"quantization_config": {"quant_method": "unheard-of"}}, "unheard-of"),
        ({"quantization_config": {"load_in_8bit": True}}, "bitsandbytes"),
        ({"quantization_config": {"bits": 4}}, "does not name"),
        ({"text_config": {"quantization_config": {"quant_method": "fp8"}}}, "fp8"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "MLX"),
    ],
)
def test_a_foreign_quantization_config(tmp_path, changes, method):
    small_model().save_pretrained(tmp_path)
    (path := tmp_path / "config.json").write_text(json.dumps(json.loads(path.read_text()) | changes))
    for options in ({"load_in_4bit": True}, {"kv_cache": "fp8"}, {"quantization_config": LowBitConfig()}):
        with pytest.raises(CheckpointError, match=f"{method}.*original float model"):
            AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    with pytest.raises(CheckpointError, match=method):
        AutoModelForCausalLM.load_low_bit(tmp_path)


@pytest.mark.parametrize("options", [{}, {"load_in_4bit": True}])
@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("qweight", "model.safetensors"),
        ("weight_packed", "model.safetensors"),
        ("weight", "model.safetensors"),
        ("qweight", "pytorch_model.bin"),
    ],
)
def test_packed_tensors_that_no_config_mentions(tmp_path, name, file, options):
    model = small_model()
    model.config.save_pretrained(tmp_path)
    tensors = model.state_dict()
    tensors[f"{UP}.{name}"] = tensors.pop(f"{UP}.weight").to(torch.int8)
    (torch.save if file.endswith(".bin") else save_file)(dict(tensors), tmp_path / file)
    with pytest.raises(CheckpointError, match=f"{UP}.{name}.*original float model"):
        AutoModelForCausalLM.from_pretrained(tmp_path, **options)
