"""How text is cut into words before byte-level BPE, for each name that `tokenizer.ggml.pre` may hold."""

from dataclasses import dataclass

from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...] = ()  # Each pattern splits the pieces that the one before has left.
    gpt2_words: bool = False  # If this is set, GPT-2's own pattern runs after `patterns`.
    last_patterns: tuple[str, ...] = ()
    whole_words: bool = False  # A word that is in the vocabulary is one token, whatever the merges would make of it.
    adds_bos: bool = False  # The file may override this default.


def _each(names: str, settings: PreTokenizer) -> dict[str, PreTokenizer]:
    return dict.fromkeys(names.split(), settings)


def _like(name: str) -> PreTokenizer:
    return PreTokenizer((GGUF_PRE_TOKENIZER_SPLITS[name],), whole_words=True, adds_bos=True)


_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
PRE_TOKENIZERS = {
    **{name: PreTokenizer((pattern,)) for name, pattern in GGUF_PRE_TOKENIZER_SPLITS.items()},
    **_each("llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano", _like("llama-bpe")),
    **_each("tekken pixtral", _like("tekken")),
    **_each("stablelm2 hunyuan solar-open", PreTokenizer((GGUF_PRE_TOKENIZER_SPLITS["qwen2"],))),
    **_each("gpt-2 phi-2 mpt olmo jais trillion gigachat a.x-4.0 mellum", PreTokenizer(gpt2_words=True)),
    **_each("smollm starcoder refact command-r codeshell exaone minerva-7b", PreTokenizer((r"\p{N}",), True)),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+",), True, (r"\p{N}+", "[0-9]{3}")),
}
