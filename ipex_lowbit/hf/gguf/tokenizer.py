"""Builds the tokenizer that a GGUF file describes, so that it gives the ids that llama.cpp gives."""

from typing import Any

import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers.tokenization_utils_base import generate_merges

from ...errors import CheckpointError
from .file import GgufFile
from .header import MAX_STRINGS
from .metadata import ANY, Metadata
from .pre_tokenizers import PRE_TOKENIZERS
from .vocabulary import PREFIX, Vocabulary

_SPACE = "\u2581"
_TEMPLATE = "tokenizer.chat_template"
_KEEP_SPACES = ("<unk>", "<s>", "<|endoftext|>")
_INFILL = ("fim_pre", "fim_suf", "fim_mid", "fim_pad", "fim_rep", "fim_sep", "prefix", "suffix", "middle")
# We do not apply these keys. Each is accepted with the listed values, which leave the token ids unchanged.
_NEUTRAL = {
    **{f"{role}_token_id": ANY for role in (*_INFILL, "cls")},
    **dict.fromkeys(("pre", "scores", "merges", "token_type_count", "clean_spaces"), ANY),
    **dict.fromkeys(("add_sep_token", "add_space_prefix", "remove_extra_whitespaces"), (False,)),
    **dict.fromkeys(("normalizer.lowercase", "normalizer.strip_accents"), (False,)),
}


def _merges(metadata: Metadata, ids: dict[str, int]) -> list[tuple[str, str]]:
    merges = []
    for merge in metadata.texts(f"{PREFIX}merges", most=MAX_STRINGS):
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids:
            raise CheckpointError(f"{metadata.path}: {PREFIX}merges holds {merge[:50]!r}, which is not of its tokens.")
        merges.append((left, right))
    return merges


def _byte_level(file: GgufFile, vocabulary: Vocabulary) -> tuple[Tokenizer, list[Any], bool]:
    """Returns a byte-level BPE tokenizer, its normalizers, and whether it adds BOS if the file does not say."""
    name = file.metadata.text(f"{PREFIX}pre", "") or ("qwen2" if file.architecture.startswith("qwen") else "gpt-2")
    if name not in PRE_TOKENIZERS:
        raise file.metadata.refusal(f"{PREFIX}pre", "is a pre-tokenizer that ipex-lowbit does not know")
    pre = PRE_TOKENIZERS[name]
    core = Tokenizer(models.BPE(vocabulary.ids, _merges(file.metadata, vocabulary.ids), ignore_merges=pre.whole_words))
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pre.gpt2_words),
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.last_patterns),
        ]
    )
    core.decoder = decoders.ByteLevel()
    file.metadata.flag(f"{PREFIX}add_space_prefix", False)  # llama.cpp applies it to SentencePiece alone.
    return core, [], pre.adds_bos


def _with_byte_fallback(
    vocabulary: Vocabulary, merges: list[tuple[str, str]], spaced: bool
) -> tuple[Tokenizer, list[Any], bool]:
    """Returns the same as `_byte_level`, for merges of characters. `spaced` puts a space before the text."""
    unknown = vocabulary.roles.get("unk")
    options: dict[str, Any] = {} if unknown is None else {"unk_token": vocabulary.tokens[unknown], "fuse_unk": True}
    core = Tokenizer(models.BPE(vocabulary.ids, merges, byte_fallback=True, **options))
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * spaced)
    return core, [normalizers.Prepend(_SPACE)] * spaced + [normalizers.Replace(" ", _SPACE)], True


def _sentencepiece(file: GgufFile, vocabulary: Vocabulary) -> tuple[Tokenizer, list[Any], bool]:
    """In SentencePiece, the pair whose result scores highest merges first."""
    tokens = vocabulary.tokens
    scores = file.metadata.array(f"{PREFIX}scores", [0] * len(tokens), integers=False, length=len(tokens))
    merges = generate_merges(vocabulary.ids, dict(zip(tokens, scores, strict=True)))
    return _with_byte_fallback(vocabulary, merges, file.metadata.flag(f"{PREFIX}add_space_prefix", True))


