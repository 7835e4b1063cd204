"""The `serve` command."""

import argparse
import gc
import os
import signal
import sys

from ..hf.auto import AutoModel
from ..hf.sentence_files import find_sentence_files
from ..report import explain
from .loading import auto_class, is_gguf, load

try:
    from ..serve import Options, Server, bound_socket, is_loopback
except ModuleNotFoundError as missing:
    raise ImportError(f"serve needs {missing.name}: run pip install 'ipex-lowbit[serve]'") from None


def _options(args: argparse.Namespace) -> Options:
    key = os.environ.get("IPEX_LOWBIT_API_KEY") if args.api_key is None else args.api_key
    if key is not None and not (key and key == key.strip() and key.isascii() and key.isprintable()):
        raise ValueError("the API key must be printable ASCII, and neither be empty nor have spaces around it")
    return Options(
        model_name=args.model_name or args.model,
        host=args.host,
        api_key=key,
        allowed_hosts=args.allow_host,
        allowed_origins=args.allow_origin,
        context=args.context,
        max_running=args.max_running,
        max_queue=args.max_queue,
        prefix_bytes=args.prefix_cache * 10**6,
        state_bytes=args.kv_memory and args.kv_memory * 10**6,
    )


def serve(args: argparse.Namespace) -> None:
    options = _options(args)
    with bound_socket(args.host, args.port) as listener:
        kind = None if is_gguf(args) else auto_class(args)
        files = kind and find_sentence_files(args.model)
        model, processor = load(args, AutoModel if files and files.pools else kind)
        server = Server(model, processor, options, files)
        gc.collect()
        gc.freeze()  # A collection that went through torch's and transformers' objects would stall every stream.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: server.stop())
        listener.listen()
        host, port = listener.getsockname()[:2]
        if options.api_key is None and not is_loopback(host):
            print(
                "ipex-lowbit: warning: without --api-key, anyone who can reach this machine can use it", file=sys.stderr
            )
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        print(f"Serving {options.model_name} at {url} on {explain(model).backend}", flush=True)
        server.work(listener)
        gc.unfreeze()  # Triton would report its objects as leaked.
