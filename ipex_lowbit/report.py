"""`explain`: what a model runs on, and what was left out of the fast path."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import torch
from torch import nn

from . import backends
from .errors import Unsupported
from .fusion.guards import ENGINE_SLOT
from .fusion.guessing import may_be_layer
from .fusion.install import guessed_description
from .fusion.layer import SharedByLayers, fused_forward
from .models import is_described
from .nn.shards import ranks_of
from .nn.slots import has_matrix, slots_of
from .nn.weight import PackedWeight
from .quantize.config import LowBitConfig, config_of
from .quantize.packing import float_stacks
from .quantize.selection import select
from .quantize.sensitive import sensitive_modules
from .quantize.sharding import left_whole

_FLOAT_SINCE = "it was added or given float values after the model was optimized, or was saved as floats"


@dataclass(frozen=True, repr=False)
class Report:
    backend: str
    fused_blocks: int
    total_blocks: int
    weight_bytes: int
    quantized_fraction: float  # The share of all parameters, by count.
    fallback_calls: int
    kv_cache: str | None
    formats: dict[str, str]  # This and the next three are keyed by the name of a module or a stack of experts.
    format_reasons: dict[str, str]
    unfused: dict[str, str]
    left_float: dict[str, str]
    fallbacks: dict[str, int]  # The number of calls for each reason.
    notes: list[str]
    decode_loop: str | None = None  # The last generation ran the loop of the "engine", or of "transformers".
    decode_loop_reason: str | None = None  # Why the engine did not serve it.
    guessed: list[str] = field(default_factory=list)  # The fused blocks whose description was guessed and proved.
    rank: int = 0
    tp_size: int = 1  # With more than one rank, `weight_bytes` are this rank's.
    left_whole: dict[str, str] = field(default_factory=dict)  # Why a layer or a sublayer is not sharded.
    decode_graph: bool | None = None  # On a GPU, whether the engine's latest decode step ran as a graph.
    decode_graph_reason: str | None = None  # Why it did not.

    def __repr__(self) -> str:
        graph = "replayed" if self.decode_graph else f"none, because {self.decode_graph_reason}"
        rows = [
            ("backend", self.backend),
            *([("rank", f"{self.rank} of {self.tp_size}")] if self.tp_size > 1 else []),
            ("fused blocks", f"{self.fused_blocks} of {self.total_blocks}"),
            ("weights", f"{self.weight_bytes / 1e6:,.1f} MB, {self.quantized_fraction:.1%} of parameters quantized"),
            *((name, f"{count} modules") for name, count in Counter(self.formats.values()).items()),
            ("kv cache", self.kv_cache or "default"),
            (
                "decode loop",
                ", because ".join(filter(None, (self.decode_loop or "not run yet", self.decode_loop_reason))),
            ),
            *([] if self.decode_graph is None else [("decode graph", graph)]),
            ("fallback calls", str(self.fallback_calls)),
            *(("fallback", f"{count} calls: {reason}") for reason, count in self.fallbacks.items()),
            *(("other format", line) for line in _by_reason(self.format_reasons)),
            *(("guessed", line) for line in _by_reason(dict.fromkeys(self.guessed, "the description was guessed"))),
            *(("not fused", line) for line in _by_reason(self.unfused)),
            *(("not sharded", line) for line in _by_reason(self.left_whole)),
            *(("float", line) for line in _by_reason(self.left_float)),
            *(("note", note) for note in self.notes),
        ]
        width = max(len(label) for label, _ in rows)
        return "\n".join(f"{label:<{width}}  {text}" for label, text in rows)


def _by_reason(reasons: dict[str, str]) -> list[str]:
    grouped: dict[str, dict[str, None]] = defaultdict(dict)
    for name, reason in reasons.items():
        grouped[reason][re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)] = None
    return [
        f"{reason}: {', '.join(list(names)[:3])}{f' and {len(names) - 3} more' if len(names) > 3 else ''}"
        for reason, names in grouped.items()
    ]


def _is_known_layer(module: nn.Module) -> bool:
    return is_described(module) or fused_forward(module) is not None


def _blocks(model: nn.Module) -> dict[str, nn.Module]:
    """Finds the described and the guessed layers, and the members of any other stack of layers."""
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if "" in found or any(name.startswith(f"{outer}.") for outer in found):
            continue
        stacked = name and isinstance(model.get_submodule(name.rpartition(".")[0]), nn.ModuleList)
        stacked = stacked and not type(module).__name__.endswith("PatchMerger")  # Qwen3-VL lists its projectors.
        parts = list(module.modules())[1:]
        if _is_known_layer(module) or (
            stacked and any(map(has_matrix, parts)) and not any(map(_is_known_layer, parts))
        ):
            found[name] = module
    return found


def _why_unfused(layer: nn.Module, config: LowBitConfig | None, shared: SharedByLayers) -> str | None:
    try:
        if forward := fused_forward(layer):
            return forward.plan(layer).guards.hooked()
        if not is_described(layer) and not (config and config.optimize_llm and may_be_layer(layer)):
            return f"{type(layer).__name__} has no description"
        if not is_described(layer):
            guessed_description(layer, shared)
    except Unsupported as why:
        return str(why)
    if config is None:
        return "the model is not optimized"
    if "forward" not in vars(layer) and config.optimize_llm:
        return "it was added or changed after the model was optimized"
    return "its forward is replaced" if config.optimize_llm else "optimize_llm is off"


def _left_whole(root: nn.Module, prefix: str, blocks: dict[str, nn.Module]) -> dict[str, str]:
    unknown = {name: layer for name, layer in blocks.items() if not _is_known_layer(layer) and not ranks_of(layer)}
    reasons = {name: f"{type(layer).__name__} has no description" for name, layer in unknown.items()}
    return reasons | {prefix + name: reason for name, reason in left_whole(root).items()}


def explain(model: nn.Module) -> Report:
    """Reports a model's back end, its fused blocks and formats, and the reason for everything left unfused or float."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"explain takes a torch.nn.Module, not {type(model).__name__}.")
    root = next((module for module in model.modules() if config_of(module)), model)
    prefix = next(f"{name}." if name else "" for name, module in model.named_modules() if module is root)
    config, blocks = config_of(root), _blocks(model)
    shared = SharedByLayers()
    unfused = {name: why for name, layer in blocks.items() if (why := _why_unfused(layer, config, shared))}
    fallbacks = sum(
        (forward.fallbacks for layer in blocks.values() if (forward := fused_forward(layer))), Counter[str]()
    )
    selection, sensitive = select(root, config or LowBitConfig()), sensitive_modules(model)

    formats, left_float, counts, sizes = {}, {}, {}, {}
    for name, module in model.named_modules():
        for slot in slots_of(module):
            key = slot.name(name)
            if (weight := slot.packed) is not None:
                matrix = weight.matrix
                formats[key], counts[id(matrix.tie)] = matrix.format.name, weight.numel()
                sizes[id(matrix.tie), matrix.device] = matrix.nbytes + sum(
                    each.nbytes for each in matrix.scales.values()
                )
            else:
                left_float[key] = selection.kept.get(key.removeprefix(prefix), _FLOAT_SINCE)
        if not slots_of(module) and any(parameter.ndim > 1 for parameter in module.parameters(recurse=False)):
            left_float[name] = sensitive.get(module, f"{type(module).__name__} has no packed form")
    for name in float_stacks(model):
        left_float.setdefault(name, "only experts behind transformers' experts interface have a packed form")
    floats = [
        parameter
        for parameter in model.parameters()
        if parameter.is_floating_point() and type(parameter) is not PackedWeight
    ]
    engine = next((vars(module)[ENGINE_SLOT] for module in model.modules() if ENGINE_SLOT in vars(module)), None)
    outcome = engine.plan.engine.runner.graph_outcome if engine and engine.plan and engine.loop == "engine" else None
    quantized, ranks = sum(counts.values()), ranks_of(model)
    devices = dict.fromkeys(parameter.device for parameter in model.parameters()) or {torch.device("cpu"): None}
    return Report(
        backend="+".join(dict.fromkeys(map(backends.name_for, devices))),
        fused_blocks=len(blocks) - len(unfused),
        total_blocks=len(blocks),
        weight_bytes=sum(sizes.values()) + sum(parameter.nbytes for parameter in floats),
        quantized_fraction=quantized / max(1, quantized + sum(parameter.numel() for parameter in floats)),
        fallback_calls=fallbacks.total(),
        kv_cache=config.kv_cache if config else None,
        formats=formats,
        format_reasons={
            prefix + name: target.note
            for target in selection.targets
            for name in target.slots
            if target.note and formats.get(prefix + name) == target.format.name
        },
        unfused=unfused,
        left_float=left_float,
        fallbacks=dict(fallbacks),
        guessed=[name for name, layer in blocks.items() if name not in unfused and not is_described(layer)],
        notes=[note for device in devices for note in backends.notes_for(device)],
        decode_loop=engine and engine.loop,
        decode_loop_reason=engine and engine.reason,
        rank=ranks.rank if ranks else 0,
        tp_size=ranks.size if ranks else 1,
        left_whole=_left_whole(root, prefix, blocks) if ranks else {},
        decode_graph=outcome[0] if outcome else None,
        decode_graph_reason=outcome[1] if outcome else None,
    )
