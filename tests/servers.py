"""Servers for the tests: the real command in a process, or a tiny model on this process's threads."""

import http.client
import json
import re
import subprocess
import sys
import threading
import time

import openai
import tiny
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ipex_lowbit import optimize_model
from ipex_lowbit.serve import Options, Server, bound_socket

VOCABULARY, END = 288, 2
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|stop|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
HELLO = [{"role": "user", "content": "Hello"}]


def tokenizer(chat_template=CHAT_TEMPLATE, special=()):
    """One token for each byte."""
    symbols = ["<pad>", "<|start|>", "<|stop|>", *bytes_to_unicode().values()]
    core = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    names = {"pad_token": "<pad>", "bos_token": "<|start|>", "eos_token": "<|stop|>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=chat_template, extra_special_tokens=list(special), **names
    )


def chat_model(family="llama"):
    return optimize_model(tiny.build(family, vocab_size=VOCABULARY, max_position_embeddings=4096), "sym_int8")


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Running:
    key = None

    def connect(self, port):
        self.port = port
        self.client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=self.key or "-", max_retries=0)
        self.name = self.client.models.list().data[0].id

    def chat(self, messages=HELLO, **options):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.client.chat.completions.create(model=self.name, messages=messages, **options)

    def complete(self, prompt, **options):
        return self.client.completions.create(model=self.name, prompt=prompt, **options)

    def send(self, path, body=None, method=None, **headers):
        """Returns the connection, whose answer has not been read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        headers = ({"Authorization": f"Bearer {self.key}"} if self.key else {}) | headers
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def call(self, *args, **options):
        """Returns the status and the body."""
        connection = self.send(*args, **options)
        response = connection.getresponse()
        data = response.read()
        connection.close()
        return response.status, json.loads(data) if "json" in response.getheader("content-type", "") else data.decode()

    def samples(self, name):
        families = text_string_to_metric_families(self.call("/metrics")[1])
        return [each for family in families for each in family.samples if each.name == f"ipex_lowbit_{name}"]

    def metric(self, name, **labels):
        return sum(each.value for each in self.samples(name) if labels.items() <= each.labels.items())

    def wait_until_idle(self):
        wait_for(lambda: not any(map(self.metric, ("open_requests", "running_sequences", "waiting_sequences"))))

    def __enter__(self):
        return self


class Process(Running):
    def __init__(self, model, *flags, key=None):
        self.key, flags = key, [*flags, *(["--api-key", key] if key else [])]
        command = [sys.executable, "-m", "ipex_lowbit", "serve", model, "--port", 0, *flags]
        self.process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True)
        self.connect(int(re.search(r"127\.0\.0\.1:(\d+)/v1", self.process.stdout.readline())[1]))

    def __exit__(self, *_):
        self.client.close()
        self.process.kill()
        self.process.communicate()


class InProcess(Running):
    """With a `script`, each run of the model says the next of its texts, as far as a grammar lets it."""

    script = None
    pause = None  # While this event is not set, the model stands still.

    def __init__(self, model, processor, sentence_files=None, **changes):
        settings = {"model_name": "some/tiny", "host": "127.0.0.1", "api_key": None, "context": None}
        settings |= {"allowed_hosts": (), "allowed_origins": (), "max_running": 8, "max_queue": 8}
        options = Options(**settings | {"prefix_bytes": 1 << 26, "state_bytes": None} | changes)
        self.model, self.processor, self.key, self.prompts = model, processor, options.api_key, []
        self.server = Server(model, processor, options, sentence_files)
        if completions := self.server.service.completions:
            self._steer(completions.text_model)
        listener = bound_socket("127.0.0.1", 0)
        listener.listen()
        self.thread = threading.Thread(target=self.server.work, args=[listener], daemon=True)
        self.thread.start()
        self.connect(listener.getsockname()[1])

    def _steer(self, text_model):
        self.text_model, make = text_model, text_model.sampling.sampler

        def sampler(body, prompt, choice, first, last):
            self.prompts.append(prompt)
            own = [self._waiting] if self.pause else []
            if self.script:
                said = text_model.tokenizer.encode(self.script.pop(0), add_special_tokens=False)
                own.append(lambda ids, scores: self._favour(scores, said[ids.shape[1] - len(prompt) :]))
            return make(body, prompt, choice, [*first, *own], last)

        text_model.sampling.sampler = sampler

    def _waiting(self, ids, scores):
        assert self.pause is None or self.pause.wait(60)
        return scores

    @staticmethod
    def _favour(scores, left):
        return scores.index_fill(1, torch.tensor(left[:1] or [END]), 100.0)

    def __exit__(self, *_):
        self.client.close()
        self.server.stop()
        self.thread.join(60)
        assert not self.thread.is_alive()


def joined(chunks):
    """What a client makes of a stream of chat chunks with one choice."""
    deltas = [chunk.choices[0].delta for chunk in chunks if chunk.choices]
    return {
        "content": "".join(each.content or "" for each in deltas),
        "reasoning": "".join(getattr(each, "reasoning_content", "") for each in deltas),
        "calls": [(call.function.name, call.function.arguments) for each in deltas for call in each.tool_calls or ()],
    }
