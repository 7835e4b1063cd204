"""The GPU back end: the torch runner over oneDNN's matmuls and Triton kernels. All but oneDNN also serves cuda."""

from .device import require_device, serves, why_no_triton
from .linear import embedding, project
from .runner import DeviceRunner

__all__ = ["DeviceRunner", "embedding", "project", "require_device", "serves", "why_no_triton"]
