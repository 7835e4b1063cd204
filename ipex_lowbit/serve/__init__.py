"""An HTTP server with OpenAI's API, over the engine's scheduler. It needs the `serve` extra."""

from .access import is_loopback
from .options import Options
from .server import Server, bound_socket

__all__ = ["Options", "Server", "bound_socket", "is_loopback"]
