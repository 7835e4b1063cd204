"""llama.cpp and its forks as contenders."""

import argparse
import json
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

GGUF_TYPES = {"sym_int4": "q4_0", "sym_int8": "q8_0"}


def model_name(size: str) -> str:
    return "ibm-granite/granite-3.1-1b-a400m-instruct" if size == "moe" else f"HuggingFaceTB/SmolLM2-{size}-Instruct"


@dataclass
class Peer:
    name: str
    command: list[str]  # A llama-bench and its own flags.
    models: Path

    def _figure(self, name: str, command: Sequence[object], size: str, low_bit: str, *test: object) -> float:
        """Runs a test on a model, and returns one field of the JSON that it prints."""
        model = self.models / f"{size}-{GGUF_TYPES[low_bit]}.gguf"
        words = list(map(str, [*command, "-m", model, *test]))
        done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            raise RuntimeError(f"{self.name} failed on {model}:\n{done.stderr[-2000:]}")
        # ik_llama.cpp logs to its output too.
        return float(json.loads(done.stdout.rpartition(f'"{name}":')[2].partition(",")[0]))

    def rate(self, size: str, low_bit: str, threads: int, *arguments: object) -> float:
        """Tokens per second of one test."""
        return self._figure("avg_ts", self.command, size, low_bit, "-t", threads, "-r", 1, "-o", "json", *arguments)

    def batched_rate(self, size: str, low_bit: str, threads: int, texts: int, prompt: int, new: int) -> float:
        """New tokens per second over the prompts and the answers, by the llama-batched-bench beside llama-bench."""
        program = Path(self.command[0]).with_name("llama-batched-bench")
        test = ("-t", threads, "-npl", texts, "-npp", prompt, "-ntg", new, "-c", texts * (prompt + new))
        return texts * new / self._figure("t", [program], size, low_bit, *test, "--output-format", "jsonl")

    def rate_at_depth(self, size: str, low_bit: str, threads: int, depth: int, tokens: int) -> float:
        """Decodes after `depth` tokens in an 8-bit cache. ik_llama.cpp has a flag of its own for that."""
        usage = subprocess.run([self.command[0], "--help"], capture_output=True, text=True, check=False).stdout
        test = ("-n", tokens, "-d", depth) if "--n-depth" in usage else ("-n", 0, "-gp", f"{depth},{tokens}")
        return self.rate(size, low_bit, threads, "-p", 0, *test, "-fa", 1, "-ctk", "q8_0", "-ctv", "q8_0")


def add_peer_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--peer",
        type=Path,
        metavar="FOLDER",
        help="holds models/<size>-{q4_0,q8_0}.gguf, and may hold llama.cpp's bin/llama-bench",
    )
    parser.add_argument(
        "--llama-bench",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "COMMAND"),
        help="one more peer for those models: the path of any llama-bench, with its own flags",
    )


def peers_of(parser: argparse.ArgumentParser, args: argparse.Namespace) -> list[Peer]:
    if not args.peer:
        return parser.error("--llama-bench needs --peer for its models") if args.llama_bench else []
    own = args.peer / "bin" / "llama-bench"
    commands = {"llama.cpp": [str(own)]} if own.exists() else {}
    commands |= {name: shlex.split(command) for name, command in args.llama_bench}
    if not commands:
        parser.error(f"there is no {own}, and no --llama-bench")
    return [Peer(name, command, args.peer / "models") for name, command in commands.items()]
