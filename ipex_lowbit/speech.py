"""Speech to text: from the bytes of an audio file, through Whisper, to a transcript."""

import html
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from types import SimpleNamespace
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np
import torch
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from .hf.logs import only_errors_logged

# Playlists are not among these containers, and no protocol is called "none", so FFmpeg reads only the given bytes.
_ONLY_THIS_FILE = {"format_whitelist": "wav,mp3,flac,ogg,mov,matroska", "protocol_whitelist": "none"}
_RATES = range(1_000, 768_001)
_LOUDEST = 2.0**32  # Full scale is 1. A spectrogram of far larger samples would overflow.


def _resampled(container: Any, sampling_rate: int) -> Iterator[Any]:
    """Yields frames of interleaved floats. A file's rate and channels may change on the way."""
    frames = container.decode(container.streams.audio[0])
    for (rate, _, _), alike in groupby(frames, lambda each: (each.sample_rate, each.layout.name, each.format.name)):
        if rate not in _RATES:
            raise ValueError(f"the audio's sample rate is {rate:,} Hz, not from {_RATES[0]:,} to {_RATES[-1]:,}")
        resampler = av.AudioResampler(format="flt", rate=sampling_rate)
        for frame in chain(alike, [None]):
            yield from resampler.resample(frame)


def read_audio(file: BinaryIO, sampling_rate: int, max_seconds: float | None = None) -> np.ndarray:
    """Decodes a file's first audio stream to mono float32 samples, or raises a `ValueError` that says why not."""
    # FFmpeg would guess the format from the file's name, so it gets none.
    methods = ("read", "seek", "tell") if file.seekable() else ("read",)
    source: Any = SimpleNamespace(**{name: getattr(file, name) for name in methods})
    try:
        container = av.open(source, "r", container_options=_ONLY_THIS_FILE, metadata_errors="ignore")
    except (av.FFmpegError, OSError):
        if file.seekable() and not file.seek(0, 2):
            raise ValueError("the file is empty") from None
        raise ValueError("the file is damaged, or is not audio in wav, mp3, flac, ogg, m4a, mp4 or webm") from None
    parts, count = [], 0
    with container:
        if not container.streams.audio:
            raise ValueError("the file has no audio stream")
        try:
            for frame in _resampled(container, sampling_rate):
                count += frame.samples
                if max_seconds is not None and count > max_seconds * sampling_rate:
                    raise ValueError(f"the audio is longer than the limit of {max_seconds:g} seconds")
                channels = frame.to_ndarray().reshape(frame.samples, -1)
                if not (np.abs(channels) <= _LOUDEST).all():
                    raise ValueError("the audio is damaged: it has samples that are not finite, or are far too large")
                parts.append(channels.mean(1))
        except av.FFmpegError as error:
            raise ValueError(f"the audio is damaged, or its codec is unknown: {error.strerror}") from None
    if not count:
        raise ValueError("the audio is empty: it has no samples")
    return np.concatenate(parts)


class Segment(NamedTuple):
    start: float  # In seconds.
    end: float
    text: str


