"""`/v1/chat/completions`."""

from .fields import ChatBody
from .route import Chats

__all__ = ["ChatBody", "Chats"]