def _gemma4(file: GgufFile, vocabulary: Vocabulary) -> tuple[Tokenizer, list[Any], bool]:
    """Gemma 4 has SentencePiece's kind of tokens, and lists its merges."""
    return _with_byte_fallback(vocabulary, _merges(file.metadata, vocabulary.ids), spaced=False)


_MODELS = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _gemma4}


def _post_processor(metadata: Metadata, vocabulary: Vocabulary, adds_bos: bool) -> Any:
    """Returns a post-processor that puts BOS before a text and EOS after it, as the file asks."""
    added = {}
    # Gemma 4 needs BOS. Its first files say otherwise, and llama.cpp overrules them too.
    needed = {"bos"} & vocabulary.roles.keys() if metadata.text(f"{PREFIX}model") == "gemma4" else set()
    for role, default in (("bos", adds_bos and "bos" in vocabulary.roles), ("eos", False)):
        if metadata.flag(key := f"{PREFIX}add_{role}_token", default) or role in needed:
            if role not in vocabulary.roles:
                raise metadata.refusal(key, f"needs a {PREFIX}{role}_token_id")
            index = vocabulary.roles[role]
            added[role] = {"id": role, "ids": [index], "tokens": [vocabulary.tokens[index]]}
    single = ["bos"] * ("bos" in added) + ["$A"] + ["eos"] * ("eos" in added)
    second = [f"{piece.replace('$A', '$B')}:1" for piece in single]
    return processors.TemplateProcessing(single=single, pair=single + second, special_tokens=list(added.values()))


def _chat_templates(metadata: Metadata) -> str | dict[str, str] | None:
    default = metadata.text(_TEMPLATE, None)
    keys = [key for key in metadata.values if key.startswith(f"{_TEMPLATE}.")]
    keys += [f"{_TEMPLATE}.{name}" for name in metadata.texts(f"{_TEMPLATE}s", [], most=1024) if name != "default"]
    named = {key.removeprefix(f"{_TEMPLATE}."): metadata.text(key) for key in keys}
    for name in named:
        if not name.replace("-", "_").replace("_", "a").isalnum():  # Saving makes a file of this name.
            raise metadata.refusal(f"{_TEMPLATE}.{name}", "has a name of more than letters, digits, - and _")
    return named | ({} if default is None else {"default": default}) if named else default


def _add_whole_tokens(core: Tokenizer, vocabulary: Vocabulary, eats_spaces: bool) -> None:
    """Adds the tokens that are never split. Most of Phi-3's take the white space after them with them."""

    def added(indices: list[int], special: bool) -> list[AddedToken]:
        return [
            AddedToken(token, normalized=False, special=special, rstrip=eats_spaces and token not in _KEEP_SPACES)
            for token in map(vocabulary.tokens.__getitem__, indices)
        ]

    core.add_special_tokens(added(vocabulary.control, True))
    core.add_tokens(added(vocabulary.user_defined, False))


def build_tokenizer(file: GgufFile, vocabulary: Vocabulary, context: int) -> Any:
    metadata, tokens = file.metadata, vocabulary.tokens
    if (kind := metadata.text(f"{PREFIX}model")) not in _MODELS:
        raise metadata.refusal(f"{PREFIX}model", f"is not one of the tokenizers that are read: {', '.join(_MODELS)}")
    if not tokens:
        raise CheckpointError(f"{file.path} has no {PREFIX}tokens.")
    core, steps, adds_bos = _MODELS[kind](file, vocabulary)
    if steps := [normalizers.NFC()] * metadata.flag(f"{PREFIX}normalizer.nfc", False) + steps:
        core.normalizer = normalizers.Sequence(steps)
    core.post_processor = _post_processor(metadata, vocabulary, adds_bos)
    templates = _chat_templates(metadata)
    metadata.refuse_unread(PREFIX, _NEUTRAL)
    _add_whole_tokens(core, vocabulary, eats_spaces=(file.architecture, kind) == ("phi3", "llama"))
    named = {f"{role}_token": tokens[index] for role, index in vocabulary.roles.items() if role not in ("eot", "eom")}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template=templates,
        model_max_length=context,
        model_input_names=["input_ids", "attention_mask"],
        padding_side="left" if kind != "gpt2" else "right",
        clean_up_tokenization_spaces=False,
        **named,
    )
