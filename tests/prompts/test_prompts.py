"""Texts and pictures as a model gets them."""

import numpy as np
import servers
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, processors

from ipex_lowbit.prompts import Prompter, as_rgb


def test_a_unigram_vocabulary_finds_no_special_token_in_a_text():
    pieces = [("<unk>", 0.0), ("</s>", 0.0), *((each, -5.0) for each in "a</s>")]
    core = Tokenizer(models.Unigram(pieces, 0))
    core.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", eos_token="</s>")
    assert tokenizer.convert_ids_to_tokens(Prompter(tokenizer).text_ids("a</s>a")) == [*"a</s>a", "</s>"]


def test_spellings_within_spellings_and_markup_that_is_not_special():
    tokenizer = servers.tokenizer(servers.CHAT_TEMPLATE + "{# <think> #}", special=["<<b>>", "<b>", "b>>"])
    tokenizer.add_tokens(["<think>"])
    prompter, text = Prompter(tokenizer), "<<b>> <think>"
    messages = prompter.marked_messages([{"role": role, "content": text} for role in ("user", "assistant")])
    ids = prompter.chat_inputs(messages)["input_ids"][0]
    added = [name for name in tokenizer.convert_ids_to_tokens(ids) if len(name) > 1]
    assert added == ["<|start|>", "<|stop|>", "<|start|>", "<think>", "<|stop|>", "<|start|>"]
    assert tokenizer.decode(ids).count(text) == 2


def test_pictures_are_as_a_viewer_shows_them():
    assert as_rgb(Image.new("RGBA", (1, 1), (0, 0, 0, 0))).getpixel((0, 0)) == (255, 255, 255)
    assert as_rgb(Image.fromarray(np.full((1, 1), 128 * 257, np.uint16))).getpixel((0, 0)) == (128, 128, 128)
    sideways = Image.new("RGB", (2, 1))
    sideways.getexif()[0x0112] = 6
    assert as_rgb(sideways).size == (1, 2)
