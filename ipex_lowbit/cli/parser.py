"""The arguments of every command. This imports nothing slow, so that help and usage errors come at once."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..version import __version__

# The modules that define these names import torch. A test keeps the lists equal to theirs.
WEIGHT_FORMATS = (
    *("sym_int4", "asym_int4", "sym_int5", "asym_int5", "sym_int8", "nf4", "fp4", "fp6", "fp8_e4m3", "fp8_e5m2"),
    *("fp16", "bf16", "w8a8", "rot4", "rot3", "iq4_nl", "mxfp4", "q6_k", "q3_k", "q2_k"),
)
CACHE_FORMATS = ("fp32", "fp16", "bf16", "sym_int8", "fp8_e4m3", "sym_int4")
ROLES = ("qkv", "out", "up", "down")


def _at_least(least: int, at_most: int | None = None) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        if at_most is not None and int(text) > at_most:
            raise argparse.ArgumentTypeError(f"must be at most {at_most}")
        return int(text)

    return number


def _command(commands: Any, name: str, function: str, summary: str) -> argparse.ArgumentParser:
    """`function` is "module.name" in this package. `main` imports it once the arguments are parsed."""
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(function=function)
    return parser


def _add_model(parser: argparse.ArgumentParser, device: bool = True, encoders_in_8_bits: bool = False) -> None:
    default = "sym_int8 for a speech model or an encoder, and sym_int4 for others" if encoders_in_8_bits else "sym_int4"
    parser.set_defaults(encoders_in_8_bits=encoders_in_8_bits)
    parser.add_argument("model", help="a name on huggingface.co, a folder, or a .gguf file")
    parser.add_argument(
        "--low-bit",
        metavar="FORMAT",
        help=f"{', '.join(WEIGHT_FORMATS)}, or auto (default: as it is quantized, else {default})",
    )
    parser.add_argument("--kv-cache", metavar="FORMAT", help=", ".join(CACHE_FORMATS))
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="of the activations")
    parser.add_argument("--adapter", metavar="FOLDER_OR_NAME", help="a PEFT LoRA to run the model with")
    parser.add_argument("--threads", type=_at_least(1), help="(default: torch's)")
    parser.add_argument("--trust-remote-code", action="store_true")
    if device:
        parser.add_argument("--device", default="cpu", help="cpu, xpu or cuda")


def _add_generate_and_chat(commands: Any) -> None:
    one = _command(commands, "generate", "chat.generate", "stream one answer")
    many = _command(commands, "chat", "chat.chat", "talk; /image FILE adds a picture, /clear starts again, /quit ends")
    for parser in (one, many):
        _add_model(parser)
        parser.add_argument("--image", action="append", default=[], metavar="FILE")
        parser.add_argument("--system", metavar="TEXT")
        parser.add_argument("--max-new-tokens", type=_at_least(1), default=256, metavar="N")
        parser.add_argument("--temperature", type=float, help="0 is greedy (default: the model's own settings)")
        parser.add_argument("--top-p", type=float)
        parser.add_argument("--seed", type=int)
        parser.add_argument("--lookahead", type=_at_least(0), metavar="N", help="draft N tokens by prompt lookup")
    prompt = one.add_mutually_exclusive_group(required=True)
    prompt.add_argument("-p", "--prompt", metavar="TEXT")
    prompt.add_argument("--prompt-file", metavar="FILE")


def _add_serve(commands: Any) -> None:
    parser = _command(commands, "serve", "serve.serve", "answer OpenAI's API over HTTP")
    _add_model(parser, encoders_in_8_bits=True)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=_at_least(0, at_most=65535), default=8000, help="0 picks a free one (default: %(default)s)")
    add("--api-key", metavar="KEY", help="the key that clients must send; IPEX_LOWBIT_API_KEY also sets it")
    add("--model-name", metavar="NAME", help="the model's name in the API (default: as it is given)")
    add("--allow-host", action="append", default=[], metavar="NAME", help="another Host to answer to")
    add("--allow-origin", action="append", default=[], metavar="URL", help="a web page that may call the server")
    add("--context", type=_at_least(1), metavar="N", help="the most tokens in a request (default: the model's)")
    add(
        "--max-running",
        type=_at_least(1),
        default=16,
        metavar="N",
        help="the most requests that run at once (default: %(default)s)",
    )
    add(
        "--max-queue",
        type=_at_least(0),
        default=128,
        metavar="N",
        help="the most requests that wait (default: %(default)s)",
    )
    add(
        "--prefix-cache",
        type=_at_least(0),
        default=2048,
        metavar="MB",
        help="memory for earlier prompts; 0 turns it off (default: %(default)s)",
    )
    add(
        "--kv-memory",
        type=_at_least(1),
        metavar="MB",
        help="memory for the running requests (default: half of the free memory)",
    )


def _add_transcribe(commands: Any) -> None:
    parser = _command(commands, "transcribe", "transcribe.transcribe_files", "turn speech into text with Whisper")
    _add_model(parser, encoders_in_8_bits=True)
    parser.add_argument("files", nargs="+", metavar="file", help="wav, mp3, flac, ogg, opus, m4a, mp4 or webm")
    parser.add_argument("--language", help="a code or an English name, such as de or german (default: detected)")
    parser.add_argument("--prompt", metavar="TEXT", help="text that shows the spelling and the style to follow")
    parser.add_argument("--format", choices=("text", "json", "srt", "vtt"), default="text")


def _add_convert(commands: Any) -> None:
    parser = _command(
        commands, "convert", "convert.convert", "save a model in low bits, with its tokenizer and processor"
    )
    _add_model(parser, device=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--calibration", metavar="FILE", help="text like what the model will see")
    parser.add_argument("--calibration-windows", type=_at_least(1), default=8, metavar="N", help="of 512 tokens each")
    parser.add_argument("--static-activations", nargs="+", choices=ROLES, help="for w8a8")


def _add_bench_and_eval(commands: Any) -> None:
    speed = _command(commands, "bench", "measure.bench", "speed and memory, against float if there is one")
    speed.add_argument("--prompt-tokens", type=_at_least(1), default=512, metavar="N")
    speed.add_argument("--new-tokens", type=_at_least(1), default=64, metavar="N")
    speed.add_argument("--rounds", type=_at_least(1), default=3, metavar="N")
    accuracy = _command(commands, "eval", "measure.evaluate", "KL divergence and perplexity against float")
    accuracy.add_argument("--text", required=True, metavar="FILE")
    accuracy.add_argument("--window", type=_at_least(2), default=512, metavar="TOKENS")
    accuracy.add_argument("--windows", type=_at_least(1), default=8, metavar="N")
    for parser in (speed, accuracy):
        _add_model(parser)
        parser.add_argument("--reference", metavar="MODEL", help="the float model, if the first is low-bit already")
        parser.add_argument("--json", action="store_true")


def _add_run(commands: Any) -> None:
    parser = _command(commands, "run", "run.run", "run another Python tool so that it opens low-bit folders")
    parser.usage = "%(prog)s [-h] (command | script.py | -m module) [argument ...]"
    parser.add_argument("tool", nargs="+", metavar="command", help="such as lm_eval; all that follows goes to it")


def _add_doctor(commands: Any) -> None:
    parser = _command(commands, "doctor", "doctor.doctor", "show versions and devices, and run the self-tests")
    parser.add_argument(
        "--report",
        nargs="?",
        const=Path("ipex-lowbit-report.txt"),
        type=Path,
        metavar="FILE",
        help="also run a short benchmark, and write it all to a file for a bug report (default: %(const)s)",
    )


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="ipex-lowbit", description="Small, fast Hugging Face models on CPUs and Intel GPUs."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="command")
    for add in (
        _add_generate_and_chat,
        _add_serve,
        _add_transcribe,
        _add_convert,
        _add_bench_and_eval,
        _add_run,
        _add_doctor,
    ):
        add(commands)
    if len(arguments) < 2 or arguments[0] != "run" or arguments[1] in ("-h", "--help"):
        return parser.parse_args(arguments)
    # argparse would read the tool's flags as ours, and drop a "--" among them.
    tool = list(arguments[2 if arguments[1] == "--" else 1 :])
    args = parser.parse_args(["run", *["tool"] * len(tool)])
    args.tool = tool
    return args
