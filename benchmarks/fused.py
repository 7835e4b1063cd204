"""Stops a run whose figures would not be those of the fused blocks."""

from typing import Any

from ipex_lowbit import explain


def require_fused(model: Any) -> float:
    """Call it after measuring. It returns the number of blocks, so that a `Worker` can run it as a measurement."""
    report = explain(model)
    if report.fallback_calls or not 0 < report.fused_blocks == report.total_blocks:
        raise RuntimeError(f"Some block calls took the stock forward:\n{report}")
    return report.fused_blocks
