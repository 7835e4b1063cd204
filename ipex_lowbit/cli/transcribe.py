"""The `transcribe` command."""

import argparse
import errno
import json
import os

from ..speech import Transcript, read_audio, takes_speech, transcribe
from .loading import load
from .streams import write_unicode


def _formatted(transcript: Transcript, path: str, format: str) -> str:
    if format == "json":
        fields = {"file": path, **vars(transcript), "segments": [each._asdict() for each in transcript.segments]}
        return json.dumps(fields) + "\n"
    if format == "text":
        return " ".join(transcript.text.splitlines()) + "\n"
    return transcript.srt() if format == "srt" else transcript.vtt()


def transcribe_files(args: argparse.Namespace) -> None:
    if args.format in ("srt", "vtt") and len(args.files) > 1:
        raise ValueError(f"--format {args.format} makes the subtitles of one file: give one at a time")
    for path in args.files:  # A wrong name is found before the model loads.
        if not os.path.exists(path):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    write_unicode()
    model, processor = load(args)
    if not takes_speech(model):
        raise ValueError(f"{type(model).__name__} does not transcribe speech: use a Whisper model")
    for path in args.files:
        with open(path, "rb") as file:
            try:
                samples = read_audio(file, processor.feature_extractor.sampling_rate)
            except ValueError as error:
                raise ValueError(f"{path}: {error}") from None
        transcript = transcribe(model, processor, samples, args.language, args.prompt, timestamps=args.format != "text")
        print(_formatted(transcript, path, args.format), end="", flush=True)
