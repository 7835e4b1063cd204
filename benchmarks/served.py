"""`ipex-lowbit serve` in a process of its own, as the openai client sees it."""

import contextlib
import re
import subprocess
import sys
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass

import openai
import psutil
from peer import model_name


@dataclass
class Served:
    url: str
    name: str
    process: psutil.Process

    def __post_init__(self) -> None:
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="-", max_retries=0)

    def metrics(self) -> str:
        with urllib.request.urlopen(f"{self.url}/metrics") as response:
            return response.read().decode()


@contextlib.contextmanager
def served(size: str, low_bit: str) -> Iterator[Served]:
    """The run stops unless the engine did the decoding, and SIGTERM then ends the server cleanly."""
    command = [sys.executable, "-m", "ipex_lowbit", "serve", model_name(size), "--low-bit", low_bit, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            if not (found := re.search(r"(http://\S+)/v1", process.stdout.readline())):
                raise RuntimeError("The server did not start.")
            server = Served(found[1], model_name(size), psutil.Process(process.pid))
            if 'decode_loop="engine"' not in server.metrics():
                raise RuntimeError("The server does not run this model on the engine.")
            yield server
        finally:
            process.terminate()
    if process.returncode:
        raise RuntimeError(f"The server ended with the status {process.returncode}.")
