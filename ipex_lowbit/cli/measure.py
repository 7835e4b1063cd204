"""The `bench` and `eval` commands, which compare a low-bit model with its float original."""

import argparse
import json
from functools import partial
from statistics import median
from typing import Any

import torch

from ..measure.quality import compare, log_probabilities
from ..measure.speed import Worker, decode_rate, median_ratio, prefill_rate, take_turns
from ..measure.table import table
from ..measure.text import read_text, token_windows
from ..report import explain
from .loading import add_model_arguments, at_least, auto_class, is_float, load, options_from, placement, tokenizer_of


def add_commands(commands: Any) -> None:
    speed = commands.add_parser("bench", help="speed and memory against float")
    speed.add_argument("--prompt-tokens", type=at_least(1), default=512, metavar="N")
    speed.add_argument("--new-tokens", type=at_least(1), default=64, metavar="N")
    speed.add_argument("--rounds", type=at_least(1), default=3, metavar="N")
    accuracy = commands.add_parser("eval", help="KL divergence and perplexity against float")
    accuracy.add_argument("--text", required=True, metavar="FILE")
    accuracy.add_argument("--window", type=at_least(2), default=512, metavar="TOKENS")
    accuracy.add_argument("--windows", type=at_least(1), default=8, metavar="N")
    for parser, run in ((speed, bench), (accuracy, evaluate)):
        add_model_arguments(parser)
        parser.add_argument("--reference", metavar="MODEL", help="the float model, if the first is low-bit already")
        parser.add_argument("--json", action="store_true")
        parser.set_defaults(run=run)


def _reference(args: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    name = args.reference or args.model
    if not is_float(argparse.Namespace(model=name)):
        raise ValueError(f"{name} is low-bit already: name its float original with --reference")
    return name, {"dtype": torch.float32, **placement(args)}


def _show(args: argparse.Namespace, rows: list[dict[str, Any]]) -> None:
    print(json.dumps(rows, indent=1) if args.json else table(rows))


def bench(args: argparse.Namespace) -> None:
    name, float_options = _reference(args)
    with (
        Worker(args.model, args.threads, **options_from(args)) as ours,
        Worker(name, args.threads, **float_options) as stock,
    ):
        workers = {"low-bit": ours, "float32": stock}
        rows: dict[str, dict[str, Any]] = {}
        for label, worker in workers.items():
            worker.warm_up()
            load = worker.load
            rows[label] = {
                "model": label,
                "backend": load.backend,
                "weights_mb": load.weight_bytes / 1e6,
                "load_peak_mb": load.peak_bytes / 1e6,
            }
        for phase, rate, tokens in (
            ("prefill", prefill_rate, args.prompt_tokens),
            ("decode", decode_rate, args.new_tokens),
        ):
            rates = take_turns(
                {label: partial(worker.measure, rate, tokens) for label, worker in workers.items()}, args.rounds
            )
            for label, row in rows.items():
                row |= {
                    f"{phase}_tokens_per_s": median(rates[label]),
                    f"{phase}_ratio": median_ratio(rates[label], rates["float32"]),
                }
    _show(args, list(rows.values()))


def evaluate(args: argparse.Namespace) -> None:
    text, (name, float_options) = read_text(args.text), _reference(args)
    model, processor = load(args)
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ValueError(f"eval scores decoder-only language models, and {type(model).__name__} is not one")
    length = min(args.window, getattr(model.config, "max_position_embeddings", args.window))
    windows = token_windows(tokenizer_of(processor), text, length, args.windows)
    stock = auto_class(argparse.Namespace(**vars(args) | {"model": name})).from_pretrained(name, **float_options)
    quality = compare(model, map(partial(log_probabilities, stock), windows), windows)
    tokens = sum(window.shape[1] for window in windows)
    ours = {
        "model": "low-bit",
        "backend": explain(model).backend,
        "tokens": tokens,
        "kl": quality.kl,
        "perplexity": quality.perplexity,
    }
    _show(
        args,
        [ours, ours | {"model": "float32", "backend": "stock", "kl": 0.0, "perplexity": quality.reference_perplexity}],
    )
