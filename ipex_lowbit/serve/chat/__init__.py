"""`/v1/chat/completions`."""

from .fields import ChatBody
from .route import ChatRoute

__all__ = ["ChatBody", "ChatRoute"]
