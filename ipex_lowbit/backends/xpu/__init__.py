"""The GPU back end: the torch block over oneDNN's matmuls and Triton kernels. All but oneDNN also serves cuda."""

from .block import DeviceBlock
from .device import require_device, serves, why_no_triton
from .linear import embedding, project

__all__ = ["DeviceBlock", "embedding", "project", "require_device", "serves", "why_no_triton"]
