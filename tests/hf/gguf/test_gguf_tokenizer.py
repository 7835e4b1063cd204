"""What a GGUF file says of its tokens is applied."""

import pytest
import tiny
import torch
import transformers
from gguf_files import CONVERTED, TOKENS, small_model, write_gguf

from ipex_lowbit import AutoModelForCausalLM


@pytest.fixture
def opened(tmp_path):
    def opened(stock=None, others=None, **keys):
        keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | (others or {})
        return AutoModelForCausalLM.from_gguf(write_gguf(tmp_path, stock or small_model(), keys))

    return opened


def pieces(tokenizer, text):
    return tokenizer.convert_ids_to_tokens(tokenizer(text).input_ids)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, "ab Ġ 12 Ġ c d ! c d"),
        ({"add_bos_token": True, "add_eos_token": True}, "<s> ab Ġ 12 Ġ c d ! c d </s>"),
        ({"pre": "llama-bpe"}, "<s> ab Ġ 12 Ġ c d ! c d"),
        ({"pre": "llama-bpe", "add_bos_token": False}, "ab Ġ 12 Ġ c d ! c d"),
        ({"pre": "qwen2"}, "ab Ġ 1 2 Ġ c d ! c d"),
        ({"pre": "smollm"}, "ab Ġ 1 2 Ġ c d ! c d"),
    ],
)
def test_byte_level_settings_also_survive_a_save(opened, tmp_path, keys, expected):
    model, tokenizer = opened(**keys)
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path / "saved")
    for each in (tokenizer, transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")):
        assert pieces(each, "ab 12 cd!cd") == expected.split()


def test_llama_3_takes_a_known_word_without_a_merge(opened):
    assert pieces(opened(pre="llama-bpe")[1], "cd") == ["<s>", "cd"]
    assert pieces(opened(pre="gpt-2")[1], "cd") == ["c", "d"]


def test_sentencepiece(opened):
    tokens = ["<unk>", "<s>", "</s>", "▁", "a", "b", "c", "ab", "bc", "<0x0A>"]
    keys = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3, *[1] * 6, 6], "merges": None}
    keys |= {"scores": [0.0] * 7 + [-2.0, -1.0, 0.0], "bos_token_id": None, "eos_token_id": None}
    tokenizer = opened(**keys)[1]
    assert pieces(tokenizer, "abc ab\n") == ["<s>", "▁", "a", "bc", "▁", "ab", "<0x0A>"]
    assert tokenizer.decode(tokenizer("abc ab\n").input_ids, skip_special_tokens=True) == "abc ab\n"
    assert pieces(opened(**keys, add_space_prefix=False, add_bos_token=False)[1], "abz") == ["ab", "<unk>"]


def test_control_and_user_defined_tokens_stay_whole(opened):
    tokens = [*TOKENS[:-2], "<é x>", "<think>"]
    tokenizer = opened(tokens=tokens, token_type=[3] * 3 + [1] * 96 + [3, 4], padding_token_id=0)[1]
    ids = tokenizer("<é x><think>ab").input_ids
    assert ids == [99, 100, 4] and tokenizer.decode(ids, skip_special_tokens=True) == "<think>ab"
    assert len(tokenizer) == 101 and tokenizer(["ab", "aaa"], padding=True).input_ids[0] == [4, 0, 0]


@pytest.mark.parametrize("how", ["eot_token_id", "eom_token_id", "name"])
def test_generation_stops_at_the_end_of_a_turn(opened, tmp_path, how):
    stock, prompt = small_model(), torch.tensor([[40, 41, 42]])
    said = stock.generate(prompt, max_new_tokens=6, do_sample=False)[0].tolist()
    last = said[4]
    assert len(said) == 9 and last != said[3]
    renamed = {"tokens": [*TOKENS[:last], "<|im_end|>", *TOKENS[last + 1 :]], "merges": ["1 2"]}
    model, _ = opened(stock, **renamed if how == "name" else {how: last})
    model.save_pretrained(tmp_path / "saved")
    floats = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="model.gguf")
    for each in (model, floats, AutoModelForCausalLM.load_low_bit(tmp_path / "saved")):
        assert each.generate(prompt, max_new_tokens=6)[0].tolist() == said[:5]
    tiny.assert_fused(model)


def test_named_chat_templates(opened):
    templates = {"tokenizer.chat_template": "{{ bos_token }}plain", "tokenizer.chat_template.tool_use": "tools"}
    tokenizer = opened(others=templates | {"tokenizer.chat_templates": ["tool_use"]})[1]
    chat = [{"role": "user", "content": "hi"}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "<s>plain"
    assert tokenizer.apply_chat_template(chat, tokenize=False, chat_template="tool_use") == "tools"


def test_files_beside_it_change_nothing(opened, tmp_path):
    tiny.tokenizer().save_pretrained(tmp_path)
    transformers.GPT2Config().save_pretrained(tmp_path)
    transformers.GenerationConfig(eos_token_id=9).save_pretrained(tmp_path)
    model, tokenizer = opened()
    assert tokenizer("ab 12").input_ids == [4, 3, 5] and tokenizer.chat_template is None
    assert (model.config.model_type, model.generation_config.eos_token_id) == ("llama", 2)


def test_gemma_4_merges_characters_and_always_starts_with_bos(opened):
    tokens = ["<pad>", "<s>", "</s>", "▁", "a", "b", "▁a", "ab", "<0x0A>", "<turn|>"]
    keys = {"model": "gemma4", "tokens": tokens, "token_type": [3, 3, 3, *[1] * 5, 6, 3], "merges": ["▁ a", "a b"]}
    model, tokenizer = opened(**keys, add_bos_token=False, add_space_prefix=False)
    assert pieces(tokenizer, "ab ab\n") == ["<s>", "ab", "▁a", "b", "<0x0A>"]
    assert tokenizer.decode(tokenizer(" ab ab\n").input_ids, skip_special_tokens=True) == " ab ab\n"
    assert model.generation_config.eos_token_id == [2, 9]


@pytest.mark.parametrize(("names", "stops"), [("<|end|> <|return|> <|call|>", [2, 99, 100]), ("<|end|> é ü", [2, 98])])
def test_gpt_oss_goes_on_after_the_end_of_a_message(opened, names, stops):
    assert opened(tokens=[*TOKENS[:-3], *names.split()])[0].generation_config.eos_token_id == stops


@pytest.mark.parametrize(("name", "eats"), [("phi3", True), ("mixtral", False)])
def test_phi_3_tokens_take_the_space_after_them(name, eats):
    tokenizer = AutoModelForCausalLM.from_gguf(CONVERTED / f"{name}.gguf")[1]
    assert (tokenizer("</s>  the").input_ids == tokenizer("</s>the").input_ids) is eats
