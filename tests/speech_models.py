"""A tiny Whisper whose windows last two seconds, and audio files."""

import io

import av
import numpy as np
import tiny
import transformers as tf
from tokenizers.pre_tokenizers import ByteLevel

RATE, STEPS = 16000, 100
CONTROL = ["startoftranscript", "en", "de", "translate", "transcribe", "startofprev", "nospeech", "notimestamps"]


def whisper(multilingual=True):
    """Returns a stock model that says letters, and its processor."""
    symbols = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    tokenizer = tf.WhisperTokenizer({symbol: number for number, symbol in enumerate(symbols)}, [])
    tokenizer.add_tokens([f"<|{name}|>" for name in CONTROL], special_tokens=True)
    tokenizer.add_tokens([f"<|{step / 50:.2f}|>" for step in range(STEPS + 1)])
    end, ids = len(symbols) - 1, {name: tokenizer.convert_tokens_to_ids(f"<|{name}|>") for name in CONTROL}
    tokens = {"pad_token_id": end, "bos_token_id": end, "eos_token_id": end}
    tokens["decoder_start_token_id"] = ids["startoftranscript"]
    model = tiny.build(
        "whisper", vocab_size=len(tokenizer), max_source_positions=STEPS, tie_word_embeddings=False, **tokens
    )
    model.proj_out.weight[end:] *= 0.1
    languages = {"lang_to_id": {f"<|{code}|>": ids[code] for code in ("en", "de")}}
    languages["task_to_id"] = {name: ids[name] for name in ("translate", "transcribe")}
    model.generation_config = tf.GenerationConfig(
        max_length=12,
        suppress_tokens=[number for number, each in enumerate(symbols[:-1]) if not (each.isascii() and each.isalpha())],
        no_timestamps_token_id=ids["notimestamps"],
        is_multilingual=multilingual,
        **tokens | (languages if multilingual else {}),
    )
    return model, tf.WhisperProcessor(tf.WhisperFeatureExtractor(feature_size=8, chunk_length=2), tokenizer)


def tone(seconds, rate=RATE):
    return (0.5 * np.sin(2 * np.pi * 440 * np.arange(round(seconds * rate)) / rate)).astype("float32")


def audio_file(samples, container="wav", codec="pcm_f32le", rate=RATE, channels=1):
    """Returns the bytes of a file that has the same samples in each channel."""
    layout = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}[channels]
    frame = av.AudioFrame.from_ndarray(samples.repeat(channels)[None], "flt", layout)
    frame.sample_rate, frame.pts = rate, 0
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        output.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()
