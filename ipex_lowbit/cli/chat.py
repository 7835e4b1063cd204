"""The `generate` and `chat` commands."""

import argparse
import sys
from typing import Any

import torch
from PIL import Image

from ..measure.speed import peak_memory
from ..measure.text import read_text
from ..report import explain
from .conversation import Conversation, Turn, open_image
from .loading import load
from .streams import line_reader, write_unicode


def _start(args: argparse.Namespace) -> Conversation:
    options: dict[str, Any] = {"max_new_tokens": args.max_new_tokens, "lookahead": args.lookahead}
    if sampling := {name: value for name in ("temperature", "top_p") if (value := getattr(args, name)) is not None}:
        options |= {"do_sample": False} if args.temperature == 0 else {"do_sample": True, **sampling}
    write_unicode()
    model, processor = load(args)
    if not model.can_generate():
        raise ValueError(f"{type(model).__name__} does not generate text")
    if args.seed is not None:
        torch.manual_seed(args.seed)
    return Conversation(model, processor, args.system, **options)


def _summarise(conversation: Conversation, turn: Turn) -> None:
    report = explain(conversation.model)
    cached = f" after {turn.cached_tokens} cached" if turn.cached_tokens else ""
    rate = f", {(turn.new_tokens - 1) / turn.new_seconds:.1f} tokens/s" if turn.new_seconds else ""
    print(
        f"[prompt: {turn.prompt_tokens} tokens{cached}, {turn.prompt_seconds:.2f} s | "
        f"answer: {turn.new_tokens} tokens{rate}{', stopped' * turn.was_stopped} | "
        f"weights {report.weight_bytes / 1e6:,.0f} MB, peak {peak_memory() / 1e6:,.0f} MB | {report.backend}]",
        file=sys.stderr,
    )


def generate(args: argparse.Namespace) -> int:
    prompt = read_text(args.prompt_file).strip() if args.prompt is None else args.prompt
    images = list(map(open_image, args.image))
    conversation = _start(args)
    _summarise(conversation, turn := conversation.say(prompt, images))
    return 130 if turn.was_stopped else 0


def _image(conversation: Conversation, path: str) -> Image.Image:
    if not conversation.takes_images:
        raise ValueError("this model takes no images")
    is_quoted = path[0] == path[-1] and path[0] in "\"'"  # A terminal quotes a file that is dropped on it.
    return open_image(path[1:-1] if is_quoted else path)


def chat(args: argparse.Namespace) -> None:
    images = list(map(open_image, args.image))
    conversation, read = _start(args), line_reader("> ")
    while True:
        try:
            line = read().strip()
            if line == "/quit":
                return
            if line == "/clear":
                conversation.clear()
                images = []
            elif line.startswith("/image "):
                try:
                    images.append(_image(conversation, line.removeprefix("/image ").strip()))
                except ValueError as error:
                    print(error, file=sys.stderr)  # The conversation goes on.
            elif line:
                try:
                    turn = conversation.say(line, images)
                except KeyboardInterrupt:
                    print("\n[stopped before the answer began, so that message is forgotten]", file=sys.stderr)
                    continue
                images = []
                _summarise(conversation, turn)
        except EOFError:
            return
        except KeyboardInterrupt:  # At a prompt it only drops what was typed.
            if not sys.stdin.isatty():
                raise
