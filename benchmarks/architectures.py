"""Vision towers and the other architectures against stock float32. Needs scikit-image for its photographs."""

import argparse
import copy
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import torch
import transformers
from fused import require_fused
from PIL import Image
from skimage import data

from ipex_lowbit import optimize_model
from ipex_lowbit.measure.speed import Limits, median_ratio, seconds, take_turns
from ipex_lowbit.measure.table import table

Rows = Iterator[dict[str, Any]]


def photographs(*names: str) -> list[Image.Image]:
    return [Image.fromarray(getattr(data, name)()).convert("RGB") for name in names]


def race(label: str, stock: Any, ours: Any, rate: Callable[[Any], float], rounds: int) -> dict[str, Any]:
    rate(ours)
    rates = take_turns({"stock": partial(rate, stock), "ours": partial(rate, ours)}, rounds)
    require_fused(ours)
    return {
        "measure": label,
        "float32": median(rates["stock"]),
        "low-bit": median(rates["ours"]),
        "ratio": median_ratio(rates["ours"], rates["stock"]),
    }


def per_second(count: int, **inputs: Any) -> Callable[[Any], float]:
    return lambda model: count / seconds(lambda: model(**inputs))


def decoding(steps: int, **inputs: Any) -> Callable[[Any], float]:
    """Tokens per second of generate(), from a cache that holds the prompt."""
    caches: dict[Any, Any] = {}
    ids = torch.cat([inputs["input_ids"], inputs["input_ids"][:, -1:]], 1)

    def rate(model: Any) -> float:
        if model not in caches:
            caches[model] = model(**inputs, logits_to_keep=1).cache
        options = {
            "cache": copy.deepcopy(caches[model]),
            "min_new_tokens": steps,
            "max_new_tokens": steps,
            "do_sample": False,
        }
        return steps / seconds(lambda: model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options))

    return rate


def siglip(rounds: int) -> Rows:
    name = "google/siglip-base-patch16-224"
    stock, processor = (
        transformers.SiglipVisionModel.from_pretrained(name),
        transformers.AutoProcessor.from_pretrained(name),
    )

    def pixels(*names: str) -> dict[str, Any]:
        return dict(processor(images=photographs(*names), return_tensors="pt"))

    inputs, others = (
        pixels("astronaut", "chelsea", "coffee", "rocket"),
        pixels("camera", "coins", "hubble_deep_field", "immunohistochemistry"),
    )
    ours = {
        low_bit: optimize_model(copy.deepcopy(stock), low_bit, calibration=calibration)
        for low_bit, calibration in (("sym_int8", None), ("w8a8", [others]))
    }
    others_by_name = {"float32": stock}
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        others_by_name["bfloat16"] = copy.deepcopy(stock).bfloat16()
    contenders = {name: partial(per_second(4, **inputs), model) for name, model in (others_by_name | ours).items()}
    take_turns(contenders, 1)
    rates = take_turns(contenders | {"peak": Limits(torch.get_num_threads()).multiply_adds_per_second}, rounds)
    weights = sum(each.numel() for each in stock.encoder.parameters() if each.ndim == 2)
    multiplies = weights * stock.embeddings.num_patches
    for name in others_by_name:
        yield {"SigLIP base": f"stock {name}", "images/s": median(rates[name])}
    for name, model in ours.items():
        require_fused(model)
        cosine = torch.cosine_similarity(model(**inputs).pooler_output, stock(**inputs).pooler_output).min()
        yield {
            "SigLIP base": name,
            "images/s": median(rates[name]),
            **{f"/ {other}": median_ratio(rates[name], rates[other]) for other in others_by_name},
            "of multiply-add peak": f"{multiplies * median_ratio(rates[name], rates['peak']):.0%}",
            "lowest pooled cosine": f"{cosine:.5f}",
        }


def smolvlm(rounds: int) -> Rows:
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    stock = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    ours, processor = optimize_model(copy.deepcopy(stock)), transformers.AutoProcessor.from_pretrained(name)
    content = [{"type": "image", "image": photographs("chelsea")[0]}, {"type": "text", "text": "Describe this image."}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    answer = processor.decode(
        ours.generate(**inputs, max_new_tokens=24)[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True
    )

    def first_tokens(model: Any) -> float:
        return 1 / seconds(lambda: model.generate(**inputs, max_new_tokens=1))

    yield race("SmolVLM-256M, sym_int4, first tokens/s", stock, ours, first_tokens, rounds) | {"check": answer.strip()}
    yield race("SmolVLM-256M, sym_int4, decode tokens/s", stock, ours, decoding(32, **inputs), rounds)


def real_widths(rounds: int) -> Rows:
    """A few layers with random weights, and a small vocabulary so that the layers are what is timed."""

    def pair(kind: Any, config: Any) -> tuple[Any, Any]:
        stock = kind(config).eval()
        return stock, optimize_model(copy.deepcopy(stock))

    ids = torch.randint(1000, (1, 256))
    words = {"vocab_size": 1024, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    phi = transformers.PhiConfig(
        hidden_size=2560, intermediate_size=10240, num_hidden_layers=3, partial_rotary_factor=0.4, **words
    )
    mllama = transformers.MllamaTextConfig(num_hidden_layers=3, cross_attention_layers=[1], **words)
    for label, models, extra in (
        ("Phi-2, 3 layers", partial(pair, transformers.PhiForCausalLM, phi), {}),
        (
            "mllama 11B text, 2 self and 1 cross layer",
            partial(pair, transformers.MllamaForCausalLM, mllama),
            {"cross_attention_states": torch.randn(1, 1601, 4096)},
        ),
    ):
        both = models()
        yield race(
            f"{label}, prefill tokens/s", *both, per_second(256, input_ids=ids, logits_to_keep=1, **extra), rounds
        )
        yield race(f"{label}, decode tokens/s", *both, decoding(16, input_ids=ids, **extra), rounds)

    both = pair(transformers.InternVLVisionModel, transformers.InternVLVisionConfig(num_hidden_layers=4))
    yield race(
        "InternViT-300M, 4 layers, tiles/s", *both, per_second(1, pixel_values=torch.randn(1, 3, 448, 448)), rounds
    )
    tower = transformers.MllamaVisionConfig(num_hidden_layers=2, num_global_layers=1, intermediate_layers_indices=[0])
    image = {
        "pixel_values": torch.randn(1, 1, 4, 3, 448, 448),
        "aspect_ratio_ids": torch.tensor([[6]]),
        "aspect_ratio_mask": torch.ones(1, 1, 4),
    }
    yield race(
        "mllama 11B vision, 3 layers, 4-tile images/s",
        *pair(transformers.MllamaVisionModel, tower),
        per_second(1, **image),
        rounds,
    )


def main() -> None:
    suites = {each.__name__: each for each in (siglip, smolvlm, real_widths)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=suites, default=list(suites))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with torch.no_grad():
        for name in args.only:
            print(table(list(suites[name](args.rounds))), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
