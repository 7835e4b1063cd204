"""Makes one vector of a text's hidden states, as the model's sentence-transformers modules say."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from ..hf.config_file import read_json
from ..hf.sentence_files import SentenceFiles

# Each takes [tokens, width]. An older config has a flag for each, and their vectors are joined in this order.
_MODES: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    "cls": ("cls_token", lambda x: x[0]),
    "max": ("max_tokens", lambda x: x.amax(0)),
    "mean": ("mean_tokens", lambda x: x.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda x: x.sum(0) / len(x) ** 0.5),
    "weightedmean": ("weightedmean_tokens", lambda x: F.normalize(torch.arange(1.0, len(x) + 1), 1, 0) @ x),
    "lasttoken": ("lasttoken", lambda x: x[-1]),
}
_ACTIVATIONS = {"Identity": lambda x: x, "Tanh": torch.tanh, "ReLU": F.relu, "GELU": F.gelu}


def _read(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _modes(config: dict[str, Any]) -> list[str]:
    flagged = [name for name, (flag, _) in _MODES.items() if config.get(f"pooling_mode_{flag}")]
    modes = config.get("pooling_mode") or flagged or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    if unknown := [name for name in modes if name not in _MODES]:
        raise ValueError(f"the pooling mode {unknown[0]!r} is not supported")
    return modes


def _dense(folder: Path) -> Callable[[Tensor], Tensor]:
    config, saved = _read(folder / "config.json"), folder / "model.safetensors"
    name = config.get("activation_function", "Tanh").rpartition(".")[2]
    if name not in _ACTIVATIONS or config.get("use_residual"):
        raise ValueError(f"the Dense module in {folder} has a residual or an activation that is not supported")
    tensors = load_file(saved) if saved.exists() else torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True)
    weight, bias = tensors["linear.weight"].float(), tensors.get("linear.bias", torch.zeros(())).float()
    return lambda x: _ACTIVATIONS[name](weight @ x + bias)


@dataclass
class Pooling:
    modes: list[str]
    later_steps: list[Callable[[Tensor], Tensor]]
    prefix: str = ""  # It goes before every text.
    lowers_case: bool = False
    trained_length: int | None = None

    def __call__(self, states: Tensor) -> Tensor:
        vector = torch.cat([_MODES[name][1](states) for name in self.modes])
        for step in self.later_steps:
            vector = step(vector)
        return vector


def pooling_of(files: SentenceFiles | None) -> Pooling:
    """A model that is not made for sentence-transformers gets the mean, as it would there."""
    pooling = Pooling(["mean"], [])
    if files is None:
        return pooling
    settings, own = (
        _read(files.source / name) for name in ("config_sentence_transformers.json", "sentence_bert_config.json")
    )
    if "message" in (own.get("modality_config") or ()):
        raise ValueError("a sentence-transformers model that embeds through its chat template is not supported")
    pooling.prefix = (settings.get("prompts") or {}).get(settings.get("default_prompt_name"), "")
    pooling.lowers_case, pooling.trained_length = bool(own.get("do_lower_case")), own.get("max_seq_length")
    for folder, kind in files.modules:
        if kind == "Pooling":
            pooling.modes = _modes(config := _read(files.source / folder / "config.json"))
            if pooling.prefix and not config.get("include_prompt", True):
                raise ValueError("a default prompt that is left out of the pooling is not supported")
        elif kind == "Dense":
            pooling.later_steps.append(_dense(files.source / folder))
        elif kind == "Normalize":
            pooling.later_steps.append(lambda vector: F.normalize(vector, dim=0))
        elif kind != "Transformer":
            raise ValueError(f"the sentence-transformers module {kind} is not supported")
    return pooling
