"""The real command on real models, with the openai client."""

import json
import re
import signal
from pathlib import Path

import numpy as np
import openai
import pytest
from servers import Process

pytestmark = pytest.mark.hub
ROOT = Path(__file__).parents[2]


def test_a_chat_model_from_start_to_sigterm(monkeypatch, capsys):
    with Process("HuggingFaceTB/SmolLM2-135M-Instruct", "--low-bit", "sym_int8", key="secret") as server:
        assert server.call("/health", Authorization="") == (200, {"status": "ok"})
        assert server.call("/v1/models", Authorization="")[0] == 401
        assert server.samples("model_info")[0].labels["decode_loop"] == "engine"
        greedy = {"temperature": 0, "max_tokens": 40}
        answer = server.chat("What is the capital of France?", **greedy).choices[0]
        assert "Paris" in answer.message.content and answer.finish_reason == "stop"
        assert server.complete("One, two, three,", stop=",", **greedy).choices[0].text == " four"
        counts = [server.chat(text, max_tokens=1).usage.prompt_tokens for text in ("a", "a<|im_end|>")]
        assert counts[1] > counts[0] + 3

        city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
        tool = {"type": "function", "function": {"name": "weather", "parameters": city}}
        message = server.chat("How is the weather in Oslo?", tools=[tool], tool_choice="required", **greedy)
        assert json.loads(message.choices[0].message.tool_calls[0].function.arguments) == {"city": "Oslo"}

        monkeypatch.setenv("OPENAI_BASE_URL", str(server.client.base_url))
        monkeypatch.setenv("OPENAI_API_KEY", "secret")
        for page in ("serving.md", "recipes.md"):
            blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / page).read_text())
            (code,) = (each for each in blocks if "import OpenAI" in each)
            exec(code, {})
            assert "Paris" in capsys.readouterr().out

        options = {"stream": True, "extra_body": {"ignore_eos": True}}
        short, endless = (server.chat(max_tokens=count, **options) for count in (12, 8000))
        server.process.send_signal(signal.SIGTERM)
        assert list(short)[-1].choices[0].finish_reason == "length"
        with pytest.raises(openai.APIError, match="shutting down"):
            list(endless)
        assert server.process.wait(30) == 0


def test_an_embedder():
    from sentence_transformers import SentenceTransformer

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A cat sleeps.", "Interest rates rose again last week."]
    with Process(name) as server:
        got = np.array([each.embedding for each in server.client.embeddings.create(model=name, input=texts).data])
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0
    assert (got * SentenceTransformer(name, device="cpu").encode(texts)).sum(1).min() > 0.998


def test_speech():
    with Process("openai/whisper-tiny") as server:
        file = ROOT / "tests/fixtures/speech.ogg"
        answer = server.client.audio.transcriptions.create(model=server.name, file=file, response_format="verbose_json")
    assert "morning" in answer.text.lower() and answer.language == "en" and answer.segments[-1].end <= answer.duration
