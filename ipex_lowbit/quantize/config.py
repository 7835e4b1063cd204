"""The options of a conversion, checked once, in the form that a checkpoint stores."""

import copy
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from ..errors import CheckpointError, unknown
from ..formats import Format, RotatedFormat, get_format
from ..state.codecs import get_codec
from ..transformers_internals import QuantizationConfigMixin, register_quantization_config

METHOD = "ipex_lowbit"
FORMAT_VERSION = 3  # A checkpoint is written in the lowest version that holds it.
ROLES = ("qkv", "out", "up", "down")


def _names(option: str, value: object) -> list[str]:
    names: list[Any] = [value] if isinstance(value, str) else list(value) if isinstance(value, Iterable) else [value]
    if value is not None and not all(isinstance(name, str) and name for name in names):
        raise ValueError(f"{option} takes a list of names, not {value!r}.")
    return [] if value is None else names


def _flag(option: str, value: object) -> bool:
    if value not in (True, False):
        raise ValueError(f"{option} is True or False, not {value!r}.")
    return bool(value)


@register_quantization_config(METHOD)
class LowBitConfig(QuantizationConfigMixin):
    """Holds the options of `optimize_model`, except `calibration`, for `from_pretrained(quantization_config=...)`."""

    def __init__(
        self,
        low_bit: str | None = "sym_int4",
        optimize_llm: bool = True,
        modules_to_not_convert: Iterable[str] | None = None,
        cpu_embedding: bool = False,
        *,
        kv_cache: str | None = None,
        overrides: Mapping[str, str] | None = None,
        smooth_alpha: float = 0.5,
        static_activations: Iterable[str] = (),
        **others: object,
    ) -> None:
        for name in others:
            raise unknown("option", name, OPTIONS)
        if overrides is not None and not isinstance(overrides, Mapping):
            raise ValueError(f"overrides is a dict such as {{'lm_head': 'sym_int8'}}, not {overrides!r}.")
        if not isinstance(smooth_alpha, int | float) or not 0 <= smooth_alpha <= 1:
            raise ValueError(f"smooth_alpha is a number from 0 to 1, not {smooth_alpha!r}.")
        self.quant_method = METHOD
        self.format_version = 1
        self.low_bit = None if low_bit is None else get_format(low_bit).name
        self.optimize_llm = _flag("optimize_llm", optimize_llm)
        self.modules_to_not_convert = _names("modules_to_not_convert", modules_to_not_convert)
        self.cpu_embedding = _flag("cpu_embedding", cpu_embedding)
        self.kv_cache = None if kv_cache is None else get_codec(kv_cache).name
        # The overrides are kept as pairs, since their order matters and JSON objects are saved sorted.
        self._overrides = [[name, get_format((overrides or {})[name]).name] for name in _names("overrides", overrides)]
        self.smooth_alpha = float(smooth_alpha)
        self.static_activations = _names("static_activations", static_activations)
        for role in self.static_activations:
            if role not in ROLES:
                raise unknown("static_activations entry", role, ROLES)
        if self.static_activations and "w8a8" not in (self.low_bit, *self.overrides.values()):
            raise ValueError(f"static_activations applies to w8a8 only, not to {self.low_bit}.")
        # These record what a conversion did. Loading follows them, so it does not depend on a release's defaults.
        self.modules: dict[str, list[str]] = {}
        self.tied: list[list[str]] = []
        self.ordered: list[str] = []  # These modules have an `input_order`.

    @property
    def overrides(self) -> dict[str, str]:
        return {pattern: name for pattern, name in self._overrides}  # noqa: C416 (the pairs are lists)

    @property
    def formats(self) -> list[Format]:
        """Lists the formats that the options name."""
        return [get_format(name) for name in (self.low_bit, *self.overrides.values()) if name]

    @property
    def has_rotated_format(self) -> bool:
        return any(isinstance(format, RotatedFormat) for format in self.formats)

    def rotation_of(self, names: Iterable[str]) -> Any:
        """Returns the rotation that was planned for the weight with these names, which a plain config never has."""
        return None

    def replace(self, **changes: Any) -> "LowBitConfig":
        """Returns a validated copy with some options changed."""
        changed = LowBitConfig(**{**{name: getattr(self, name) for name in OPTIONS}, **changes})
        changed.modules, changed.tied, changed.ordered = copy.deepcopy((self.modules, self.tied, self.ordered))
        changed.format_version = self.format_version
        return changed

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LowBitConfig) and self.to_dict() == other.to_dict()

    def to_dict(self) -> dict[str, Any]:
        saved = {name.lstrip("_"): value for name, value in copy.deepcopy(vars(self)).items()}
        return {name: value for name, value in saved.items() if value or name != "ordered"}  # It is new in version 3.

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        saved = {name: value for name, value in config_dict.items() if name != "quant_method"}
        version = saved.pop("format_version", 1)
        if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
            raise CheckpointError(
                f"The checkpoint has format version {version!r}, and this release reads up to version "
                f"{FORMAT_VERSION}. Upgrade ipex-lowbit if a newer release saved it."
            )
        try:
            modules = {
                get_format(name).name: _names("modules", names) for name, names in saved.pop("modules", {}).items()
            }
            tied = [_names("tied", names) for names in saved.pop("tied", [])]
            ordered = _names("ordered", saved.pop("ordered", []))
            config = cls(**{**saved, "overrides": dict(saved.get("overrides") or {})})
        except (AttributeError, TypeError, ValueError) as error:
            raise CheckpointError(f"The checkpoint's quantization_config is malformed: {error}") from error
        config.modules, config.tied, config.ordered, config.format_version = modules, tied, ordered, version
        config = config.replace(**{name: kwargs.pop(name) for name in OPTIONS if name in kwargs})
        return (config, kwargs) if return_unused_kwargs else config


class PlannedConfig(LowBitConfig):
    """Carries the rotations of one load through transformers to the quantizer. `replace` leaves them out."""

    def __init__(self, config: LowBitConfig, rotations: dict[str, Any]) -> None:
        self.__dict__ = {**vars(config)}
        self.rotations = rotations

    def rotation_of(self, names: Iterable[str]) -> Any:
        return next((self.rotations[name] for name in names if name in self.rotations), None)

    def to_dict(self) -> dict[str, Any]:
        return self.replace().to_dict()


OPTIONS = [name for name in inspect.signature(LowBitConfig).parameters if name != "others"]


def config_of(model: nn.Module) -> LowBitConfig | None:
    return vars(model).get("low_bit_config")
