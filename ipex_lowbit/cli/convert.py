"""The `convert` command."""

import argparse
from pathlib import Path
from typing import Any

from ..hf.auto import AutoModel
from ..hf.replacing import replacing
from ..hf.saving import write
from ..hf.sentence_files import find_sentence_files
from ..measure.text import read_text, token_windows
from ..quantize.config import ROLES
from ..report import explain
from .loading import add_model_arguments, at_least, is_float, is_gguf, is_ours, load, load_processor, tokenizer_of


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("convert", help="save a model in low bits, with its tokenizer and processor")
    add_model_arguments(parser, device=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--calibration", metavar="FILE", help="text like what the model will see")
    parser.add_argument("--calibration-windows", type=at_least(1), default=8, metavar="N", help="of 512 tokens each")
    parser.add_argument("--static-activations", nargs="+", choices=ROLES, help="for w8a8")
    parser.set_defaults(run=convert)


def convert(args: argparse.Namespace) -> None:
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
