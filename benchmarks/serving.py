"""The server's speed through the openai client: one stream, eight, a cached prefix, and against llama.cpp."""

import argparse
import random
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median
from typing import Any

import torch
from fused import require_engine
from peer import add_peer_flags, model_name, peers_of
from served import Served, served
from transformers import AutoTokenizer

from ipex_lowbit import AutoModelForCausalLM
from ipex_lowbit.measure.speed import median_ratio, seconds, take_turns
from ipex_lowbit.measure.table import table

Rows = Iterator[dict[str, Any]]
NEW_TOKENS, CLIENTS = 128, 8
WORDS = ["river", "stone", "green", "house", "light", "paper", "small", "water", "table", "north"]  # One token each.


def words(count: int) -> str:
    return " ".join(random.choices(WORDS, k=count))


def question() -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Write a story with these words: {words(6)}"}]


def stream(server: Served, request: dict[str, Any], new_tokens: int = NEW_TOKENS) -> None:
    route: Any = server.client.chat.completions if "messages" in request else server.client.completions
    options = {"stream": True, "stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
    *_, last = route.create(model=server.name, max_tokens=new_tokens, **options, **request)
    if last.usage.completion_tokens != new_tokens:
        raise RuntimeError(f"An answer has {last.usage.completion_tokens} tokens.")


def rate(server: Served, clients: int, new_request: Callable[[], dict[str, Any]]) -> float:
    """New tokens per second in all, from the first request to the last chunk."""
    requests = [new_request() for _ in range(clients)]
    with ThreadPoolExecutor(clients) as pool:
        return clients * NEW_TOKENS / seconds(lambda: list(pool.map(partial(stream, server), requests)))


def row(measure: str, ours: Callable[[], float], theirs: Callable[[], float], rounds: int) -> dict[str, Any]:
    results = take_turns({"result": ours, "against": theirs}, rounds)
    medians = {name: median(values) for name, values in results.items()}
    return {"measure": measure, **medians, "ratio": median_ratio(*results.values())}


def one_stream(args: argparse.Namespace) -> Rows:
    for size in ("135M", "360M"):
        model = AutoModelForCausalLM.from_pretrained(model_name(size), load_in_low_bit="sym_int8")
        tokenizer = AutoTokenizer.from_pretrained(model_name(size))

        def generate(temperature: float, model: Any = model, tokenizer: Any = tokenizer) -> float:
            inputs = tokenizer.apply_chat_template(question(), add_generation_prompt=True, return_tensors="pt")
            options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": bool(temperature)}
            return NEW_TOKENS / seconds(lambda: model.generate(**inputs, **options))

        with served(size, "sym_int8") as server:
            for temperature, label in ((0, "greedy"), (1, "sampling")):
                ours = partial(
                    rate, server, 1, lambda value=temperature: {"messages": question(), "temperature": value}
                )
                ours(), generate(temperature)
                yield row(f"{size}, {label}: a stream, generate()", ours, partial(generate, temperature), args.rounds)
        require_engine(model)


def eight_clients(args: argparse.Namespace) -> Rows:
    with served("360M", "sym_int8") as server:
        for temperature, label in ((0, "greedy"), (1, "sampling")):
            ask = partial(rate, server, new_request=lambda t=temperature: {"messages": question(), "temperature": t})
            ask(CLIENTS)
            yield row(f"360M, {label}: eight clients, one", partial(ask, CLIENTS), partial(ask, 1), args.rounds)


def first_token(server: Served, system: str) -> float:
    start, messages = time.perf_counter(), [{"role": "system", "content": system}, *question()]
    with server.client.chat.completions.create(model=server.name, messages=messages, stream=True) as chunks:
        next(chunk for chunk in chunks if chunk.choices[0].delta.content or chunk.choices[0].finish_reason)
        return time.perf_counter() - start


def prefix(args: argparse.Namespace) -> Rows:
    for size, low_bit in (("135M", "sym_int8"), ("360M", "sym_int8"), ("1.7B", "sym_int4")):
        with served(size, low_bit) as server:
            first_token(server, "")
            systems = [words(2000) for _ in range(args.rounds)]
            times = [[first_token(server, system) for _ in range(2)] for system in systems]
        cold, warm = ([pair[place] for pair in times] for place in range(2))
        measure = f"{size}: seconds to the first token after 2,000, new and cached"
        yield {"measure": measure, "result": median(cold), "against": median(warm), "ratio": median_ratio(cold, warm)}


def against_peers(args: argparse.Namespace) -> Rows:
    def request() -> dict[str, Any]:
        return {"prompt": random.choices(range(100, 40_000), k=512), "temperature": 0}

    for low_bit in ("sym_int4", "sym_int8") if args.peers else ():
        with served("1.7B", low_bit) as server:
            stream(server, request(), 4)
            for peer in args.peers:
                theirs = partial(peer.batched_rate, "1.7B", low_bit, torch.get_num_threads(), CLIENTS, 512, NEW_TOKENS)
                ours = partial(rate, server, CLIENTS, request)
                yield row(f"1.7B {low_bit}, eight prompts of 512: ours, {peer.name}", ours, theirs, min(args.rounds, 3))


def main() -> None:
    suites = {each.__name__: each for each in (one_stream, eight_clients, prefix, against_peers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=suites, default=list(suites))
    parser.add_argument("--rounds", type=int, default=7)
    add_peer_flags(parser)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "deprecated")  # The openai client says so of plain completions.
    args.peers = peers_of(parser, args)
    for name in args.only:
        if rows := list(suites[name](args)):
            print(table(rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
