"""`from_pretrained(distributed_config=...)`. transformers starts the process group, and we make the shards.

A shard is made in host memory, and only then moves to its rank's device.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.distributed import DistributedConfig

from .. import transformers_internals as internals
from ..backends.ranks import RankGroup
from ..nn.slots import named_slots
from ..quantize.config import LowBitConfig
from ..quantize.shard_plan import ShardPlan, plan_shards
from ..quantize.sharding import apply_shards
from .arguments import GGUF_DTYPE
from .conversion import finish

_ARGUMENTS = ("distributed_config", "tp_size", "tp_plan")  # The last two are transformers' older spelling.


def check_distributed_config(config: DistributedConfig) -> None:
    for name in ("fsdp_size", "dp_replicate_size", "pp_size", "ep_size"):
        if (size := getattr(config, name)) > 1:
            raise ValueError(f"A low-bit model takes only tp_size in its distributed_config, and {name} is {size}.")
    if isinstance(config.tp_plan, dict) and config.tp_size > 1:
        raise ValueError("A low-bit model is sharded as its layers' descriptions say. Leave tp_plan out.")


def requested_config(arguments: dict[str, Any]) -> DistributedConfig | None:
    """Returns the config that the arguments of a load ask for, if it takes more than one process."""
    config, size, plan = map(arguments.get, _ARGUMENTS)
    if size is not None or plan is not None:
        if config is not None:
            raise ValueError("Pass either distributed_config or tp_size and tp_plan, not both.")
        config = DistributedConfig(tp_size=size, tp_plan=plan)
    config = DistributedConfig.from_dict(config) if isinstance(config, dict) else config
    if not isinstance(config, DistributedConfig | None):
        raise ValueError(f"distributed_config is a transformers.DistributedConfig, not {config!r:.40}.")
    return config if config is not None and config.tp_size * config.dp_size * config.pp_size > 1 else None


def shard(
    model: Any,
    config: LowBitConfig,
    device: torch.device,
    plan: ShardPlan | None = None,
    release: Callable[[Tensor], None] = lambda tensor: None,
) -> None:
    """Keeps this rank's shards of a model in host memory. `finish` and the move to the device must follow."""
    ranks = RankGroup.join(device)
    with ranks.together():
        plan = plan or plan_shards(model, ranks.rank, ranks.size)
        weights = [
            (
                name,
                slot.packed is not None and slot.packed.matrix.format,
                cut.whole if cut else tuple(slot.weight.shape),
            )
            for name, slot in named_slots(model)
            for cut in [plan.cuts.get(slot)]
        ]
        ranks.poll("the model and the options that they load", (weights, config.optimize_llm))
    apply_shards(model, plan, ranks, release)


def load_then_shard(load: Callable[[dict[str, Any]], Any], arguments: dict[str, Any]) -> Any:
    """Serves the loads that need the whole model first. `load` takes the arguments of a load in one process."""
    config = requested_config(arguments)
    arguments = {name: value for name, value in arguments.items() if name not in _ARGUMENTS}
    if config is None:
        return load(arguments)
    check_distributed_config(config)
    device, mesh = internals.start_ranks(config, arguments.get("device_map"))
    if device.type != "cpu" and arguments.get("dtype") is None and arguments.get("torch_dtype") is None:
        arguments["dtype"] = GGUF_DTYPE  # Any other load has its dtype by now.
    loaded = load(arguments)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    shard(model, model.low_bit_config, device)
    internals.mark_distributed(model, config, mesh)
    finish(model, model.low_bit_config)
    model.to(device)
    return loaded
