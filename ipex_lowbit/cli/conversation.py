"""A conversation that keeps its KV cache from turn to turn."""

import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from transformers import MaxTimeCriteria, StoppingCriteriaList, TextStreamer

from ..prompts import Prompter, as_rgb
from ..transformers_internals import PER_TOKEN_INPUTS


def open_image(path: str) -> Image.Image:
    try:
        with Image.open(path) as image:
            return as_rgb(image)
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {path}: {error}") from None


class _TimingStreamer(TextStreamer):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []  # These are the times of the prompt and then of each step.
        self.answer: list[int] = []

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) > 1:
            self.answer += value.flatten().tolist()
        super().put(value)


@contextmanager
def _stopping_at_ctrl_c(streamer: _TimingStreamer) -> Iterator[StoppingCriteriaList]:
    """Gives criteria that Ctrl-C makes true, so that `generate` ends between two tokens and its cache is whole.

    Ctrl-C still raises `KeyboardInterrupt` before the first token, which may be a long wait, and the second time.
    """
    # A criterion of our own class would have the engine check the whole model for changes at every token.
    deadline = MaxTimeCriteria(math.inf)

    def stop(*_: object) -> None:
        if not streamer.answer or deadline.max_time < 0:
            raise KeyboardInterrupt
        deadline.max_time = -math.inf

    is_ours = threading.current_thread() is threading.main_thread()
    is_ours = is_ours and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if is_ours:
        signal.signal(signal.SIGINT, stop)
    try:
        yield StoppingCriteriaList([deadline])
    finally:
        if is_ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)


class Turn(NamedTuple):
    cached_tokens: int
    prompt_tokens: int
    prompt_seconds: float
    new_tokens: int
    new_seconds: float
    was_stopped: bool  # By Ctrl-C.


class Conversation:
    def __init__(self, model: Any, processor: Any, system: str | None, **options: Any) -> None:
        self.model, self.prompter, self.options = model, Prompter(processor), options
        self.takes_images = self.prompter.takes_images
        self.system = system
        self.clear()

    def clear(self) -> None:
        """Forgets all but the system prompt."""
        self.messages = [self._message("system", self.system)] if self.system else []
        self.cache: Any = None
        self.cached_ids = torch.empty(0, dtype=torch.long)

    def _message(self, role: str, text: str, images: Sequence[Image.Image] = ()) -> dict[str, Any]:
        parts = [*({"type": "image", "image": each} for each in images), {"type": "text", "text": text}]
        return {"role": role, "content": parts if self.takes_images else text}

    def _inputs(self) -> dict[str, Any]:
        prompter, messages = self.prompter, self.prompter.marked_messages(self.messages)
        if prompter.chat_template:
            inputs = prompter.chat_inputs(messages)
        else:
            parts = [
                part
                for message in messages
                for part in (message["content"] if self.takes_images else [{"text": message["content"]}])
            ]
            text = "\n".join(part["text"] if "text" in part else str(prompter.processor.image_token) for part in parts)
            inputs = prompter.inputs(text, messages, add_special_tokens=True)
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

    def _prompt(self, has_new_images: bool) -> tuple[dict[str, Any], Tensor, int]:
        """Returns the arguments for `generate`, the prompt's tokens, and how many of those the cache has."""
        inputs = self._inputs()
        ids = inputs["input_ids"][0].cpu()
        if not len(ids):
            raise ValueError("the prompt is empty")
        if cached := 0 if has_new_images else self._rewind(ids):  # The images are in the cache.
            return (
                {name: each for name, each in inputs.items() if name in PER_TOKEN_INPUTS} | {"cache": self.cache},
                ids,
                cached,
            )
        dtype = self.model.dtype
        return {name: each.to(dtype) if each.is_floating_point() else each for name, each in inputs.items()}, ids, 0

    def say(self, text: str, images: list[Image.Image]) -> Turn:
        """Streams the answer to standard output.

        Ctrl-C ends the answer, which stays as far as it got. Before its first token, Ctrl-C takes the message back and
        raises `KeyboardInterrupt`.
        """
        if images and not self.takes_images:
            raise ValueError(f"{type(self.model).__name__} takes no images")
        before, tokenizer = self.messages, self.prompter.tokenizer
        streamer = _TimingStreamer(tokenizer)
        try:
            self.messages = [*self.messages, self._message("user", text, images)]
            inputs, ids, cached = self._prompt(bool(images))
            start = time.perf_counter()
            with torch.inference_mode(), _stopping_at_ctrl_c(streamer) as criteria:
                output = self.model.generate(
                    **inputs,
                    **self.options,
                    streamer=streamer,
                    stopping_criteria=criteria,
                    return_dict_in_generate=True,
                )
            self.cache = None if self.model.config.is_encoder_decoder else output.get("cache")
            self.cached_ids = output.sequences[0, : self.cache.get_seq_length() if self.cache else 0].cpu()
            was_stopped = criteria[0].max_time < 0
        except KeyboardInterrupt:
            self.cache, self.cached_ids, was_stopped = None, self.cached_ids[:0], True  # It may be half written.
            if not streamer.answer:
                self.messages = before
                raise
            streamer.end()
        answer, first, last = streamer.answer, streamer.times[1], streamer.times[-1]
        self.messages.append(self._message("assistant", tokenizer.decode(answer, skip_special_tokens=True)))
        return Turn(cached, len(ids) - cached, first - start, len(answer), last - first, was_stopped)
