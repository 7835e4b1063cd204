"""Hybrids, embedders, Whisper and LoRA, each against its yardstick, taking turns."""

import argparse
import copy
import wave
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import transformers
from fused import require_engine, require_fused
from huggingface_hub import hf_hub_download
from peer import model_name

from ipex_lowbit import AutoModelForCausalLM, explain, optimize_model
from ipex_lowbit.measure.speed import decode_rate, median_ratio, prefill_rate, seconds, take_turns
from ipex_lowbit.measure.table import table

Rows = Iterator[dict[str, Any]]
# The widths of Qwen3.5-2B and of Gemma 4 E2B, with half their layers.
REAL_WIDTHS = {
    "Qwen3.5": partial(
        transformers.Qwen3_5TextConfig,
        **{"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 12, "tie_word_embeddings": True},
        **{"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16},
    ),
    "Gemma 4": partial(
        transformers.Gemma4TextConfig,
        **{"hidden_size": 1536, "intermediate_size": 6144, "num_hidden_layers": 18, "num_key_value_heads": 1},
        **{"num_kv_shared_layers": 12, "use_double_wide_mlp": True},
    ),
}


def race(label: str, ours: Callable[[], float], yardstick: Callable[[], float], rounds: int) -> dict[str, Any]:
    ours(), yardstick()
    rates = take_turns({"ours": ours, "yardstick": yardstick}, rounds)
    medians = {name: median(each) for name, each in rates.items()}
    return {"measure": label, **medians, "ratio": median_ratio(rates["ours"], rates["yardstick"])}


def gigabytes_read(model: Any) -> Callable[[], float]:
    """The rate at which decoding reads weights. Of an embedding it reads one row, unless the head shares it."""
    tables = {each.weight for each in model.modules() if isinstance(each, torch.nn.Embedding)} - {model.lm_head.weight}
    size = explain(model).weight_bytes - sum(each.nbytes for each in tables)
    return lambda: size * decode_rate(model, 32) / 1e9


def hybrids(args: argparse.Namespace) -> Rows:
    dense = AutoModelForCausalLM.from_pretrained(model_name("1.7B"), load_in_4bit=True)
    for name, config in REAL_WIDTHS.items():
        model = optimize_model(transformers.AutoModelForCausalLM.from_config(config()).eval())
        yield race(
            f"{name} against SmolLM2-1.7B, GB of weights a second", *map(gigabytes_read, (model, dense)), args.rounds
        )
        yield race(
            f"{name} against SmolLM2-1.7B, prompt tokens/s",
            *(partial(prefill_rate, each) for each in (model, dense)),
            args.rounds,
        )
        require_engine(model)


def embedder(args: argparse.Namespace) -> Rows:
    import onnxruntime
    from sentence_transformers import SentenceTransformer

    lines = args.text.read_text(encoding="utf-8").splitlines()
    passages = [line for line in lines if len(line.split()) >= 20][:32]
    stock = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    ours = optimize_model(copy.deepcopy(stock), "sym_int8")
    inputs = stock.tokenizer(passages, padding=True, truncation=True, max_length=256, return_tensors="pt")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry(
        "session.force_spinning_stop", "1"
    )  # Idle threads must not slow the others' turns.
    session = onnxruntime.InferenceSession(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), options
    )
    arrays = {name: value.numpy() for name, value in inputs.items()}

    def rate(run: Callable[[], Any]) -> Callable[[], float]:
        return lambda: len(passages) / seconds(run)

    ours_alone, stock_alone = (rate(partial(each[0].auto_model, **inputs)) for each in (ours, stock))
    cosine = torch.cosine_similarity(*(each.encode(passages, convert_to_tensor=True) for each in (ours, stock))).min()
    print(f"{1 - inputs.attention_mask.float().mean():.0%} of the batch is padding. The least cosine is {cosine:.5f}.")
    rounds = 3 * args.rounds
    yield race("MiniLM against float32, passages/s", ours_alone, stock_alone, rounds)
    yield race("the same through encode()", *(rate(partial(each.encode, passages)) for each in (ours, stock)), rounds)
    yield race("MiniLM against ONNX Runtime's int8", ours_alone, rate(partial(session.run, None, arrays)), rounds)
    require_fused(ours)


def whisper(args: argparse.Namespace) -> Rows:
    with wave.open(str(args.audio)) as file:
        if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, 16000):
            raise ValueError(f"{args.audio} is not 16-bit mono at 16 kHz.")
        audio = np.frombuffer(file.readframes(30 * 16000), np.int16).astype(np.float32) / 2**15
    ours, stock = (transformers.pipeline("automatic-speech-recognition", "openai/whisper-base") for _ in range(2))
    optimize_model(ours.model, "sym_int8")
    for beams in (1, 5):
        runs = [partial(each, audio, generate_kwargs={"language": "en", "num_beams": beams}) for each in (ours, stock)]
        rates = (lambda run=run: len(audio) / 16000 / seconds(run) for run in runs)
        row = race(f"whisper-base with {beams} beams against float32, seconds of speech a second", *rates, args.rounds)
        yield row | {"same transcript": runs[0]() == runs[1]()}
        (require_engine if beams == 1 else require_fused)(ours.model)


def lora(args: argparse.Namespace) -> Rows:
    import peft

    for size, low_bit in (("135M", "sym_int4"), ("135M", "sym_int8"), ("1.7B", "sym_int4")):
        base = AutoModelForCausalLM.from_pretrained(model_name(size), load_in_low_bit=low_bit)
        config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
        adapted = peft.get_peft_model(copy.deepcopy(base), config).eval()
        for phase, rate in (("decode", decode_rate), ("prefill", prefill_rate)):
            yield race(
                f"{size} {low_bit} {phase} with a rank-16 LoRA against without",
                partial(rate, adapted),
                partial(rate, base),
                args.rounds,
            )
        require_engine(adapted)


def main() -> None:
    suites = {each.__name__: each for each in (hybrids, embedder, whisper, lora)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=suites, default=list(suites))
    parser.add_argument("--text", type=Path, help="for the embedder: a UTF-8 file with a passage on each line")
    parser.add_argument("--audio", type=Path, help="for whisper: a WAV file of English speech, 16-bit mono at 16 kHz")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for suite, option in (("embedder", "text"), ("whisper", "audio")):
        if suite in args.only and getattr(args, option) is None:
            parser.error(f"{suite} needs --{option}")
    with torch.no_grad():
        for name in args.only:
            print(table(list(suites[name](args))), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
