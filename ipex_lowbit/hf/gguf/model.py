"""Fills a transformers model from a GGUF file, with packed weights or with floats."""

import copy
import warnings
from collections import Counter
from typing import Any

import gguf
import torch
import transformers
from torch import Tensor, nn

from ...errors import CheckpointError
from ...formats.matrix import PackedMatrix
from ...nn.convert import install
from ...quantize.config import LowBitConfig
from ...quantize.packing import check_kv_cache
from ...quantize.selection import check_patterns, matches, select
from ...transformers_internals import class_made_by, tqdm
from ..checkpoint import low_memory_init
from ..conversion import finish
from ..quantizer import register_with
from ..stored import refuse_mismatches
from .config import architecture_of, model_config
from .file import GgufFile
from .header import StoredTensor
from .rope import DIVISORS
from .tensors import decode, lossless_format, nearest_format, packed, read_rows
from .tokenizer import build_tokenizer
from .vocabulary import read_vocabulary


class GgufModel:
    """Checks a file's keys and the names and shapes of its tensors. It reads weights only when asked to load."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self.architecture, self.config = file, architecture_of(file), model_config(file)
        self.config.name_or_path = str(file.path.parent)
        self.sources = self._match_tensors()
        self.vocabulary = read_vocabulary(file.metadata, self.config.vocab_size)
        for role in ("bos", "eos", "pad"):
            setattr(self.config, f"{role}_token_id", self.vocabulary.roles.get(role))

    def _match_tensors(self) -> dict[str, StoredTensor | torch.Size]:
        """Maps each parameter to its stored tensor, or to its shape if it is a bias that no layer in the file has."""
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(self.config))
        names = gguf.get_tensor_name_map(self.architecture.tensor_names, self.config.num_hidden_layers)
        left = {name: tensor for name, tensor in self.file.tensors.items() if name != DIVISORS}
        kinds = {name.split(".", 2)[-1] for name in left}
        sources: dict[str, StoredTensor | torch.Size] = {}
        missing, misshapen = [], []
        for key, parameter in model.named_parameters():
            name = str(names.get_name(key, (".weight", ".bias")))
            if tensor := left.pop(name, None):
                sources[key] = tensor
                misshapen += [(key, tensor.shape, parameter.shape)] * (tensor.shape != parameter.shape)
            elif name.endswith(".bias") and name.split(".", 2)[-1] not in kinds:
                sources[key] = parameter.shape
            else:
                missing.append(key)
        refuse_mismatches(missing, misshapen)
        if left:
            raise CheckpointError(
                f"{self.file.path} holds tensors that {type(model).__name__} has no place for, "
                f"such as {next(iter(left))}."
            )
        return sources

    def change_config(self, changes: dict[str, Any]) -> None:
        """Applies changes to the config, and checks that the tensors still fit it."""
        if changes:
            self.config.update(changes)
            self.sources = self._match_tensors()

    def tokenizer(self) -> Any:
        return build_tokenizer(self.file, self.vocabulary, self.config.max_position_embeddings)

    def _rows(self, key: str, tensor: StoredTensor) -> Any:
        heads = {"q_proj": self.config.num_attention_heads, "k_proj": self.config.num_key_value_heads}
        return read_rows(tensor, heads.get(key.split(".")[-2]) if self.architecture.interleaved_heads else None)

    def _floats(self, key: str, dtype: torch.dtype) -> Tensor:
        if isinstance(source := self.sources[key], torch.Size):
            return torch.zeros(source, dtype=dtype)
        return decode(source, self._rows(key, source)).to(dtype)

    def _set_stops(self, model: Any) -> None:
        if model.can_generate():
            stops = self.vocabulary.stops
            model.generation_config.eos_token_id = stops if len(stops) > 1 else next(iter(stops), None)
            model.generation_config.suppress_tokens = self.vocabulary.suppressed or None

    def load_float(self, auto_class: Any, dtype: torch.dtype, *args: Any, **arguments: Any) -> Any:
        """Returns a stock model of the kind that `auto_class` makes. `arguments` go to its `from_pretrained`."""
        if (name := class_made_by(auto_class, self.config.model_type)) is None:
            raise CheckpointError(f"{self.file.path} holds a model that {auto_class.__name__} does not open.")
        state = {key: self._floats(key, dtype) for key in tqdm(list(self.sources), desc="Decoding weights")}
        loaded = getattr(transformers, name).from_pretrained(
            None, *args, config=self.config, state_dict=state, dtype=dtype, **arguments
        )
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.name_or_path = model.config.name_or_path = self.config.name_or_path
        if arguments.get("generation_config") is None:
            self._set_stops(model)
        return loaded

    def load_packed(self, options: dict[str, Any], dtype: torch.dtype, attn_implementation: str | None) -> Any:
        """Returns a packed model. `options["low_bit"]` sets every matrix's format; without it each keeps the file's."""
        config = LowBitConfig(**options)
        if config.static_activations:
            raise ValueError("static_activations needs calibration data, and that needs the original float model.")
        with low_memory_init():
            model = transformers.AutoModelForCausalLM.from_config(
                self.config, dtype=dtype, attn_implementation=attn_implementation
            )
        model.tie_weights()
        check_patterns(model, config)
        check_kv_cache(model, config)
        targets = {f"{target.name}.weight": target for target in select(model, config).targets}
        rounded = Counter[str]()
        for key, tensor in tqdm(list(self.sources.items()), desc="Loading weights"):
            if (target := targets.get(key)) is None or isinstance(tensor, torch.Size):
                owner, _, attribute = key.rpartition(".")
                setattr(model.get_submodule(owner), attribute, nn.Parameter(self._floats(key, dtype)))
                continue
            overridden = any(matches(pattern, name) for pattern in config.overrides for name in target.slots)
            if "low_bit" not in options and not overridden:
                target.format = nearest_format(tensor)
            if target.format is not lossless_format(tensor):
                rounded[f"{tensor.type.name} to {target.format.name}"] += 1
            layout, data = target.distinct[0].layout, packed(target, tensor, self._rows(key, tensor))
            install(target.distinct, layout.weight(PackedMatrix(target.format, layout.cols, data), dtype))
        model.tie_weights()
        if rounded:
            counts = ", ".join(f"{count} from {how}" for how, count in rounded.items())
            warnings.warn(f"{self.file.path.name}: tensors were rounded again: {counts}.", stacklevel=4)
        if "low_bit" not in options and targets:
            config.low_bit = Counter(target.format.name for target in targets.values()).most_common(1)[0][0]
        self._set_stops(model)
        register_with(model, config)
        finish(model.eval(), config)
        return model
