"""The limit on the tokens of a request."""

from typing import Any

from ..prompts import Prompter
from . import limits
from .errors import ApiError, too_long

_UNKNOWN_CONTEXT = 2048
_NO_LIMIT = 1 << 40  # A tokenizer without a limit claims one that is far above this.


def model_context(model: Any, tokenizer: Any) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return positions or (tokenizer.model_max_length if tokenizer.model_max_length < _NO_LIMIT else _UNKNOWN_CONTEXT)


def chosen_context(asked: int | None, most: int, cause: str) -> int:
    if asked is not None and asked > most:
        raise ValueError(f"--context is {asked}, but {cause} holds {most} tokens")
    return asked or most


def check_characters(count: int, context: int, param: str) -> None:
    if count > (most := context * limits.CHARACTERS_PER_TOKEN):
        message = f"'{param}' has {count} characters. A maximum context length of {context} tokens allows {most}."
        raise too_long(message, param)


def check_ids(ids: list[int], vocabulary: int, context: int, param: str) -> None:
    if not ids:
        raise ApiError(f"'{param}' has no tokens.", param)
    if len(ids) > context:
        raise too_long(f"'{param}' has {len(ids)} tokens, and the maximum context length is {context}.", param)
    if min(ids) < 0 or max(ids) >= vocabulary:
        raise ApiError(f"'{param}' holds a token id that is not from 0 to {vocabulary - 1}.", param)


def ids_of(text: str | list[int], prompter: Prompter, vocabulary: int, context: int, param: str) -> list[int]:
    """Takes a text, or token ids that the client has made."""
    if not text:
        raise ApiError(f"'{param}' may not be empty.", param)
    if isinstance(text, str):
        check_characters(len(text), context, param)
    check_ids(ids := prompter.text_ids(text) if isinstance(text, str) else text, vocabulary, context, param)
    return ids
