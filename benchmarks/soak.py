"""Sends a server thousands of mixed requests, bad ones and disconnects among them. It fails on a 5xx, or on growth."""

import argparse
import http.client
import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from served import Served, served
from serving import words

from ipex_lowbit.measure.table import table

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 99}}, "required": ["n"]}
TOOL = {"type": "function", "function": {"name": "count", "parameters": SCHEMA}}
ODD_VALUES: list[Any] = [-1, 0, 1e308, 10**40, "", "<|im_end|>", [], [[]], {}, {"a": None}, True, ["a", 1], "\0"]
MOST_GROWTH = 1.05


def good_request(chance: random.Random) -> tuple[str, dict[str, Any]]:
    options = {"max_tokens": chance.randint(1, 16), "stream": chance.random() < 0.5, "temperature": chance.random()}
    if chance.random() < 0.2:
        return COMPLETE, options | {"prompt": words(chance.randint(1, 60)), "logprobs": chance.choice([None, 3])}
    system = {"role": "system", "content": f"You are helper {chance.randrange(4)}. " * 40}
    messages = [*[system] * chance.randrange(2), {"role": "user", "content": words(chance.randint(1, 40))}]
    extras = [
        {},
        {"n": 3, "seed": chance.randrange(99)},
        {"stop": ["e ", "."], "frequency_penalty": 1},
        {"logprobs": True, "top_logprobs": 5},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA | {"title": words(3)}}}},
        {"tools": [TOOL], "tool_choice": chance.choice(["auto", "required"])},
    ]
    return CHAT, options | {"messages": messages} | chance.choice(extras)


def spoiled(value: Any, chance: random.Random) -> Any:
    """Puts an odd value in a random place."""
    if not isinstance(value, dict | list) or not value or chance.random() < 0.1:
        return chance.choice(ODD_VALUES)
    copy, place = value.copy(), chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[place] = spoiled(copy[place], chance)
    return copy


def send(server: Served, seed: int) -> str:
    """Returns what became of one request."""
    chance = random.Random(seed)
    (path, body), fate = good_request(chance), chance.choices(["good", "odd", "cut", "left"], [12, 4, 1, 3])[0]
    body = body | {"max_tokens": 2000, "ignore_eos": True} if fate == "left" else body
    data = json.dumps(spoiled(body, chance) if fate == "odd" else body)
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=300)
    try:
        connection.request("POST", path, data[: chance.randrange(len(data))] if fate == "cut" else data)
        if fate == "left":
            time.sleep(chance.random() * 0.3)
            return "disconnected"
        response = connection.getresponse()
        failed_later = b'data: {"error"' in response.read()
    finally:
        connection.close()
    if response.status >= 500 or failed_later or (fate == "good" and response.status != 200):
        raise RuntimeError(f"The request {data} failed with the status {response.status}.")
    return str(response.status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    count, rows = parser.parse_args().requests // 8, []
    with served("135M", "sym_int8") as server, ThreadPoolExecutor(8) as pool:
        for end in range(count, 8 * count + 1, count):
            fates = Counter(pool.map(partial(send, server), range(end - count, end)))
            time.sleep(1)
            metrics = server.metrics()
            if 'status="5' in metrics or "ipex_lowbit_running_sequences 0.0" not in metrics:
                raise RuntimeError(f"A request has failed, or still runs:\n{metrics}")
            shown = {name: fates[name] for name in ("200", "400", "disconnected")}
            rows.append({"requests": end, **shown, "resident MB": server.process.memory_info().rss / 1e6})
    print(table(rows))
    if rows[-1]["resident MB"] > MOST_GROWTH * rows[1]["resident MB"]:
        raise RuntimeError("The server's memory has grown.")


if __name__ == "__main__":
    main()
