"""Turns a user's text into token ids. Text that spells a special token, such as `<|im_end|>`, stays text."""

import re
import secrets
from collections.abc import Iterable
from typing import Any

from tokenizers import pre_tokenizers
from torch import Tensor

# This goes inside each such spelling. It passes through any template, processor and normalizer unchanged, and the
# tokenizer takes it out only after it has looked for special tokens.
_MARK = secrets.token_hex(12)
_LEADING_SIGNS = re.compile(r"\W+(?=\w)|.", re.DOTALL)  # Most tokenizers would cut a text after these anyway.


def tokenizer_of(processor: Any) -> Any:
    return getattr(processor, "tokenizer", processor)


def special_tokens(tokenizer: Any) -> dict[int, str]:
    return {token: added.content for token, added in tokenizer.added_tokens_decoder.items() if added.special}


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(name) for name in names if len(name.strip()) > 1) or "(?!)")


class Prompter:
    """It adds a step to the processor's tokenizer, which should therefore not be saved.

    transformers' own `sanitize_control_tokens` leaves out the keys of objects, and fails in some image processors.
    """

    def __init__(self, processor: Any) -> None:
        self.processor, self.tokenizer = processor, tokenizer_of(processor)
        self.takes_images = hasattr(processor, "image_processor")
        templates = getattr(processor, "chat_template", None) or ""
        self.chat_template = "\n".join(templates.values()) if isinstance(templates, dict) else templates
        self._special_pieces = special_tokens(self.tokenizer)
        special = list(self._special_pieces.values())
        self._special_pieces.pop(self.tokenizer.unk_token_id, None)
        markup = [name for name in self.tokenizer.get_added_vocab() if name in self.chat_template]
        self._special, self._special_or_markup = _any_of(special), _any_of({*special, *markup})
        if backend := getattr(self.tokenizer, "backend_tokenizer", None):
            steps = [pre_tokenizers.Split(_MARK, "removed"), backend.pre_tokenizer]
            backend.pre_tokenizer = pre_tokenizers.Sequence([each for each in steps if each is not None])

    def _break(self, spelling: re.Match[str]) -> str:
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise ValueError(f"this model's tokenizer cannot read {spelling[0]} as text")
        return _LEADING_SIGNS.sub(lambda signs: signs[0] + _MARK, spelling[0], 1)

    def _marked(self, value: Any, spellings: re.Pattern[str]) -> Any:
        if isinstance(value, dict):
            return {self._marked(key, spellings): self._marked(each, spellings) for key, each in value.items()}
        if isinstance(value, list):
            return [self._marked(each, spellings) for each in value]
        count = int(isinstance(value, str))
        while count:  # One spelling may hold another.
            value, count = spellings.subn(self._break, value)
        return value

    def marked_messages(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Markup that is not special, such as `<think>`, stays a token only where the model wrote it."""
        return [
            self._marked(each, self._special if each["role"] == "assistant" else self._special_or_markup)
            for each in messages
        ]

    def marked_tools(self, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return self._marked(tools, self._special_or_markup)

    def text_ids(self, text: str) -> list[int]:
        """The ids of a plain text, between the special tokens that the tokenizer itself adds."""
        encoded = self.tokenizer(text, split_special_tokens=True, return_special_tokens_mask=True, verbose=False)
        ids: list[int] = []
        for token, is_added in zip(encoded["input_ids"], encoded["special_tokens_mask"], strict=True):
            # A Unigram vocabulary holds the special tokens as pieces too, and finds them in any text.
            spelling = None if is_added else self._special_pieces.get(token)
            ids += self.tokenizer.convert_tokens_to_ids(list(spelling)) if spelling else [token]
        return ids

    def render(self, messages: list[dict[str, Any]], **arguments: Any) -> str:
        return self.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **arguments)

    def chat_inputs(self, messages: list[dict[str, Any]], **arguments: Any) -> dict[str, Tensor]:
        """The model's inputs for the answer to marked messages. An image is a part with the key "image"."""
        return self.inputs(self.render(messages, **arguments), messages, add_special_tokens=False)

    def inputs(self, text: str, messages: list[dict[str, Any]], add_special_tokens: bool) -> dict[str, Tensor]:
        """The model's inputs for a text that is marked already, with the images of those messages."""
        parts = (part for each in messages if isinstance(each["content"], list) for part in each["content"])
        images = [part["image"] for part in parts if part["type"] == "image"]
        options = {"add_special_tokens": add_special_tokens, "return_tensors": "pt", "verbose": False}
        return dict(self.processor(text=[text], **({"images": [images]} if images else {}), **options))
