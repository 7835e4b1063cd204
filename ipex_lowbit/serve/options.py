"""The settings of a server."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    model_name: str
    host: str
    api_key: str | None
    allowed_hosts: Sequence[str]
    allowed_origins: Sequence[str]
    context: int | None  # By default the model's.
    max_running: int
    max_queue: int
    prefix_bytes: int
    state_bytes: int | None  # By default half of the free memory.
