"""A conversation that keeps its KV cache from turn to turn."""

import time
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageOps
from torch import Tensor
from transformers import TextStreamer

from .loading import tokenizer_of

_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "cross_attention_mask")


def open_image(path: str) -> Image.Image:
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {path}: {error}") from None


class _TimingStreamer(TextStreamer):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []  # These are the times of the prompt and then of each step.

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)


class Turn(NamedTuple):
    cached_tokens: int
    prompt_tokens: int
    prompt_seconds: float
    new_tokens: int
    new_seconds: float


class Conversation:
    def __init__(self, model: Any, processor: Any, system: str | None, **options: Any) -> None:
        self.model, self.processor, self.options = model, processor, options
        self.takes_images = hasattr(processor, "image_processor")
        self.messages = [self._message("system", system)] if system else []
        self.images: list[Image.Image] = []
        self.cache: Any = None
        self.cached_ids = torch.empty(0, dtype=torch.long)

    def _message(self, role: str, text: str, images: int = 0) -> dict[str, Any]:
        return {
            "role": role,
            "content": [*[{"type": "image"}] * images, {"type": "text", "text": text}] if self.takes_images else text,
        }

    def _inputs(self) -> dict[str, Any]:
        templated = bool(getattr(self.processor, "chat_template", None))
        if templated:
            text = self.processor.apply_chat_template(self.messages, add_generation_prompt=True, tokenize=False)
        else:
            parts = [
                part
                for message in self.messages
                for part in (message["content"] if self.takes_images else [{"text": message["content"]}])
            ]
            text = "\n".join(part["text"] if "text" in part else str(self.processor.image_token) for part in parts)
        images = {"images": [self.images]} if self.images else {}
        inputs = self.processor(text=[text], **images, add_special_tokens=not templated, return_tensors="pt")
        return {name: value.to(self.model.device) for name, value in inputs.items()}

    def _rewind(self, ids: Tensor) -> int:
        """Crops the cache to the prefix that it shares with `ids`, and returns that length.

        The two can differ, because a chat template may rewrite the last answer.
        """
        length = min(len(self.cached_ids), len(ids) - 1)
        shared = int((self.cached_ids[:length] == ids[:length]).cumprod(0).sum())
        try:
            if shared and shared < len(self.cached_ids):
                self.cache.crop(shared - len(self.cached_ids))
        except RuntimeError:  # A sliding-window layer has already dropped those tokens.
            return 0
        return shared

    def say(self, text: str, images: list[Image.Image]) -> Turn:
        """Streams the answer to standard output."""
        if images and not self.takes_images:
            raise ValueError(f"{type(self.model).__name__} takes no images")
        self.messages.append(self._message("user", text, len(images)))
        self.images += images
        inputs = self._inputs()
        ids = inputs["input_ids"][0].cpu()
        if not len(ids):
            raise ValueError("the prompt is empty")
        cached = 0 if images else self._rewind(ids)
        if cached:  # The images are in the cache.
            inputs = {name: value for name, value in inputs.items() if name in _PER_TOKEN} | {"cache": self.cache}
        streamer, start = _TimingStreamer(tokenizer_of(self.processor)), time.perf_counter()
        with torch.inference_mode():
            output = self.model.generate(**inputs, **self.options, streamer=streamer, return_dict_in_generate=True)
        sequence, decoder_only = output.sequences[0].cpu(), not self.model.config.is_encoder_decoder
        answer = sequence[len(ids) if decoder_only else 1 :]
        self.messages.append(
            self._message("assistant", tokenizer_of(self.processor).decode(answer, skip_special_tokens=True))
        )
        self.cache = output.get("cache") if decoder_only else None
        self.cached_ids = sequence[: self.cache.get_seq_length() if self.cache else 0]
        first, last = streamer.times[1], streamer.times[-1]
        return Turn(cached, len(ids) - cached, first - start, len(answer), last - first)