def _clock(seconds: float, separator: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{separator}{milliseconds % 1000:03}"


def _cue(segment: Segment, separator: str) -> str:
    """A blank line in the text would end the cue, and an arrow would start another."""
    text = " ".join(segment.text.split())
    text = html.escape(text, quote=False) if separator == "." else text.replace("-->", "-- >")
    return f"{_clock(segment.start, separator)} --> {_clock(segment.end, separator)}\n{text}\n\n"


@dataclass(frozen=True)
class Transcript:
    text: str
    language: str  # Whisper's code for it, such as "en".
    duration: float  # In seconds.
    segments: list[Segment]  # This is empty unless timestamps were asked for.

    def srt(self) -> str:
        return "".join(f"{number}\n{_cue(each, ',')}" for number, each in enumerate(self.segments, 1))

    def vtt(self) -> str:
        return "WEBVTT\n\n" + "".join(_cue(each, ".") for each in self.segments)


def takes_speech(model: Any) -> bool:
    """Whether `transcribe` can run the model."""
    return model.config.model_type == "whisper" and hasattr(model, "detect_language")


def _language_tokens(model: Any) -> dict[str, int]:
    """Maps the code of each language to its token. An English-only model has none."""
    config = model.generation_config
    tokens = getattr(config, "lang_to_id", None) if getattr(config, "is_multilingual", True) else None
    return {name.strip("<|>"): token for name, token in (tokens or {}).items()}


def _language_code(model: Any, language: str) -> str:
    code, known = TO_LANGUAGE_CODE.get(language.lower(), language.lower()), _language_tokens(model)
    if not known and code != "en":
        raise ValueError(f"the model knows only English, not the language {language[:40]!r}")
    if known and code not in known:
        raise ValueError(f"unknown language {language[:40]!r}: the model knows {', '.join(sorted(known))}")
    return code


def _prompt_ids(model: Any, tokenizer: Any, prompt: str) -> torch.Tensor:
    """Tokenizes past the added tokens, since `split_special_tokens` would still read a timestamp as one."""
    backend, limit = tokenizer.backend_tokenizer, model.config.max_target_positions // 2 - 1
    text = " " + prompt.strip().encode(errors="replace").decode()
    words = backend.pre_tokenizer.pre_tokenize_str(text)
    ids = [token.id for word, _ in words for token in backend.model.tokenize(word)]
    if len(ids) > limit:
        raise ValueError(f"the prompt has {len(ids)} tokens, and the model takes at most {limit}")
    return torch.tensor([tokenizer.convert_tokens_to_ids("<|startofprev|>"), *ids], device=model.device)


def _timed(tokens: list[int], time_zero: int) -> Iterator[tuple[int, int | None, list[int]]]:
    """Yields each run of text with the timestamps before and after it. The last may have none after it."""
    start, text = 0, list[int]()
    for token in tokens:
        if token < time_zero:
            text.append(token)
            continue
        if text:
            yield start, token - time_zero, text
        start, text = token - time_zero, []
    if text:
        yield start, None, text


def _split_window(tokens: list[int], time_zero: int, steps: int) -> tuple[list[tuple[int, int, list[int]]], int]:
    """Returns a window's runs of text, and how far they reach, in steps of its timestamps.

    Whisper opens a run that it does not close when the window cuts into it. The next window then starts with that run.
    """
    runs = list(_timed(tokens, time_zero))
    closed = [(start, end, text) for start, end, text in runs if end is not None]
    is_cut = len(closed) < len(runs) or (len(tokens) > 1 and min(tokens[-2:]) >= time_zero)
    if is_cut and closed and 0 < closed[-1][1] < steps:
        return closed, closed[-1][1]
    return [(start, steps if end is None else end, text) for start, end, text in runs], steps


@torch.no_grad()
def transcribe(
    model: Any,
    processor: Any,
    samples: np.ndarray,
    language: str | None = None,
    prompt: str | None = None,
    temperature: float = 0.0,
    timestamps: bool = False,
    check: Callable[[], None] | None = None,
) -> Transcript:
    """Transcribes mono samples at the processor's rate, of any length, one window of 30 seconds at a time.

    `check` is called before each window, and may raise to cancel. The language is detected from the first window.
    """
    if not takes_speech(model):
        raise ValueError(f"{type(model).__name__} does not transcribe speech: use a Whisper model")
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature is a number from 0 up, not {temperature}")
    if samples.ndim != 1 or not len(samples):
        raise ValueError(f"the samples must be one channel and not empty, but their shape is {samples.shape}")
    extractor, tokenizer, languages = processor.feature_extractor, processor.tokenizer, _language_tokens(model)
    language = _language_code(model, language) if language else None if languages else "en"
    rate, window, steps = extractor.sampling_rate, extractor.n_samples, model.config.max_source_positions
    is_timed = timestamps or len(samples) > window  # Timestamps say where the next window starts.
    options = {
        "prompt_ids": _prompt_ids(model, tokenizer, prompt) if prompt and prompt.strip() else None,
        "temperature": float(temperature) if temperature > 1e-4 else 0.0,  # Dividing by less could overflow.
        "return_timestamps": is_timed,
        "force_unique_generate_call": True,
        "num_beams": 1,
    }
    time_zero = getattr(model.generation_config, "no_timestamps_token_id", model.config.vocab_size) + 1
    control = range(tokenizer.eos_token_id, time_zero if is_timed else model.config.vocab_size)  # Text comes first.
    start_token, segments, position = model.generation_config.decoder_start_token_id, [], 0
    while position < len(samples):
        if check is not None:
            check()
        features = extractor(samples[position : position + window], sampling_rate=rate, return_tensors="pt")
        encoded = model.get_encoder()(features.input_features.to(model.device, model.dtype))
        if language is None:
            detected = int(model.detect_language(encoder_outputs=encoded))
            language = next(code for code, token in languages.items() if token == detected)
        task = {"language": f"<|{language}|>", "task": "transcribe"} if languages else {}
        with only_errors_logged():  # Whisper's `generate` warns of arguments that it passes to itself.
            tokens = model.generate(encoder_outputs=encoded, **options, **task)[0].tolist()
        answer = [each for each in tokens[tokens.index(start_token) :] if each not in control]
        runs, reach = _split_window(answer, time_zero, steps)
        for start, end, text in runs:
            times = (min(position + each * window // steps, len(samples)) / rate for each in (start, end))
            segments.append(
                Segment(next(times), next(times), tokenizer.decode(text, clean_up_tokenization_spaces=False))
            )
        position += reach * window // steps
    timed = [each._replace(text=each.text.strip()) for each in segments if timestamps and each.text.strip()]
    assert language is not None
    return Transcript("".join(each.text for each in segments).strip(), language, len(samples) / rate, timed)
