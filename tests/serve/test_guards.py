"""Refusals, limits, disconnects and failures."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from servers import HELLO, InProcess, chat_model, tokenizer, wait_for

from ipex_lowbit.serve import bound_socket, limits

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
ENDLESS = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


def called(arguments):
    return {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]}


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"frobnicate": 1}, "frobnicate"),
        (CHAT, {"prediction": {"type": "content", "content": "a"}}, "prediction"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"store": True}, "store"),
        (CHAT, {"reasoning_effort": "high"}, "reasoning_effort"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "a"}}, "chat_template_kwargs.chat_template"),
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": HELLO * 5000}, "messages"),
        (CHAT, {"messages": [{"role": "king", "content": "a"}]}, "messages[0].role"),
        (CHAT, user(None), "messages[0].content"),
        (CHAT, user(5), "messages[0].content"),
        (CHAT, user([{"type": "text"}]), "messages[0].content[0].text"),
        (CHAT, user([{"type": "input_audio"}]), "messages[0].content[0].type"),
        (CHAT, user([{"type": "image_url", "image_url": {"url": "data:"}}]), "messages[0].content[0].image_url"),
        (CHAT, user("a" * 5000), "messages"),
        (CHAT, user("a" * 5_000_000), "messages"),
        (CHAT, called({}), "messages[0].tool_calls[0].function.arguments"),
        (CHAT, {"temperature": 2.5}, "temperature"),
        (CHAT, {"temperature": "1"}, "temperature"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"max_tokens": True}, "max_tokens"),
        (CHAT, {"max_completion_tokens": 10**30}, "max_completion_tokens"),
        (CHAT, {"n": 65}, "n"),
        (CHAT, {"seed": 2**64}, "seed"),
        (CHAT, {"stop": [""]}, "stop[0]"),
        (CHAT, {"stop": list("abcdefghijklmnopq")}, "stop"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"logit_bias": {"288": 1}, "stream": True}, "logit_bias"),
        (CHAT, {"logit_bias": {"-1": 1}}, "logit_bias"),
        (CHAT, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
        (CHAT, {"tools": [{"function": {"name": "f"}}] * 2}, "tools"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
        (COMPLETE, {"prompt": ""}, "prompt"),
        (COMPLETE, {"prompt": []}, "prompt"),
        (COMPLETE, {"prompt": [1, "a"]}, "prompt"),
        (COMPLETE, {"prompt": [288]}, "prompt"),
        (COMPLETE, {"prompt": [[-1]]}, "prompt"),
        (COMPLETE, {"prompt": ["a"] * 65}, "prompt"),
        (COMPLETE, {"prompt": "a" * 4096}, "prompt"),
        (COMPLETE, {"suffix": "b"}, "suffix"),
        (COMPLETE, {"best_of": 2}, "best_of"),
        (COMPLETE, {"echo": True, "logprobs": 1}, "echo"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_parameter_is_refused_by_name(server, path, fields, param):
    status, body = server.call(path, ({"messages": HELLO} if path == CHAT else {"prompt": "a"}) | fields)
    assert (status, body["error"]["param"], body["error"]["type"]) == (400, param, "invalid_request_error")
    assert param.rpartition(".")[2].partition("[")[0] in body["error"]["message"]


def test_nulls_and_bookkeeping_are_accepted(server):
    fields = {"max_tokens": 1, "audio": None, "stop": None, "user": "me", "store": False, "metadata": {"a": "b"}}
    messages = [{"role": "user", "content": "a", "cache_control": {}, "tool_calls": None}]
    body = b"\xef\xbb\xbf" + json.dumps({"messages": messages, "model": "tiny"} | fields).encode()
    assert server.call(CHAT, body)[0] == 200


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (CHAT, b"", 400, "not valid JSON"),
        (CHAT, b"[]", 400, "JSON object"),
        (CHAT, b'{"temperature": NaN}', 400, "not valid JSON"),
        (COMPLETE, b'{"prompt": "a", "temperature": 1e999}', 400, "temperature"),
        (COMPLETE, b'{"prompt": "\\ud800"}', 400, "not valid JSON"),
        (COMPLETE, b'{"prompt": "caf\xe9"}', 400, "UTF-8"),
        (CHAT, b"[" * 100_000, 400, "recursion limit"),
        (CHAT, b"[" + b"[]," * 600_000, 413, "1,000,000"),
        (CHAT, {"model": "other", "messages": HELLO}, 404, "'some/tiny'"),
        ("/v1/embeddings", {"input": "a"}, 404, "Use /v1/chat/completions"),
        ("/v1/audio/transcriptions", b"", 404, "does not suit"),
        ("/v1/nothing", None, 404, "/v1/nothing"),
        (CHAT, None, 405, "Method Not Allowed"),
    ],
    ids=range(13),
)
def test_a_bad_request_gets_an_error_in_openais_shape(server, path, body, status, cause):
    got, answer = server.call(path, body)
    assert got == status and answer["error"].keys() == {"message", "type", "param", "code"}
    assert cause in answer["error"]["message"]


def test_the_limits_on_a_body(server, monkeypatch):
    assert server.call(CHAT, b"", **{"Content-Length": str(limits.BODY_BYTES + 1)})[0] == 413  # Before it is sent.
    assert server.call(CHAT, b"{}", **{"Content-Encoding": "gzip"})[0] == 415
    monkeypatch.setattr(limits, "BODY_BYTES", 1000)
    assert server.call(CHAT, iter([b" " * 600] * 2))[0] == 413
    monkeypatch.setattr(limits, "BYTES_IN_FLIGHT", 500)
    assert [server.call(CHAT, b" " * size)[0] for size in (600, 400, 400)] == [429, 400, 400]
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.05)
    assert server.call(CHAT, b"{", **{"Content-Length": "9"})[0] == 408


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1234"}, 200),
        ({"Host": "[::1]:1234"}, 200),
        ({"Host": "page.example"}, 403),
        ({"Host": "127.0.0.1.page.example:80"}, 403),
        ({"Host": "192.0.2.1"}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
    ],
    ids=str,
)
def test_a_web_page_cannot_reach_it(server, headers, status):
    assert server.call("/health", **headers)[0] == server.call(COMPLETE, {"prompt": "a"}, **headers)[0] == status


def test_keys_hosts_and_origins_that_are_allowed():
    allowed = {"allowed_hosts": ["Box.example"], "allowed_origins": ["https://chat.example/"]}
    with InProcess(chat_model(), tokenizer(), host="0.0.0.0", api_key="secret", **allowed) as server:
        hosts = ("box.example:80", "192.0.2.1:80", "page.example")
        assert [server.call("/v1/models", Host=host)[0] for host in hosts] == [200, 200, 403]
        page = {"Origin": "https://chat.example", "Authorization": ""}
        for method, status in (("OPTIONS", 200), ("POST", 401)):
            response = server.send(CHAT, b"", method, **page, **{"Access-Control-Request-Method": "POST"}).getresponse()
            assert (response.status, response.getheader("Access-Control-Allow-Origin")) == (status, page["Origin"])
        assert server.call("/v1/models", Origin="https://chat.example")[0] == 200
        assert server.call("/v1/models", Origin="https://other.example")[0] == 403
        for key in ("", "secret", "Bearer secre", "Bearer sécret"):
            assert [server.call(path, Authorization=key)[0] for path in ("/metrics", "/health")] == [401, 200]
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="wrong").models.list()


def test_a_port_in_use(server):
    with pytest.raises(OSError, match=f"cannot listen on 127.0.0.1 port {server.port}"):
        bound_socket("127.0.0.1", server.port)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_disconnect_frees_its_place(stream):
    with InProcess(chat_model(), tokenizer(), max_running=1, max_queue=1) as server:
        server.pause = threading.Event()
        connections = [server.send(COMPLETE, ENDLESS | {"stream": stream}) for _ in range(2)]
        wait_for(lambda: server.metric("open_requests") == 2)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            server.complete("a")
        for connection in connections:
            connection.close()
        wait_for(lambda: server.metric("requests_total", status="499") == 2)
        server.pause.set()
        server.wait_until_idle()
        assert server.metric("generated_tokens_total") <= 2 and server.complete("a").usage.prompt_tokens == 1


def test_a_failure_reaches_its_own_client_alone(server, monkeypatch):
    def fail_later(ids, scores):
        return scores if ids.shape[1] < 9 else scores * float("nan")

    def ask(seed, stream=False):
        return server.complete("a", max_tokens=300, seed=seed, stream=stream, extra_body={"ignore_eos": True})

    expected, make = ask(1).choices[0].text, server.text_model.sampling.sampler
    monkeypatch.setattr(
        server.text_model.sampling,
        "sampler",
        lambda body, *rest: make(body, *rest[:-1], [fail_later] * (body.seed - 1)),
    )
    with ThreadPoolExecutor() as pool:
        good = pool.submit(ask, 1)
        with pytest.raises(openai.InternalServerError, match="NaN"):
            ask(2)
        with pytest.raises(openai.APIError, match="NaN"):
            list(ask(2, stream=True))
    assert good.result().choices[0].text == expected


def test_a_step_without_memory_costs_only_the_newest_request(server, monkeypatch):
    scheduler, run = server.text_model.scheduler, server.text_model.scheduler._run

    def run_or_fail(batch):
        if len(batch) > 1:
            raise MemoryError
        return run(batch)

    monkeypatch.setattr(scheduler, "_run", run_or_fail)
    older = server.send(COMPLETE, ENDLESS | {"max_tokens": 2000})
    wait_for(lambda: scheduler.running)
    assert server.call(COMPLETE, ENDLESS)[0] == 500
    assert json.load(older.getresponse())["usage"]["completion_tokens"] == 2000


def test_memory_limits_the_context():
    with InProcess(chat_model(), tokenizer(), state_bytes=64_000) as server:
        assert server.client.models.list().data[0].max_model_len == 100  # A token takes 512 bytes and a quarter more.
    with pytest.raises(ValueError, match="the model holds 4096"):
        InProcess(chat_model(), tokenizer(), context=5000)


def test_a_second_signal_cancels_at_once():
    with InProcess(chat_model(), tokenizer()) as server:
        server.pause = threading.Event()
        whole, stream = (server.send(COMPLETE, ENDLESS | {"stream": each}) for each in (False, True))
        wait_for(lambda: server.metric("open_requests") == 2)
        server.server.stop()
        server.server.stop()
        assert whole.getresponse().status == 503 and b'"code":"shutting_down"' in stream.getresponse().read()
        server.pause.set()
