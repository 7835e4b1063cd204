"""KL divergence from float32, and perplexity, on a text file: for weight formats and for cache formats."""

import argparse
from collections.abc import Iterator
from typing import Any

import torch
from fused import require_fused
from transformers import AutoTokenizer

from ipex_lowbit import AutoModelForCausalLM, dequantize, explain
from ipex_lowbit.formats import FORMATS, BlockFormat
from ipex_lowbit.formats.search import Search
from ipex_lowbit.measure.quality import compare, log_probabilities
from ipex_lowbit.measure.table import table
from ipex_lowbit.measure.text import read_text, token_windows


def plainly_rounded(model: Any, originals: Any) -> Any:
    """A float copy whose weights are rounded with no search: each block's largest weight goes to the format's peak."""
    format, rounded = FORMATS[model.low_bit_config.low_bit], dequantize(model)
    assert isinstance(format, BlockFormat) and isinstance(format.search, Search)
    for module, held in explain(model).formats.items():
        if held == format.name:
            blocks = originals.get_submodule(module).weight.detach().unflatten(1, (-1, 32))
            low, high = blocks.aminmax(dim=-1, keepdim=True)
            origin = low * format.has_minimum
            scale = (high - low if format.has_minimum else torch.where(high < -low, low, high)) / format.search.peak
            codes = format.nearest_codes(((blocks - origin) / scale).nan_to_num())
            rounded.get_submodule(module).weight.copy_((format.values(codes) * scale.half() + origin.half()).flatten(1))
    return rounded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--low-bit", nargs="*", default=["sym_int4", "sym_int8"], metavar="FORMAT")
    parser.add_argument(
        "--calibrated", nargs="*", default=[], metavar="FORMAT", help="on 4,096 tokens from the text's end"
    )
    parser.add_argument(
        "--kv-cache", nargs="*", default=[], metavar="FORMAT", help="with fp16 weights, 16 tokens at a time"
    )
    parser.add_argument(
        "--rounding", action="store_true", help="also score the dequantized and the plainly rounded weights"
    )
    args = parser.parse_args()

    tokenizer, text = AutoTokenizer.from_pretrained(args.model), read_text(args.text)
    windows, calibration = token_windows(tokenizer, text, 512, 8), token_windows(tokenizer, text, 512, 8, from_end=True)
    stock = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    reference = [log_probabilities(stock, window) for window in windows]

    def rows() -> Iterator[dict[str, Any]]:
        runs: list[tuple[str, dict[str, Any]]] = [(name, {"low_bit": name}) for name in args.low_bit]
        runs += [(f"{name}, calibrated", {"low_bit": name, "calibration": calibration}) for name in args.calibrated]
        runs += [(f"{name} cache", {"low_bit": "fp16", "kv_cache": name}) for name in args.kv_cache]
        for label, options in runs:
            model = AutoModelForCausalLM.from_pretrained(args.model, **options)
            quality, report = compare(model, reference, windows, 16 if "kv_cache" in options else None), explain(model)
            require_fused(model)
            row = {"model": label, "backend": report.backend, "KL": quality.kl, "perplexity": quality.perplexity}
            if args.rounding and getattr(format := FORMATS.get(label), "search", None) and label != "w8a8":
                row["KL, dequantized"] = compare(dequantize(model), reference, windows).kl
                if isinstance(format, BlockFormat) and label != "sym_int8":  # sym_int8 is plain rounding.
                    row["KL, plain rounding"] = compare(plainly_rounded(model, stock), reference, windows).kl
            yield row
        yield {"model": "float32", "backend": "stock", "KL": 0, "perplexity": quality.reference_perplexity}

    print(table(list(rows())))


if __name__ == "__main__":
    main()
