"""The `convert` command."""

import argparse
from pathlib import Path
from typing import Any

from ..hf.auto import AutoModel
from ..hf.replacing import replacing
from ..hf.saving import write
from ..hf.sentence_files import find_sentence_files
from ..measure.text import read_text, token_windows
from ..prompts import tokenizer_of
from ..report import explain
from .loading import is_float, is_gguf, is_ours, load, load_processor


def convert(args: argparse.Namespace) -> None:
    if args.adapter is not None:
        raise ValueError(
            "a low-bit folder cannot hold an adapter: convert the model without --adapter, and give --adapter to the "
            "command that runs the folder"
        )
    if args.folder.resolve() == Path(args.model).resolve() and not is_ours(args):
        kind = "float" if is_float(args) else "original"
        raise ValueError(f"{args.folder} holds the {kind} model, which would be lost: name another folder")
    options: dict[str, Any] = {"static_activations": args.static_activations} if args.static_activations else {}
    if args.calibration:
        if is_gguf(args):
            raise ValueError("calibration needs a float model, not a GGUF file")
        text = read_text(args.calibration)
        options["calibration"] = token_windows(tokenizer_of(load_processor(args)), text, 512, args.calibration_windows)
    sentence = None if is_gguf(args) else find_sentence_files(args.model)
    if sentence is None and (args.folder / "modules.json").exists():
        raise ValueError(f"{args.folder} holds another model's modules.json, which would stay: name another folder")
    model, processor = load(args, AutoModel if sentence and sentence.pools else None, **options)
    with replacing(args.folder) as staging:
        write(model, staging)
        processor.save_pretrained(staging)
        if sentence:
            sentence.copy_to(staging)
    print(f"{explain(model)}\nSaved to {args.folder}")
