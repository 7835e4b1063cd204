"""Chats with images, on tiny models."""

import base64
import io
import threading

import openai
import pytest
import tiny
import transformers
from PIL import Image
from servers import VOCABULARY, InProcess, tokenizer, wait_for

from ipex_lowbit import FallbackWarning, optimize_model

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}<|stop|>{% endfor %}<|start|>assistant\n"
)
QUESTION = "What is it that one can see in this picture?"


def picture(colour, size=(28, 28)):
    return Image.new("RGB", size, colour)


def url_of(image, kind="PNG"):
    image.save(file := io.BytesIO(), kind)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def asking(*urls, question=QUESTION):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]


def generated(server, *images):
    parts = [*({"type": "image", "image": each} for each in images), {"type": "text", "text": QUESTION}]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = server.processor.apply_chat_template([{"role": "user", "content": parts}], **options)
    ids = server.model.generate(**inputs, max_new_tokens=12)[0, inputs["input_ids"].shape[1] :]
    return server.processor.tokenizer.decode(ids, skip_special_tokens=True)


@pytest.fixture(scope="module")
def seer():
    sizes = {"size": {"longest_edge": 28}, "max_image_size": {"longest_edge": 28}, "do_image_splitting": False}
    images = transformers.Idefics3ImageProcessorPil(**sizes)
    processor = transformers.Idefics3Processor(images, tokenizer(), 4, TEMPLATE.replace("IMAGE", "<image>"))
    text = tiny.TEXT | {"model_type": "llama", "vocab_size": VOCABULARY}
    model = tiny.build("idefics3", text_config=text, image_token_id=processor.image_token_id)
    with InProcess(optimize_model(model, "fp16", kv_cache="fp32"), processor) as server:
        yield server


def test_answers_are_those_of_generate_and_an_image_is_encoded_once(seer):
    red, blue, cached, texts = picture("red"), picture("blue"), [], []
    for images in ([red], [blue], [red], [red, blue], []):
        answer = seer.chat(asking(*map(url_of, images)), max_tokens=12, temperature=0)
        texts.append(answer.choices[0].message.content)
        assert texts[-1] == generated(seer, *images)
        cached.append(answer.usage.prompt_tokens_details.cached_tokens)
    assert texts[0] != texts[1] and [each > 20 for each in cached] == [False, False, True, False, False]
    assert seer.samples("model_info")[0].labels["decode_loop"] == "engine"
    tiny.assert_fused(seer.model)


def test_text_that_spells_the_image_token_stays_text(seer):
    seer.chat(asking(url_of(picture("red")), question="An <image> tag"), max_tokens=1)
    assert seer.prompts[-1].count(seer.processor.image_token_id) == 4
    assert "An <image> tag" in seer.processor.decode(seer.prompts[-1])


def test_a_disconnect_ends_the_work_on_an_image(seer):
    (first, second), seen, go_on = seer.model.model.vision_model.encoder.layers, [], threading.Event()
    with (
        first.register_forward_hook(lambda *_: (seen.append("first"), go_on.wait(60), None)[-1]),
        second.register_forward_hook(lambda *_: seen.append("second")),
    ):
        connection = seer.send("/v1/chat/completions", {"messages": asking(url_of(picture("green")))})
        wait_for(lambda: seen)
        connection.close()
        wait_for(lambda: not seer.metric("open_requests"))
        go_on.set()
        seer.wait_until_idle()
    assert seen == ["first"]


def test_more_requests_than_places_for_images(seer):
    streams = [seer.chat(asking(url_of(picture("red"), "JPEG")), max_tokens=2, stream=True) for _ in range(6)]
    assert all(list(each)[-1].choices[0].finish_reason for each in streams)


@pytest.mark.parametrize(
    ("urls", "cause"),
    [
        (["http://127.0.0.1:{port}/health"], "must be a data URL"),
        (["{path}"], "must be a data URL"),
        (["file://{path}"], "must be a data URL"),
        (["data:image/png;base64,é"], "is no PNG"),
        ([url_of(picture("red"), "TIFF")], "is no PNG"),
        ([url_of(Image.effect_noise((28, 28), 50))[:202]], "damaged"),
        ([url_of(picture("red", (1, 201)))], "200 times"),
        ([url_of(Image.new("1", (5001, 5001)))] * 2, "50,000,000 pixels"),
        ([url_of(picture("red"))] * 9, "the limit is 8"),
    ],
    ids=range(9),
)
def test_refusals(seer, tmp_path, urls, cause):
    picture("red").save(path := tmp_path / "red.png")
    with pytest.raises(openai.BadRequestError, match=cause):
        seer.chat(asking(*(url.format(port=seer.port, path=path) for url in urls)))
    assert seer.metric("requests_total", route="/health") == 0


def test_a_model_with_cross_attention():
    own = tokenizer(special=["<|image|>"])
    images = transformers.MllamaImageProcessorPil(size={"height": 14, "width": 14})
    processor = transformers.MllamaProcessor(images, own, chat_template=TEMPLATE.replace("IMAGE", "<|image|>"))
    config = tiny.mllama()
    config.text_config.vocab_size, config.image_token_index = len(own) - 1, processor.image_token_id
    model = optimize_model(tiny.stir(transformers.MllamaForConditionalGeneration(config)), "fp16")
    with pytest.warns(FallbackWarning, match="not batched"):
        server = InProcess(model, processor)
    with server:
        answer = server.chat(asking(url_of(picture("red"))), max_tokens=12, temperature=0)
    assert answer.choices[0].message.content == generated(server, picture("red"))
