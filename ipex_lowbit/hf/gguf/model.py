"""Fills a transformers model from a GGUF file, with packed weights or with floats."""

import math
import warnings
from collections import Counter
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn

from ...errors import CheckpointError
from ...nn.convert import install
from ...nn.slots import slot_of
from ...quantize.config import LowBitConfig
from ...quantize.packing import check_kv_cache
from ...quantize.selection import check_patterns, override, select
from ...quantize.small_models import warn_if_coarse
from ...transformers_internals import class_made_by, tqdm
from ..checkpoint import low_memory_init
from ..conversion import finish
from ..drafts import plan_load
from ..quantizer import register_with
from .config import family_of, model_config
from .file import GgufFile
from .keys import Keys
from .matching import match_tensors
from .packing import lossless_format, nearest_format, packed, type_names
from .sources import Source
from .tokenizer import build_tokenizer
from .vocabulary import read_vocabulary


class GgufModel:
    """Checks a file's keys and the names and shapes of its tensors. It reads weights only when asked to load."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self.family, self.keys = file, family_of(file), Keys(file)
        self.config = model_config(self.keys, self.family)
        self.config.name_or_path = str(file.path.parent)
        self.sources = match_tensors(self.keys, self.family, self.config)
        self.vocabulary = read_vocabulary(file.metadata, self.config.vocab_size)
        for role in ("bos", "eos", "pad"):
            setattr(self.config, f"{role}_token_id", self.vocabulary.roles.get(role))

    def change_config(self, changes: dict[str, Any]) -> None:
        """Applies changes to the config, and checks that the tensors still fit it."""
        if changes:
            self.config.update(changes)
            self.sources = match_tensors(self.keys, self.family, self.config)

    def tokenizer(self) -> Any:
        return build_tokenizer(self.file, self.vocabulary, self.config.max_position_embeddings)

    @property
    def code_bits(self) -> int:
        """Returns the width of most weights in the formats that keep their values, or 0 if most have no such format."""
        counts = Counter[int]()
        for source in self.sources.values():
            format = lossless_format(source) if source.tensors else None
            counts[format.code_bits if format else 0] += math.prod(source.shape)
        return counts.most_common(1)[0][0]

    def _sources_of(self, model: Any) -> list[tuple[str, Source]]:
        """Lists the sources by the keys of a causal language model, or of its base model alone."""
        prefix = f"{model.base_model_prefix}." if model.base_model is model else ""
        return [(key.removeprefix(prefix), source) for key, source in self.sources.items() if key.startswith(prefix)]

    def _set_stops(self, model: Any) -> None:
        if model.can_generate():
            stops = self.vocabulary.stops
            model.generation_config.eos_token_id = stops if len(stops) > 1 else next(iter(stops), None)
            model.generation_config.suppress_tokens = self.vocabulary.suppressed or None

    def load_float(self, auto_class: Any, dtype: torch.dtype, *args: Any, **arguments: Any) -> Any:
        """Returns a stock model of the kind that `auto_class` makes. `arguments` go to its `from_pretrained`."""
        if (name := class_made_by(auto_class, self.config.model_type)) is None:
            raise CheckpointError(f"{self.file.path} holds a model that {auto_class.__name__} does not open.")
        state = {key: source.floats(dtype) for key, source in tqdm(list(self.sources.items()), desc="Decoding weights")}
        if self.family.attention and arguments.get("attn_implementation") is None:
            arguments["attn_implementation"] = self.family.attention
        loaded = getattr(transformers, name).from_pretrained(
            None, *args, config=self.config, state_dict=state, dtype=dtype, **arguments
        )
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.name_or_path = model.config.name_or_path = self.config.name_or_path
        if arguments.get("generation_config") is None:
            self._set_stops(model)
        return loaded

    def load_packed(
        self, auto_class: Any, options: dict[str, Any], dtype: torch.dtype, attn_implementation: str | None
    ) -> Any:
        """Returns a packed model. `options["low_bit"]` sets every matrix's format; without it each keeps the file's."""
        config = LowBitConfig(**options)
        if config.static_activations:
            raise ValueError("static_activations needs calibration data, and that needs the original float model.")
        load = partial(
            self._load_packed,
            auto_class,
            keeps_formats="low_bit" not in options,
            attn_implementation=attn_implementation,
        )
        if config.has_rotated_format:
            config = plan_load(partial(load, dtype=torch.float32), config, None)
        return load(config, dtype=dtype)

    def _load_packed(
        self,
        auto_class: Any,
        planned: LowBitConfig,
        keeps_formats: bool,
        dtype: torch.dtype,
        attn_implementation: str | None,
    ) -> Any:
        config = planned.replace()
        with low_memory_init():
            model = auto_class.from_config(
                self.config, dtype=dtype, attn_implementation=attn_implementation or self.family.attention
            )
        model.tie_weights()
        check_patterns(model, config)
        check_kv_cache(model, config)
        targets = {target.distinct[0].key(target.name): target for target in select(model, config).targets}
        rounded, from_floats = Counter[str](), []
        for key, source in tqdm(self._sources_of(model), desc="Loading weights"):
            if (target := targets.get(key)) is None:
                (module, leaf), values = slot_of(model, key), source.floats(dtype)
                setattr(module, leaf, values if leaf in module._buffers else nn.Parameter(values))
                continue
            if keeps_formats and not override(config, target.slots):
                target.format = nearest_format(source)
            target.rotation = planned.rotation_of(target.slots)
            if target.format is not lossless_format(source):
                rounded[f"{' and '.join(type_names(source))} to {target.format.name}"] += 1
            if set(type_names(source)) <= {"F32", "F16", "BF16"}:
                from_floats.append(target.format)
            install(target.distinct, target.distinct[0].layout.weight(packed(target, source), dtype))
        model.tie_weights()
        if rounded:
            counts = ", ".join(f"{count} from {how}" for how, count in rounded.items())
            warnings.warn(f"{self.file.path.name}: tensors were rounded again: {counts}.", stacklevel=5)
        if 2 * len(from_floats) > len(targets):
            warn_if_coarse(model, from_floats)
        if keeps_formats and targets:
            config.low_bit = Counter(target.format.name for target in targets.values()).most_common(1)[0][0]
        self._set_stops(model)
        register_with(model, config)
        finish(model.eval(), config)
        return model
