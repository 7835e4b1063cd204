"""Stops a run whose figures would not be those of the fused layers and the engine."""

from typing import Any

from ipex_lowbit import explain


def require_fused(model: Any) -> float:
    """Call it after measuring. It returns the number of blocks, so that a `Worker` can run it as a measurement."""
    report = explain(model)
    if report.fallback_calls or not 0 < report.fused_blocks == report.total_blocks:
        raise RuntimeError(f"Some block calls took the stock forward:\n{report}")
    return report.fused_blocks


def require_engine(model: Any) -> float:
    """The same for a model whose last `generate`, if it had one, must have run on the engine."""
    blocks, report = require_fused(model), explain(model)
    if report.decode_loop == "transformers":
        raise RuntimeError(f"generate() took the stock loop, because {report.decode_loop_reason}.")
    return blocks
