"""The arguments that every example takes."""

import argparse
from typing import Any


def parser_for(description: str | None, model: str, low_bit: str = "sym_int4") -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=model)
    parser.add_argument("--low-bit", default=low_bit)
    parser.add_argument("--device", default="cpu", help="cpu or xpu")
    return parser


def load(auto_class: Any, args: argparse.Namespace, **options: Any) -> Any:
    return auto_class.from_pretrained(args.model, load_in_low_bit=args.low_bit, device_map=args.device, **options)
