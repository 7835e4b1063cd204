"""The `generate` and `chat` commands."""

import argparse
import sys
from typing import Any

import torch

from ..measure.speed import peak_memory
from ..measure.text import read_text
from ..report import explain
from .conversation import Conversation, Turn, open_image
from .loading import add_model_arguments, at_least, load
from .streams import read_line, write_unicode


def add_commands(commands: Any) -> None:
    one = commands.add_parser("generate", help="stream one answer")
    many = commands.add_parser("chat", help="talk, a line at a time; /image FILE adds a picture, /quit ends")
    for parser, run in ((one, generate), (many, chat)):
        add_model_arguments(parser)
        parser.add_argument("--image", action="append", default=[], metavar="FILE")
        parser.add_argument("--system", metavar="TEXT")
        parser.add_argument("--max-new-tokens", type=at_least(1), default=256, metavar="N")
        parser.add_argument("--temperature", type=float, help="0 is greedy (default: the model's own settings)")
        parser.add_argument("--top-p", type=float)
        parser.add_argument("--seed", type=int)
        parser.add_argument("--lookahead", type=at_least(0), metavar="N", help="draft N tokens by prompt lookup")
        parser.set_defaults(run=run)
    prompt = one.add_mutually_exclusive_group(required=True)
    prompt.add_argument("-p", "--prompt", metavar="TEXT")
    prompt.add_argument("--prompt-file", metavar="FILE")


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
        f"answer: {turn.new_tokens} tokens{rate} | "
        f"weights {report.weight_bytes / 1e6:,.0f} MB, peak {peak_memory() / 1e6:,.0f} MB | {report.backend}]",
        file=sys.stderr,
    )


def generate(args: argparse.Namespace) -> None:
    prompt = read_text(args.prompt_file).strip() if args.prompt is None else args.prompt
    images = list(map(open_image, args.image))
    conversation = _start(args)
    _summarise(conversation, conversation.say(prompt, images))


def chat(args: argparse.Namespace) -> None:
    images = list(map(open_image, args.image))
    conversation = _start(args)
    while True:
        try:
            line = read_line("> ").strip()
        except EOFError:
            return
        if line == "/quit":
            return
        if line.startswith("/image "):
            try:
                if not conversation.takes_images:
                    raise ValueError("this model takes no images")
                path = line.removeprefix("/image ").strip()
                is_quoted = path[0] == path[-1] and path[0] in "\"'"  # A terminal quotes a file that is dropped on it.
                images.append(open_image(path[1:-1] if is_quoted else path))
            except ValueError as error:
                print(error, file=sys.stderr)  # The conversation goes on.
        elif line:
            _summarise(conversation, conversation.say(line, images))
            images = []
