"""Holds a model to a JSON schema, through llguidance's token masks."""

import json
import re
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import llguidance
import llguidance.hf
import numpy as np
import torch
from torch import Tensor

from ..errors import ApiError
from .schemas import Schema, narrowed

# With free white space a small model may never come to the next value.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_QUOTED_GRAMMAR = re.compile(r"^at \d+\(\d+\): |\n\s*\d+ \| .*|<non-verbose/>", re.DOTALL)
# Otherwise llguidance spells out all the text that must follow, and a pattern can ask for gigabytes of it.
_OPTIONS = '%llguidance {"no_forcing": true}\n'


def _json_rule(schema: Schema, param: str) -> str:
    return f"%json {json.dumps(narrowed(schema, param) | {'x-guidance': _LAYOUT})}"


def call_opening(name: str) -> str:
    """A tool call under `Grammars.for_calls` is this, then the arguments, and then a closing brace."""
    return f'{{"name": {json.dumps(name)}, "arguments": '


class Grammar(NamedTuple):
    """A compiled grammar, which each choice follows with a `Mask` of its own."""

    matcher: llguidance.LLMatcher
    param: str  # The request's field that it comes from.


class Mask:
    """A logits processor that bans every token with which the text could not go on."""

    def __init__(self, grammar: Grammar, prompt_length: int) -> None:
        self._matcher, self._param, self._read = grammar.matcher.deep_copy(), grammar.param, prompt_length

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        self._matcher.consume_tokens(ids[0, self._read :].tolist())
        self._read = ids.shape[1]
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        _check(self._matcher, self._param)
        banned = np.unpackbits(~bits, count=scores.shape[1], bitorder="little").view(bool)
        return scores.masked_fill_(torch.from_numpy(banned).to(scores.device), -torch.inf)


def _check(matcher: llguidance.LLMatcher, param: str) -> None:
    if matcher.is_error():
        reason = " ".join(_QUOTED_GRAMMAR.sub("", matcher.get_error()).split())[:400]
        raise ApiError(f"The schema in '{param}' cannot be enforced: {reason}", param)


class Grammars:
    def __init__(self, tokenizer: Any, vocabulary: int, end_tokens: Collection[int]) -> None:
        self._tokenizer, self._vocabulary, self._end_tokens = tokenizer, vocabulary, sorted(end_tokens)

    @cached_property
    def _tokens(self) -> llguidance.LLTokenizer:
        size = max(self._vocabulary, len(self._tokenizer))
        return llguidance.hf.from_tokenizer(self._tokenizer, size, self._end_tokens)

    def _compile(self, lark: str, param: str) -> Grammar:
        try:
            tokens = self._tokens
        except ValueError as error:
            raise ApiError(f"'{param}' cannot be enforced with this model's tokenizer: {error}", param) from None
        quiet = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(tokens, _OPTIONS + lark, log_level=0, limits=quiet)
        matcher.compute_bitmask()
        _check(matcher, param)
        return Grammar(matcher, param)

    def for_schema(self, schema: Schema, param: str) -> Grammar:
        return self._compile(f"start: {_json_rule(schema, param)}", param)

    def for_calls(self, schemas: Mapping[str, Schema]) -> Grammar:
        """One call of any of the tools, whose schemas are given by their names."""
        calls = [f'{json.dumps(call_opening(name))} arguments_{number} "}}"' for number, name in enumerate(schemas)]
        rules = [f"arguments_{number}: {_json_rule(schema, 'tools')}" for number, schema in enumerate(schemas.values())]
        return self._compile("\n".join([f"start: {' | '.join(calls)}", *rules]), "tools")

    def accepts(self, grammar: Grammar, text: str) -> bool:
        matcher = grammar.matcher.deep_copy()
        tokens = self._tokens.greedy_tokenize(text)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()
