"""The `bench` and `eval` commands, which compare a low-bit model with its float original."""

import argparse
import json
import os
from contextlib import ExitStack
from functools import partial
from statistics import median
from typing import Any

import torch

from ..hf.adapter import add_adapter
from ..hf.auto import AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq
from ..measure.quality import compare, log_probabilities
from ..measure.speed import Worker, decode_rate, median_ratio, prefill_rate, take_turns
from ..measure.table import table
from ..measure.text import read_text, token_windows
from ..prompts import tokenizer_of
from ..report import explain
from .loading import auto_class, is_float, is_gguf, load, options_from, placement, threads_of


def _reference(args: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    name = args.reference or args.model
    if not is_float(argparse.Namespace(model=name)):
        raise ValueError(f"{name} is low-bit already: name its float original with --reference")
    return name, {"dtype": torch.float32, **placement(args)}


def _show(args: argparse.Namespace, rows: list[dict[str, Any]]) -> None:
    print(json.dumps(rows, indent=1) if args.json else table(rows))


def bench(args: argparse.Namespace) -> None:
    if is_gguf(args) and not os.path.isfile(args.model):
        raise ValueError(f"no such model: there is no file {args.model}")
    if not is_gguf(args) and auto_class(args) in (AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq):
        raise ValueError(f"bench measures causal language models, and {args.model} has an encoder and a decoder")
    models = {"low-bit": (args.model, options_from(args))}
    if args.reference or is_float(args):
        models["float32"] = _reference(args)
    with ExitStack() as stack:
        workers = {
            label: stack.enter_context(Worker(name, threads_of(args), args.adapter, **options))
            for label, (name, options) in models.items()
        }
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
                row[f"{phase}_tokens_per_s"] = median(rates[label])
                if "float32" in rates:
                    row[f"{phase}_ratio"] = median_ratio(rates[label], rates["float32"])
    _show(args, list(rows.values()))


def evaluate(args: argparse.Namespace) -> None:
    text, (name, float_options) = read_text(args.text), _reference(args)
    model, processor = load(args)
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ValueError(f"eval scores decoder-only language models, and {type(model).__name__} is not one")
    length = min(args.window, getattr(model.config, "max_position_embeddings", args.window))
    windows = token_windows(tokenizer_of(processor), text, length, args.windows)
    stock = auto_class(argparse.Namespace(**vars(args) | {"model": name})).from_pretrained(name, **float_options)
    if args.adapter is not None:
        add_adapter(stock, args.adapter)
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
