"""Tokens' bytes in a SentencePiece vocabulary, which the byte-level one of the other tests does not show."""

import transformers
from tokenizers import Tokenizer, decoders, models

from ipex_lowbit.serve.text.decoding import Vocabulary


def test_spaces_and_byte_tokens():
    names = ["▁It", "'s", "▁", "<0xC3>", "<0xA9>", "\ufffd"]
    core = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(left=1)]
    core.decoder = decoders.Sequence(steps)
    vocabulary = Vocabulary(transformers.PreTrainedTokenizerFast(tokenizer_object=core), 7)
    assert [vocabulary[token] for token in range(7)] == [b" It", b"'s", b" ", b"\xc3", b"\xa9", "\ufffd".encode(), b""]
    assert vocabulary.as_first(0) == b"It"
