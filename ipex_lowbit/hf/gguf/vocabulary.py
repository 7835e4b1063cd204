"""A GGUF file's tokens, and which of them have a role."""

from collections import Counter
from dataclasses import dataclass

from gguf import TokenType

from ...errors import CheckpointError
from .metadata import Metadata

PREFIX = "tokenizer.ggml."
MAX_TOKEN_LENGTH = 1 << 12

_ROLES = {"unk": "unknown", "pad": "padding", "sep": "seperator"}  # GGUF itself spells it "seperator".
_ROLES |= {role: role for role in ("bos", "eos", "eot", "eom", "mask")}
_SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}
_NO_TOKEN = (1 << 32) - 1
# Most files give no id for the end of a turn, and llama.cpp goes by names such as these.
_TURN_ENDS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<EOT>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
)
# gpt-oss ends its turn with one of these. Its `<|end|>` closes only one message, such as the reasoning.
_HARMONY_ENDS = ("<|return|>", "<|call|>")


@dataclass(frozen=True)
class Vocabulary:
    ids: dict[str, int]
    tokens: list[str]
    roles: dict[str, int]  # This maps "bos", "eos" and so on to their ids, for the roles that the file has.
    stops: list[int]  # Generation ends after any of these.
    suppressed: list[int]
    control: list[int]  # These tokens are never split, and decoding may skip them.
    user_defined: list[int]  # These tokens are never split, and decode as ordinary text.


def _roles(metadata: Metadata, size: int) -> dict[str, int]:
    defaults = _SENTENCEPIECE_IDS if metadata.text(f"{PREFIX}model", None) == "llama" and size > 2 else {}
    roles = {}
    for role, name in _ROLES.items():
        key = f"{PREFIX}{name}_token_id"
        index = metadata.integer(key, defaults.get(role, _NO_TOKEN), least=-1, most=_NO_TOKEN)
        if index not in (-1, _NO_TOKEN):
            if index >= size:
                raise metadata.refusal(key, f"is not one of the {size} tokens")
            roles[role] = index
    return roles


def _stops(ids: dict[str, int], roles: dict[str, int]) -> list[int]:
    stops = [roles[role] for role in ("eos", "eot", "eom") if role in roles]
    stops += [ids[name] for name in _TURN_ENDS if name in ids]
    if all(name in ids for name in _HARMONY_ENDS):
        stops = [index for index in stops if index != ids.get("<|end|>")] + [ids[name] for name in _HARMONY_ENDS]
    return list(dict.fromkeys(stops))


def read_vocabulary(metadata: Metadata, size: int) -> Vocabulary:
    """Reads the vocabulary of an embedding with `size` rows. A file without tokens may still give ids for roles."""
    listed = metadata.texts(f"{PREFIX}tokens", [], most=size)
    tokens = [token or f"[EMPTY_{index}]" for index, token in enumerate(listed)]
    if max(map(len, tokens), default=0) > MAX_TOKEN_LENGTH:
        raise metadata.refusal(f"{PREFIX}tokens", f"has a token of more than {MAX_TOKEN_LENGTH} characters")
    ids = {token: index for index, token in enumerate(tokens)}
    if len(ids) < len(tokens):
        repeated = Counter(tokens).most_common(1)[0][0]
        raise CheckpointError(f"{metadata.path}: {PREFIX}tokens holds {repeated!r} more than once.")
    types = metadata.array(f"{PREFIX}token_type", [], integers=True, length=len(tokens))
    if not set(types) <= {0, *TokenType}:
        raise metadata.refusal(f"{PREFIX}token_type", "has a type that GGUF does not define")
    suppressed = metadata.array(f"{PREFIX}suppress_tokens", [], integers=True)
    if not all(0 <= index < size for index in suppressed):
        raise metadata.refusal(f"{PREFIX}suppress_tokens", f"has an id that is not one of the {size} tokens")

    roles = _roles(metadata, len(tokens) or size)
    stops = _stops(ids, roles)
    control = {index for index, kind in enumerate(types) if kind in (TokenType.CONTROL, TokenType.UNKNOWN)}
    control |= {*stops, *roles.values()}
    user_defined = {index for index, kind in enumerate(types) if kind == TokenType.USER_DEFINED} - control
    return Vocabulary(ids, tokens, roles, stops, suppressed, sorted(control), sorted(user_defined))
