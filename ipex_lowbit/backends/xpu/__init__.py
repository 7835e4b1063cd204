"""The GPU back end: oneDNN's matmuls, Triton kernels, and graphs that replay them. All but oneDNN also serves cuda."""

from .device import notes, require_device, serves, why_no_triton
from .linear import embedding, project
from .runner import DeviceRunner

__all__ = ["DeviceRunner", "embedding", "notes", "project", "require_device", "serves", "why_no_triton"]
